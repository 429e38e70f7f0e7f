"""The calls of `nki.language` that no fixed sequence of `nki.isa` calls is documented to equal.

A program keeps each whole, so that its print leaves the expansion to AWS's compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.calculus import function
from jax_nki.ir.derivatives.expressions import Value
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.dtypes import DType
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings
from jax_nki.ir.instructions.rules import same_tile
from jax_nki.ir.kinds import DmaIn, In, InOrNumber, SbufOut
from jax_nki.ir.spec import Spec, Work, instruction
from jax_nki.ir.values import View


def _flat(*_: Value) -> list[float]:
    return [0.0]


def _quotient(x: ex.Factor, y: ex.Factor) -> Value:
    return (function("reciprocal", y) if isinstance(y, Value) else 1 / y) * x  # type: ignore[return-value]


def _define(
    name: str,
    meaning: str,
    slopes: Callable[..., Sequence[ex.Factor]] = _flat,
    is_binary: bool = False,
) -> Spec:
    def jvp(d: Linearization, dst: View, **given: Any) -> None:
        operands = [d.read(given[each]) for each in ("x", "y")[: 1 + is_binary]]
        pairs = zip(operands, slopes(*(each.value for each in operands)), strict=True)
        d.assign(dst, ex.summed(*(ex.scaled(x.tangent, slope) for x, slope in pairs)))

    def unary(dst: SbufOut, x: In, dtype: DType) -> Findings:
        return same_tile(dst=dst, x=x)

    def binary(dst: SbufOut, x: InOrNumber, y: InOrNumber, dtype: DType) -> Findings:
        return same_tile(dst=dst, x=x, y=y)

    describe: Callable[..., Findings] = binary if is_binary else unary
    describe.__name__, describe.__doc__ = name, meaning
    options = {"returns_tile": True, "takes_name": False, "jvp": jvp}
    return instruction(engine.vector, "language", **options)(describe)


FUNCTIONS = (
    _define("floor", "Each element, rounded down to a whole number."),
    _define("ceil", "Each element, rounded up to a whole number."),
    _define("trunc", "Each element, rounded toward zero to a whole number."),
    _define("sin", "The sine of each element, of any magnitude.", lambda x: [function("cos", x)]),
    _define(
        "cos",
        "The cosine of each element, of any magnitude.",
        lambda x: [x.map(lambda e, view: e.unary("sin", view)) * -1],
    ),
    _define(
        "tan",
        "The tangent of each element, of any magnitude.",
        lambda x: [1 + (y := function("tan", x)) * y],
    ),
    _define(
        "divide",
        "`x / y`, correctly rounded in float32.",
        lambda x, y: [_quotient(1.0, y), _quotient(_quotient(x, y), y) * -1],
        is_binary=True,
    ),
    _define(
        "mod",
        "The remainder of `x / y` that has the sign of `y`.",
        lambda x, y: [1.0, function("floor", _quotient(x, y)) * -1],
        is_binary=True,
    ),
    _define(
        "fmod",
        "The remainder of `x / y` that has the sign of `x`.",
        lambda x, y: [1.0, function("trunc", _quotient(x, y)) * -1],
        is_binary=True,
    ),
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
