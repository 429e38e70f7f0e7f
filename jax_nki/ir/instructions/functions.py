"""The calls of `nki.language` that no fixed sequence of `nki.isa` calls is documented to equal.

A program keeps each whole, so that its print leaves the expansion to AWS's compiler.
"""

from __future__ import annotations

from typing import Annotated

from jax_nki.ir.dtypes import DType
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import HBM, SBUF, engine
from jax_nki.ir.findings import Findings
from jax_nki.ir.instructions.rules import same_tile
from jax_nki.ir.kinds import Access, In, InOrNumber, Operand, SbufOut
from jax_nki.ir.spec import Spec, Work, instruction
from jax_nki.ir.values import View

Printed = Annotated[View, Operand(Access.READ, (SBUF, *HBM), dma=True)]


def _unary(name: str, meaning: str) -> Spec:
    def describe(dst: SbufOut, x: In, dtype: DType) -> Findings:
        yield from same_tile(dst=dst, x=x)

    describe.__name__, describe.__doc__ = name, meaning
    return instruction(engine.vector, "language", returns_tile=True)(describe)


def _binary(name: str, meaning: str) -> Spec:
    def describe(dst: SbufOut, x: InOrNumber, y: InOrNumber, dtype: DType) -> Findings:
        yield from same_tile(dst=dst, x=x, y=y)

    describe.__name__, describe.__doc__ = name, meaning
    return instruction(engine.vector, "language", returns_tile=True)(describe)


UNARY = (
    _unary("floor", "Each element, rounded down to a whole number."),
    _unary("ceil", "Each element, rounded up to a whole number."),
    _unary("trunc", "Each element, rounded toward zero to a whole number."),
    _unary("sin", "The sine of each element, of any magnitude."),
    _unary("cos", "The cosine of each element, of any magnitude."),
    _unary("tan", "The tangent of each element, of any magnitude."),
)
BINARY = (
    _binary("divide", "`x / y`, correctly rounded in float32."),
    _binary("mod", "The remainder of `x / y` that has the sign of `y`."),
    _binary("fmod", "The remainder of `x / y` that has the sign of `x`."),
)


@instruction(engine.sync, "language", effects=Effect.PRINT, work=lambda **_: Work(engine.sync))
def device_print(print_prefix: str, tensor: Printed) -> Findings:
    """Prints `print_prefix` and the tensor's values each time that the kernel gets here."""
    yield from ()
