"""Checks that need a whole program, rather than one instruction.

Each takes time in proportion to the program's size. `docs/checks.md` lists them.
"""

from jax_nki.ir.checks import buffers, capacity, loops
from jax_nki.ir.findings import Findings
from jax_nki.ir.program import Program


def check_program(program: Program) -> Findings:
    for block, lives in zip(program.cores, program.lifetimes, strict=True):
        yield from capacity.check(program, block, lives)
        yield from buffers.check(program, block)
        yield from loops.check(program, block)
    yield from buffers.unwritten_outputs(program)
    yield from buffers.unwritten_operands(program)
    yield from buffers.replica_groups(program)
    yield from loops.cores_agree(program)
