"""Rules for the primitives that work element by element."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_nki import compat
from jax_nki.codegen.graph import Array
from jax_nki.codegen.lower.registry import LoweringContext, Section, Trait, rule
from jax_nki.ir.dtypes import DType, float32, uint8
from jax_nki.jaxpr.tracing import avals_of

from ..builders import floats, integers, subnormals, values
from ..builders.arrays import broadcast, elementwise
from ..builders.values import Value, select

Function = Callable[..., Value]

_PROMISED_ACCURACY = 1e-3  # About the worst that has been reported of the scalar engine's log.


def _widened(x: Value) -> Value:
    return x.to(float32) if x.is_float else integers.widened(x)


def _narrowed(x: Value, dtype: DType) -> Value:
    return integers.wrapped(x, dtype) if dtype.is_integer and not x.is_float else x.to(dtype)


def _map(ctx: LoweringContext, function: Function, *operands: Array) -> Array:
    """Computes in 32 bits, and rounds or wraps once, into the result's type."""
    dtype = ctx.dtype
    result = elementwise(lambda *xs: _narrowed(function(*map(_widened, xs)), dtype), *operands)
    return broadcast(result, ctx.shape)


def _is_bool(ctx: LoweringContext) -> bool:
    return avals_of(ctx.equation.invars)[0].dtype == np.bool_


def _demands_accuracy(equation: JaxprEqn) -> str | None:
    """Refuses a tolerance that the chip may miss. An `AccuracyMode` is only a preference."""
    accuracy = equation.params.get("accuracy")
    if not isinstance(accuracy, lax.Tolerance):
        return None
    if max(accuracy.rtol, accuracy.ulps * 2.0**-24) >= _PROMISED_ACCURACY:
        return None
    return (
        f"its accuracy is atol={accuracy.atol}, rtol={accuracy.rtol} and ulps={accuracy.ulps}, "
        f"but only rtol={_PROMISED_ACCURACY} is sure on the chip; ask for that, or leave it out"
    )


_elementwise_rule = functools.partial(rule, traits=Trait.ELEMENTWISE)


def _register(
    section: Section,
    name: str,
    on_floats: Function,
    on_integers: Function | None = None,
    on_bools: Function | None = None,
    **fields: Any,
) -> None:
    """Registers a primitive as a function of 32-bit values for each kind of dtype it takes."""

    @_elementwise_rule(section, name, unsupported_reason=_demands_accuracy, **fields)
    def apply(ctx: LoweringContext, *operands: Array) -> Array:
        if on_bools and _is_bool(ctx):
            return elementwise(on_bools, *operands)
        function = on_integers if operands[0].dtype.is_integer else on_floats
        assert function is not None  # JAX does not give integers to a function of floats.
        if ctx.dtype is not operands[0].dtype and ctx.result.dtype != np.bool_:
            operands = tuple(convert(x, ctx.dtype) for x in operands)  # For `mul`'s `out_dtype`.
            function = (on_integers if ctx.dtype.is_integer else on_floats) or function
        return _map(ctx, function, *operands)


def _multiply(x: Value, y: Value) -> Value:
    return subnormals.product(x, y) if x.is_float else x * y


def _divide(dtype: DType, x: Value, y: Value) -> Value:
    shrinks = y.constant is not None and abs(y.constant) >= 1
    return floats.divide(x if shrinks else subnormals.flushed(x), subnormals.flushed(y), dtype)


def _of_flushed(function: Function) -> Function:
    return lambda *operands: function(*map(subnormals.flushed, operands))


def _polynomial(x: Value, *coefficients: Value) -> Value:
    return functools.reduce(lambda total, lower: _multiply(total, x) + lower, coefficients[::-1])


def _extremum(op: str, x: Value, y: Value) -> Value:
    return (floats.signed_extremum if x.is_float else values.extremum)(op, x, y)


def _clamp(low: Value, x: Value, high: Value) -> Value:
    return _extremum("minimum", _extremum("maximum", x, low), high)


def _arithmetic(
    name: str, function: Function, on_bools: Function | None = None, **fields: Any
) -> None:
    _register(Section.ARITHMETIC, name, function, function, on_bools, **fields)


_arithmetic("add", operator.add, operator.or_)
_arithmetic("add_any", operator.add, operator.or_)
_arithmetic("sub", operator.sub)
_arithmetic("mul", _multiply, operator.and_, parameters={"out_dtype"})
_arithmetic("neg", operator.neg)
_arithmetic("square", lambda x: x * x)
_arithmetic("one_minus_square", lambda x: (x + 1) * (x.like(1) - x))
_arithmetic("fmuladd", lambda a, b, c: _multiply(a, b) + c)
_arithmetic("polynomial", _polynomial, parameters={"unroll"})
_arithmetic("max", functools.partial(_extremum, "maximum"), operator.or_)
_arithmetic("min", functools.partial(_extremum, "minimum"), operator.and_)
_arithmetic("clamp", _clamp)
_register(Section.ARITHMETIC, "abs", floats.magnitude, integers.magnitude)
_register(Section.ARITHMETIC, "sign", floats.sign, integers.sign)


@_elementwise_rule(
    Section.ARITHMETIC,
    "div",
    note="Exact if a float can hold the quotient, and otherwise within a unit in the last place.",
)
def _div(ctx: LoweringContext, x: Array, y: Array) -> Array:
    function = integers.divide if x.dtype.is_integer else functools.partial(_divide, ctx.dtype)
    return _map(ctx, function, x, y)


_note = "Exact. On floats it takes about 100 instructions a tile."
_register(Section.ARITHMETIC, "rem", floats.remainder, integers.remainder, note=_note)

_float_function = functools.partial(_register, Section.FUNCTIONS, parameters={"accuracy"})

for _name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "erfc", "is_finite"):
    _float_function(_name, getattr(floats, _name))
for _name in ("atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _float_function(_name, getattr(floats, _name))
for _name in ("cbrt", "atan2", "floor", "ceil"):  # These jump at zero, or are steep there.
    _float_function(_name, _of_flushed(getattr(floats, _name)))
for _name in ("sin", "cos", "tan"):
    _note = "Accurate for any angle, at about 100 instructions a tile."
    _float_function(_name, getattr(floats, _name), note=_note)
for _name, _activation in {"logistic": "sigmoid", "tanh": "tanh", "erf": "erf"}.items():
    _float_function(_name, functools.partial(values.unary, _activation))


@_elementwise_rule(Section.FUNCTIONS, "pow")
def _pow(ctx: LoweringContext, x: Array, y: Array) -> Array:
    return _map(ctx, _of_flushed(lambda a, b: floats.power(a, b.to(float32))), x, y)


@_elementwise_rule(Section.FUNCTIONS, "round", parameters={"rounding_method"})
def _round(ctx: LoweringContext, x: Array) -> Array:
    to_even = ctx.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return _map(ctx, floats.round_to_even if to_even else floats.round_away, x)


@_elementwise_rule(Section.ARITHMETIC, "integer_pow", parameters={"y"})
def _integer_pow(ctx: LoweringContext, x: Array) -> Array:
    exponent = ctx.params["y"]

    def power(base: Value) -> Value:
        result = base.like(1)
        for digit in f"{abs(exponent):b}":
            result = result * result * base if digit == "1" else result * result
        return floats.reciprocal(subnormals.flushed(result)) if exponent < 0 else result

    return _map(ctx, power, x)


def _comparison(op: str, _: LoweringContext, x: Array, y: Array) -> Array:
    compare = values.compare if x.dtype.is_integer else subnormals.compare
    return elementwise(functools.partial(compare, op), x, y)


for _name, _op in {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}.items():
    _elementwise_rule(Section.LOGIC, _name)(functools.partial(_comparison, _op))


def _total_comparison(op: str, ctx: LoweringContext, *operands: Array) -> Array:
    keys = (elementwise(values.order_key, subnormals.flushed_if_computed(x)) for x in operands)
    return _comparison(op, ctx, *keys)


for _name, _op in {"eq_to": "equal", "lt_to": "less", "le_to": "less_equal"}.items():
    _note = "The total order, for `jnp.searchsorted`, `digitize` and `interp`."
    _elementwise_rule(Section.LOGIC, _name, note=_note)(functools.partial(_total_comparison, _op))


def _on_bits(function: Function, _: LoweringContext, x: Array, y: Array) -> Array:
    return elementwise(function, x, y)


for _name, _function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    _elementwise_rule(Section.LOGIC, _name)(functools.partial(_on_bits, _function))


@_elementwise_rule(Section.LOGIC, "not")
def _not(ctx: LoweringContext, x: Array) -> Array:
    return elementwise(values.negation if _is_bool(ctx) else lambda value: value ^ -1, x)


def _by_width(function: Function, ctx: LoweringContext, *operands: Array) -> Array:
    return _map(ctx, functools.partial(function, bits=8 * ctx.dtype.itemsize), *operands)


_BY_WIDTH: dict[str, Function] = {
    "shift_left": integers.shift_left,
    "shift_right_logical": integers.shift_right_logical,
    "shift_right_arithmetic": integers.shift_right_arithmetic,
    "population_count": integers.population_count,
    "clz": integers.leading_zeros,
}
for _name, _operation in _BY_WIDTH.items():
    _elementwise_rule(Section.LOGIC, _name)(functools.partial(_by_width, _operation))


@rule(Section.LOGIC, "select_n", note="Bit for bit.", traits=Trait.ELEMENTWISE | Trait.MOVES_DATA)
def _select_n(ctx: LoweringContext, which: Array, *cases: Array) -> Array:
    lowest, highest = which.node.bounds
    if lowest == highest and 0 <= lowest < len(cases):
        return cases[lowest]

    def choose(index: Value, result: Value, *others: Value) -> Value:
        for number, case in enumerate(others, 1):
            result = select(index if _is_bool(ctx) else index >= number, case, result)
        return result

    return broadcast(elementwise(choose, which, *subnormals.ready_to_mix(cases)), ctx.shape)


def convert(x: Array, dtype: DType) -> Array:
    """Casts as JAX does, to any dtype but bool."""

    def cast(value: Value) -> Value:
        if value.is_float and dtype.is_integer:
            return floats.truncate_to(value.to(float32), dtype)
        return _narrowed(value, dtype)

    return elementwise(cast, x)


@_elementwise_rule(
    Section.CASTS,
    "convert_element_type",
    note="Floats go to integers toward zero, saturating, with 0 for NaN; integers wrap.",
    parameters={"new_dtype", "weak_type"},
)
def _convert(ctx: LoweringContext, x: Array) -> Array:
    if ctx.result.dtype == np.bool_ and not (x.dtype is uint8 and x.node.bounds[1] <= 1):
        return elementwise(lambda value: subnormals.flushed(value).differs(0), x)
    return convert(x, ctx.dtype)


def _changes_width(equation: JaxprEqn) -> str | None:
    before, after = (aval.dtype for aval in avals_of([*equation.invars, *equation.outvars]))
    if before.itemsize == after.itemsize:
        return None
    return f"{before} and {after} differ in width; take the bits apart with shifts and masks"


@_elementwise_rule(
    Section.CASTS,
    "bitcast_convert_type",
    parameters={"new_dtype"},
    unsupported_reason=_changes_width,
)
def _bitcast(ctx: LoweringContext, x: Array) -> Array:
    return elementwise(lambda value: value.view(ctx.dtype), subnormals.flushed_if_computed(x))


@_elementwise_rule(Section.CASTS, "reduce_precision", parameters={"exponent_bits", "mantissa_bits"})
def _reduce_precision(ctx: LoweringContext, x: Array) -> Array:
    bits = ctx.params["exponent_bits"], ctx.params["mantissa_bits"]
    return elementwise(lambda value: floats.with_fewer_bits(value, *bits), x)


_identity_rule = functools.partial(
    rule, Section.CASTS, note="These cost nothing.", traits=Trait.ELEMENTWISE | Trait.MOVES_DATA
)


@_identity_rule("copy", "stop_gradient", "stage", "optimization_barrier")
@_identity_rule("name", parameters={"name"})
@_identity_rule(*compat.PVARY, parameters={"axes", "to"})
@_identity_rule(
    *compat.RESHARD,
    parameters={"concrete_mesh", "dst_sharding"},
    note="On an [explicit mesh](meshes.md), the collectives that the new sharding needs.",
)
@_identity_rule("sharding_constraint", parameters={"context_mesh", "layout", "unconstrained_dims"})
@_identity_rule("layout_constraint", "relayout", parameters={"layout", "dst_layout"})
@_identity_rule("device_put", parameters={"copy_semantics", "devices", "srcs"})
def _identity(ctx: LoweringContext, *operands: Array) -> Array | list[Array]:
    return list(operands) if ctx.equation.primitive.multiple_results else operands[0]
