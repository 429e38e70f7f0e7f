"""Rules for reductions, running totals and `dot_general`."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from jax_nki.codegen.graph import Array
from jax_nki.codegen.graph.shapes import without
from jax_nki.codegen.lower.registry import DTYPES, AxisMaps, LoweringContext, Section, Trait, rule
from jax_nki.codegen.lower.rules.elementwise import convert
from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, STATIONARY_COLUMNS
from jax_nki.ir.dtypes import DType, float32
from jax_nki.jaxpr.tracing import avals_of
from jax_nki.kernels.lib.ranges import ceil_div

from ..builders import (
    arrays,
    contractions,
    floats,
    indexing,
    reductions,
    selection,
    sorting,
    subnormals,
)
from ..builders.arrays import elementwise
from ..builders.integers import widened

_ON_BOOLS = {"bitwise_and": "minimum", "bitwise_or": "maximum"}
_NOTE = "Floats accumulate in float32; integers are exact, and wrap."


def _reduce(op: str, ctx: LoweringContext, x: Array) -> Array:
    if ctx.result.dtype == np.bool_:
        op = _ON_BOOLS.get(op, op)
        if not x.size:
            return arrays.full(ctx.shape, op == "minimum", x.dtype)
    x = subnormals.flushed_array(x) if op == "multiply" else x
    return reductions.reduce(op, x, list(map(int, ctx.params["axes"])))


def _running(op: str, ctx: LoweringContext, x: Array) -> Array:
    axis = ctx.params["axis"]
    flipped = [axis] if ctx.params["reverse"] else []
    x = indexing.reverse(subnormals.flushed_array(x) if op == "multiply" else x, flipped)
    if op == "logaddexp":
        wide = reductions.running_by_doubling(floats.logaddexp, -np.inf, convert(x, float32), axis)
        return indexing.reverse(convert(wide, x.dtype), flipped)
    return indexing.reverse(reductions.running(op, x, axis), flipped)


def _position(op: str, ctx: LoweringContext, x: Array) -> Array:
    (axis,) = ctx.params["axes"]
    return convert(reductions.position_of_extreme(op, subnormals.flushed_array(x), axis), ctx.dtype)


_reduction = functools.partial(
    rule, Section.REDUCTIONS, parameters={"axes"}, traits=Trait.REDUCTION
)
_cumulative = functools.partial(
    rule, Section.REDUCTIONS, parameters={"axis", "reverse"}, note=_NOTE
)

for _name, _op in {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}.items():
    _reduction(f"reduce_{_name}", note=_NOTE)(functools.partial(_reduce, _op))
    _cumulative(f"cum{_name}")(functools.partial(_running, _op))
_cumulative("cumlogsumexp")(functools.partial(_running, "logaddexp"))
for _name in ("and", "or", "xor"):
    _reduction(f"reduce_{_name}")(functools.partial(_reduce, f"bitwise_{_name}"))
for _name, _op in {"argmax": "maximum", "argmin": "minimum"}.items():
    _note = "The first of equal elements wins, or the first NaN."
    _parameters = {"axes", "index_dtype"}
    _reduction(_name, note=_note, parameters=_parameters)(functools.partial(_position, _op))


@rule(
    Section.REDUCTIONS,
    "top_k",
    note="The vector engine finds eight at a time, unless a pass for each or a sort is quicker. "
    "Of equal elements, the earlier comes first.",
    parameters={"axis", "is_stable", "k"},
    fewest_instructions=lambda e: min(
        selection.costs(avals_of(e.invars)[0].shape, e.params["k"], e.params["axis"]).values()
    ),
)
def _top_k(ctx: LoweringContext, x: Array) -> list[Array]:
    axis = ctx.params["axis"]
    return list(selection.top_k(subnormals.flushed_if_computed(x), ctx.shape[axis], axis))


@rule(
    Section.REDUCTIONS,
    "sort",
    note="Stable, with any number of keys. Sorting `2**n` elements takes `n * (n + 1) / 2` passes.",
    parameters={"dimension", "is_stable", "num_keys"},
    fewest_instructions=lambda e: sorting.instructions(
        avals_of(e.invars)[0].shape, e.params["dimension"]
    ),
)
def _sort(ctx: LoweringContext, *xs: Array) -> list[Array]:
    return sorting.sort(xs, ctx.params["num_keys"], ctx.params["dimension"])


def _algorithm_types(equation: JaxprEqn) -> list[np.dtype]:
    """Returns the dtypes to which `precision` has JAX cast the two operands and their sum."""
    algorithm = equation.params["precision"]
    x, y, result = (each.dtype for each in avals_of([*equation.invars, *equation.outvars]))
    if isinstance(algorithm, lax.DotAlgorithm):
        named = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        return [np.dtype(each) for each in (*named, algorithm.accumulation_type)]
    if not isinstance(algorithm, lax.DotAlgorithmPreset):
        return [x, y, result] if x == y else [result] * 3

    def nearest(dtype: np.dtype, allowed: Sequence[DTypeLike] | None) -> np.dtype:
        return dtype if allowed is None or dtype in allowed else np.dtype(allowed[0])

    x, y = nearest(x, algorithm.supported_lhs_types), nearest(y, algorithm.supported_rhs_types)
    return [x, y, nearest(result, algorithm.supported_output_types(x, y))]


def _lacks_algorithm(equation: JaxprEqn) -> str | None:
    algorithm = equation.params["precision"]
    if not isinstance(algorithm, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    if all(dtype.name in DTYPES for dtype in _algorithm_types(equation)):
        return None
    return f"precision={algorithm} computes in a dtype that a generated kernel lacks; leave it out"


def _rounded(x: Array, dtype: DType) -> Array:
    """Rounds `x` to a 16-bit float type. A cast to float32 would change no value."""
    return x if dtype is float32 or dtype.is_integer else convert(x, dtype)


def _dot_axes(equation: JaxprEqn) -> AxisMaps:
    contracted, batch = equation.params["dimension_numbers"]
    ranks = [aval.ndim for aval in avals_of(equation.invars)]
    free = [without(range(ranks[i]), (*batch[i], *contracted[i])) for i in (0, 1)]
    firsts = len(batch[0]), len(batch[0]) + len(free[0])
    return [dict(enumerate(batch[i])) | dict(enumerate(free[i], firsts[i])) for i in (0, 1)]


def _dot_instructions(equation: JaxprEqn) -> int:
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    x, y = avals_of(equation.invars)
    depth, groups = (math.prod(x.shape[axis] for axis in axes) for axes in (contracted, batch))
    few, many = sorted(each.size // max(depth * groups, 1) for each in (x, y))
    products = ceil_div(few, STATIONARY_COLUMNS) * many * groups // MOVING_COLUMNS
    return products * depth // PARTITIONS


@rule(
    Section.REDUCTIONS,
    "dot_general",
    note="Floats accumulate in float32; a `precision` that names an algorithm also casts as that "
    "says. Integers are exact, but do not use the tensor engine.",
    parameters={"dimension_numbers", "precision", "preferred_element_type"},
    axis_maps=_dot_axes,
    unsupported_reason=_lacks_algorithm,
    fewest_instructions=_dot_instructions,
)
def _dot_general(ctx: LoweringContext, x: Array, y: Array) -> Array:
    if not x.size:
        return arrays.full(ctx.shape, 0, ctx.dtype)
    contracted, batch = ctx.params["dimension_numbers"]
    # Both operands are broadcast to the result's axes, followed by the contracted ones.
    shape = (*ctx.shape, *(x.shape[axis] for axis in contracted[0]))
    inner = tuple(range(len(ctx.shape), len(shape)))
    free = iter(range(len(batch[0]), len(ctx.shape)))

    def placed(operand: Array, side: int) -> Array:
        shared = (*batch[side], *contracted[side])
        axes = dict(zip(shared, (*range(len(batch[0])), *inner), strict=True))
        axes |= {axis: next(free) for axis in without(range(len(operand.shape)), shared)}
        return arrays.relabel(operand, shape, axes)

    x, y = placed(subnormals.flushed_if_small(x), 0), placed(subnormals.flushed_if_small(y), 1)
    if ctx.result.dtype == np.bool_:
        return reductions.reduce("maximum", elementwise(operator.and_, x, y), inner)
    of_x, of_y, of_sum = (DTYPES.get(t.name, ctx.dtype) for t in _algorithm_types(ctx.equation))
    if ctx.dtype.is_integer and of_x.is_integer:
        x, y = (elementwise(widened, convert(each, ctx.dtype)) for each in (x, y))
        total = reductions.reduce("add", elementwise(operator.mul, x, y), inner)
    else:
        x, y = (convert(each, float32) if each.dtype.is_integer else each for each in (x, y))
        dtype = float32 if of_sum.is_integer else of_sum
        total = contractions.contract(_rounded(x, of_x), _rounded(y, of_y), inner, dtype)
        total = _rounded(arrays.reshape(total, ctx.shape), of_sum)
    return convert(total, ctx.dtype)
