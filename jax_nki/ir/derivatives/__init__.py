"""What an instruction's derivative is written in. `ir.transforms` applies it to whole programs.

A rule states the instruction's meaning on dual numbers, as a JVP rule does in JAX:

    @reciprocal.define_jvp
    def _(d: Linearization, dst: View, data: View, **_: object) -> None:
        d.write(dst, activate("reciprocal", d.read(data)))

That builds a small graph of linear maps, which forward mode evaluates and reverse mode transposes.
"""
