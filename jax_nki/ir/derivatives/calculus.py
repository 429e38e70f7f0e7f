"""The chip's operators, activations and reductions, on dual numbers.

At a kink they choose as JAX does: a tie for a maximum is shared equally, and `relu` has slope 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_nki.ir import operators
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.expressions import Evaluation, Factor, Tangent, Value, combine
from jax_nki.ir.values import View

_GELU_SLOPE, _GELU_TANH, _GELU_CUBIC = 1.702, math.sqrt(8 / math.pi), 0.044715


class Dual(NamedTuple):
    """A tile or a number, and its tangent, which is None if it is known to be zero."""

    value: Factor
    tangent: Tangent | None = None

    @property
    def tile(self) -> Value:
        assert isinstance(self.value, Value)
        return self.value

    def __add__(self, other: Dual) -> Dual:  # type: ignore[override]
        return apply("add", self, other)

    def __sub__(self, other: Dual) -> Dual:
        return apply("subtract", self, other)

    def __mul__(self, other: Dual) -> Dual:  # type: ignore[override]
        return apply("multiply", self, other)

    def columns(self, start: int, stop: int, step: int = 1) -> Dual:
        pick, count = ex.column_range(start, stop, step), len(range(start, stop, step))
        value = self.tile.map(lambda e, x: pick(e.flat(x)), columns=count)
        return Dual(value, ex.picked(self.tangent, pick, count))


def function(op: str, x: Value) -> Value:
    """An activation, or a function of `nki.language`, of a value."""
    if op in operators.ACTIVATIONS and op != "reciprocal":  # The vector engine's is exact.
        return x.map(lambda e, view: e.activation(op, view))
    return x.map(lambda e, view: e.unary(op, view))


def _silu_curvature(z: Value) -> Value:
    s = function("sigmoid", z)
    return s * (1 - s) * (2 + z * (1 - 2 * s))


def _gelu_by_tanh_slope(z: Value) -> Value:
    cubic = _GELU_CUBIC * z * z
    s = function("sigmoid", _GELU_TANH * z * (1 + cubic))
    return s + z * s * (1 - s) * _GELU_TANH * (1 + 3 * cubic)


def _mish_slope(z: Value) -> Value:
    t = function("tanh", function("softplus", z))
    return t + z * (1 - t * t) * function("sigmoid", z)


# The slope of each activation, from its argument `z` and `f`, which gives any activation of that.
_SLOPES: dict[str, Callable[[Value, Callable[[str], Value]], Factor]] = {
    "copy": lambda z, f: 1.0,
    "sign": lambda z, f: 0.0,
    "square": lambda z, f: 2 * z,
    "abs": lambda z, f: 2 * combine("greater_equal", z, 0.0) - 1,
    "relu": lambda z, f: combine("greater", z, 0.0),
    "exp": lambda z, f: f("exp"),
    "log": lambda z, f: function("reciprocal", z),
    "log1p": lambda z, f: function("reciprocal", z + 1),
    "sqrt": lambda z, f: 0.5 * f("rsqrt"),
    "rsqrt": lambda z, f: (y := f("rsqrt")) * y * y * -0.5,
    "reciprocal": lambda z, f: (y := function("reciprocal", z)) * y * -1,
    "sigmoid": lambda z, f: (y := f("sigmoid")) * (1 - y),
    "tanh": lambda z, f: 1 - (y := f("tanh")) * y,
    "softplus": lambda z, f: f("sigmoid"),
    "sin": lambda z, f: function("cos", z),
    "arctan": lambda z, f: function("reciprocal", 1 + z * z),
    "erf": lambda z, f: f("erf_dx"),
    "erf_dx": lambda z, f: -2 * z * f("erf_dx"),
    "silu": lambda z, f: f("silu_dx"),
    "silu_dx": lambda z, f: _silu_curvature(z),
    "gelu": lambda z, f: f("gelu_dx"),
    "gelu_dx": lambda z, f: function("erf_dx", z * 0.5**0.5) * (2 - z * z) * 8**-0.5,
    "gelu_apprx_sigmoid": lambda z, f: f("gelu_apprx_sigmoid_dx"),
    "gelu_apprx_sigmoid_dx": lambda z, f: _GELU_SLOPE * _silu_curvature(_GELU_SLOPE * z),
    "gelu_apprx_tanh": lambda z, f: _gelu_by_tanh_slope(z),
    "mish": lambda z, f: _mish_slope(z),
}


def activate(op: str, x: Dual, scale: Dual | None = None, bias: Dual | None = None) -> Dual:
    """`op(x * scale + bias)`."""
    z = x if scale is None else x * scale
    z = z if bias is None else z + bias

    def fused(name: str) -> Value:
        def compute(at: Evaluation) -> View:
            factor, term = (each and at.operand(each.value) for each in (scale, bias))
            return at.emitter.activation(
                name, at.view(x.tile), 1.0 if factor is None else factor, term
            )

        return Value(x.tile.rows, x.tile.columns, compute)

    value = z.tile if op == "copy" else function("log", z.tile + 1) if op == "log1p" else fused(op)
    return Dual(value, z.tangent and ex.scaled(z.tangent, _SLOPES[op](z.tile, fused)))


def _magnitude(x: Factor) -> Factor:
    return function("abs", x) if isinstance(x, Value) else abs(x)


def _power_slopes(x: Factor, y: Factor) -> tuple[Factor, Factor]:
    """Each avoids the 0 times infinity that the plain formula has at zero."""
    lowered = y - (combine("not_equal", y, 0.0) if isinstance(y, Value) else float(y != 0))
    if isinstance(x, Value):
        logarithm: Factor = function("log", x + combine("equal", x, 0.0))
    else:
        logarithm = math.log(x) if x > 0 else math.nan if x else 0.0
    return combine("power", x, lowered) * y, combine("power", x, y) * logarithm


def slopes(op: str, x: Factor, y: Factor) -> tuple[Factor, Factor]:
    """The partial derivatives of one of the ALU's operators."""
    share: Value
    match op:
        case "add" | "subtract":
            return 1.0, 1.0 if op == "add" else -1.0
        case "multiply":
            return y, x
        case "power":
            return _power_slopes(x, y)
        case "maximum" | "minimum":
            order = "greater" if op == "maximum" else "less"
            share = (combine(order, x, y) + combine(f"{order}_equal", x, y)) * 0.5
        case "abs_max" | "abs_min":
            share = combine("greater" if op == "abs_max" else "less", _magnitude(x), _magnitude(y))
        case "bypass":
            return 1.0, 0.0
        case _ if op in operators.UNARY and isinstance(x, Value):
            return _SLOPES[op](x, lambda name: function(name, x)), 0.0
        case _:  # A comparison or a logical operator is constant between its steps.
            return 0.0, 0.0
    return share, 1 - share


def apply(op: str | None, x: Dual, y: Dual | None, reverse: bool = False) -> Dual:
    """One stage of an instruction: `op(x, y)`, or `op(y, x)`. With no `op`, it is `x`."""
    x, y = (y, x) if reverse and y is not None else (x, y or Dual(0.0))
    if op in (None, "bypass") or (op in operators.UNARY and not isinstance(x.value, Value)):
        return x
    if op in operators.UNARY:
        return activate(op, x)
    assert op is not None
    is_product_with_one = op == "multiply" and y.value == 1
    value = x.value if is_product_with_one else combine(op, x.value, y.value)
    if x.tangent is None and y.tangent is None:
        return Dual(value)
    by_x, by_y = slopes(op, x.value, y.value)
    return Dual(value, ex.summed(ex.scaled(x.tangent, by_x), ex.scaled(y.tangent, by_y)))


def where(mask: Value, on_true: Dual, on_false: Dual) -> Dual:
    opposite = combine("equal", mask, 0.0)

    def part(flags: Value, x: Factor) -> Value:
        def compute(at: Evaluation) -> View:
            e = at.emitter
            tile = at.view(x) if isinstance(x, Value) else e.full((mask.rows, 1), x)
            return e.select(at.view(flags), tile)

        return Value(mask.rows, mask.columns, compute)

    tangent = ex.summed(ex.selected(on_true.tangent, mask), ex.selected(on_false.tangent, opposite))
    return Dual(part(mask, on_true.value) + part(opposite, on_false.value), tangent)


Reduction = Callable[[str, Value], Value]  # Reduces, and repeats each result over its elements.


def reduction_slopes(op: str, x: Value, over: Reduction) -> Factor:
    """The derivative of a reduction with respect to each of its elements."""
    if op == "add":
        return 1.0
    if op == "multiply":  # The product of the others, which a division gives unless one is zero.
        is_zero = combine("equal", x, 0.0)
        others = over("multiply", x + is_zero) * function("reciprocal", x + is_zero)
        return others * combine("equal", over("add", is_zero), is_zero)
    if op in ("abs_max", "abs_min"):
        op, x = "maximum" if op == "abs_max" else "minimum", function("abs", x)
    if op in ("maximum", "minimum"):
        is_chosen = combine("equal", x, over(op, x))
        return is_chosen * function("reciprocal", over("add", is_chosen))
    return 0.0


def reduce(op: str, x: Dual, groups: int = 1) -> Dual:
    """Reduces each partition, or each of `groups` equal runs of it."""
    length = x.tile.columns // groups

    def totals(name: str, value: Value) -> Value:
        return value.map(lambda e, view: e.reduce(name, view, groups), columns=groups)

    def over(name: str, value: Value) -> Value:
        if groups == 1:
            return totals(name, value)
        return totals(name, value).map(lambda e, v: e.spread(v, length), columns=x.tile.columns)

    if op == "subtract":
        return x.columns(0, x.tile.columns, length) * Dual(2.0) - reduce("add", x, groups)
    tangent = ex.linear(
        ex.scaled(ex.widened(x.tangent, x.tile.columns), reduction_slopes(op, x.tile, over)),
        groups,
        lambda at, t: at.emitter.reduce("add", t, groups),
        lambda at, ct: at.emitter.spread(ct, length),
    )
    return Dual(totals(op, x.tile), tangent)
