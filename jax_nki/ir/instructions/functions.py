"""The calls of `nki.language` that no fixed sequence of `nki.isa` calls is documented to equal.

A program keeps each whole, so that its print leaves the expansion to AWS's compiler.
"""

from collections.abc import Callable

from jax_nki.ir.dtypes import DType
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings
from jax_nki.ir.instructions.rules import same_tile
from jax_nki.ir.kinds import DmaIn, In, InOrNumber, SbufOut
from jax_nki.ir.spec import Spec, Work, instruction


def _define(name: str, meaning: str, *, is_binary: bool = False) -> Spec:
    def unary(dst: SbufOut, x: In, dtype: DType) -> Findings:
        return same_tile(dst=dst, x=x)

    def binary(dst: SbufOut, x: InOrNumber, y: InOrNumber, dtype: DType) -> Findings:
        return same_tile(dst=dst, x=x, y=y)

    describe: Callable[..., Findings] = binary if is_binary else unary
    describe.__name__, describe.__doc__ = name, meaning
    return instruction(engine.vector, "language", returns_tile=True, takes_name=False)(describe)


FUNCTIONS = (
    _define("floor", "Each element, rounded down to a whole number."),
    _define("ceil", "Each element, rounded up to a whole number."),
    _define("trunc", "Each element, rounded toward zero to a whole number."),
    _define("sin", "The sine of each element, of any magnitude."),
    _define("cos", "The cosine of each element, of any magnitude."),
    _define("tan", "The tangent of each element, of any magnitude."),
    _define("divide", "`x / y`, correctly rounded in float32.", is_binary=True),
    _define("mod", "The remainder of `x / y` that has the sign of `y`.", is_binary=True),
    _define("fmod", "The remainder of `x / y` that has the sign of `x`.", is_binary=True),
)


@instruction(
    engine.sync,
    "language",
    effects=Effect.PRINT,
    work=lambda **_: Work(engine.sync),
    takes_name=False,
)
def device_print(print_prefix: str, tensor: DmaIn) -> Findings:
    """Prints `print_prefix` and the tensor's values each time that the kernel gets here."""
    yield from ()
