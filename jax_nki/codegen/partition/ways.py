"""The ways in which each primitive can be computed in two independent halves."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_nki.codegen import tuning
from jax_nki.codegen.graph.shapes import Shape, without
from jax_nki.codegen.lower.narrowing import has_wide_values
from jax_nki.codegen.lower.registry import axis_maps
from jax_nki.jaxpr.control_flow import row_p
from jax_nki.jaxpr.tracing import avals_of

Split = int | None  # The axis along which a value is halved, or None if it is replicated.
SEARCH = "search"


class Way(NamedTuple):
    """How the operands are split, and how the results then are.

    Attributes:
      combines: If each core is left with a partial result, the operator that joins the two, or
        `SEARCH` if the better of them are to be picked.
    """

    operands: tuple[Split, ...]
    results: tuple[Split, ...]
    combines: str | None = None

    def fits(self, shapes: list[Shape]) -> bool:
        """Whether operands and results of these shapes have equal halves."""
        pairs = zip(shapes, self.operands + self.results, strict=True)
        return all(axis is None or (shape[axis] % 2 == 0 and all(shape)) for shape, axis in pairs)


_Finder = Callable[[JaxprEqn, list[Shape], Shape], Iterator[Way]]  # Of the operands and a result.
_FINDERS: dict[str, list[_Finder]] = collections.defaultdict(list)
_COMBINERS = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}


def ways_of(equation: JaxprEqn) -> list[Way]:
    """An equation that has none is computed by both cores."""
    if equation.effects or not equation.outvars or has_wide_values(equation):
        return []
    operands, results = (
        [aval.shape for aval in avals_of(x)] for x in (equation.invars, equation.outvars)
    )
    ways = []
    if (maps := axis_maps(equation)) is not None:
        ways += [Way(tuple(x.get(axis) for x in maps), (axis,)) for axis in range(len(results[0]))]
    for finder in _FINDERS[equation.primitive.name]:
        ways += finder(equation, operands, results[0])
    return [way for way in ways if way.fits(operands + results)]


def _finds(*names: str) -> Callable[[_Finder], _Finder]:
    def register(finder: _Finder) -> _Finder:
        for name in names:
            _FINDERS[name].append(finder)
        return finder

    return register


@_finds("dot_general")
def _contracted(equation: JaxprEqn, *_: object) -> Iterator[Way]:
    types = avals_of([*equation.invars, *equation.outvars])
    rounds_sums = isinstance(
        equation.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
    )
    is_plain = types[0].dtype == types[1].dtype and not rounds_sums
    if is_plain and all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in types):
        for axes in zip(*equation.params["dimension_numbers"][0], strict=True):
            yield Way(tuple(map(int, axes)), (None,), "add")


@_finds(*_COMBINERS)
def _reduced(equation: JaxprEqn, *_: object) -> Iterator[Way]:
    if avals_of(equation.invars)[0].dtype in (np.float32, np.int32):  # Others would round twice.
        for axis in equation.params["axes"]:
            yield Way((int(axis),), (None,), _COMBINERS[equation.primitive.name])


@_finds("argmax", "argmin", "top_k")
def _searched(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    (axis,) = equation.params.get("axes") or [equation.params["axis"]]
    if (
        operands[0][axis] >= tuning.LONG_ROW
        and 8 * equation.params.get("k", 1) <= operands[0][axis]
    ):
        yield Way((int(axis),), (None,) * len(equation.outvars), SEARCH)


@_finds("reshape")
def _reshaped(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    """Two axes have the same halves if as many elements come before each."""
    if equation.params["dimensions"] is None:
        before = {math.prod(result[:axis]): axis for axis in range(len(result))}
        for axis in range(len(operands[0])):
            if (same := before.get(math.prod(operands[0][:axis]))) is not None:
                yield Way((axis,), (same,))


def _touched(equation: JaxprEqn, operands: list[Shape], result: Shape) -> list[int]:
    """The axes along which an equation's elements move or meet."""
    params = equation.params
    if "padding_config" in params:
        return [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    if equation.primitive.name.endswith("slice"):
        window = operands[1] if equation.primitive is lax.dynamic_update_slice_p else result
        return [axis for axis, size in enumerate(window) if size != operands[0][axis]]
    named = params.get("dimensions", [params.get("axis", params.get("dimension"))])
    return [axis % len(result) for axis in named]


@_finds("slice", "dynamic_slice", "dynamic_update_slice", "pad", "rev", "concatenate", "split")
@_finds("iota", "sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _untouched(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    for axis in without(range(len(result)), _touched(equation, operands, result)):
        splits = tuple(axis if shape else None for shape in operands)
        yield Way(splits, (axis,) * len(equation.outvars))


@_finds("stack")
def _stacked(equation: JaxprEqn, operands: list[Shape], _: Shape) -> Iterator[Way]:
    for axis in range(len(operands[0])):
        yield Way((axis,) * len(operands), (axis + (axis >= equation.params["axis"]),))


@_finds("unstack", row_p.name)
def _unstacked(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    for axis in range(len(result)):
        stacked = axis + (axis >= equation.params.get("axis", 0))
        yield Way((stacked, None)[: len(operands)], (axis,) * len(equation.outvars))


def _indexed(numbers: tuple, operand: Shape, windows: Shape) -> Iterator[tuple[Split, Split, int]]:
    """The axes of an operand, of its indices and of the windows, that halve together.

    `numbers` are XLA's dimension numbers, which mean the same for a gather and a scatter.
    """
    window_axes, dropped, started, batched, index_batched = (tuple(map(int, x)) for x in numbers)
    spanned = without(range(len(operand)), dropped + batched)
    for axis, window_axis in zip(spanned, window_axes, strict=True):
        if axis not in started and operand[axis] == windows[window_axis]:
            yield axis, None, window_axis
    batches = dict(zip(index_batched, batched, strict=True))
    for index_axis, window_axis in enumerate(without(range(len(windows)), window_axes)):
        yield batches.get(index_axis), index_axis, window_axis


@_finds("gather")
def _gathered(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    for *splits, axis in _indexed(equation.params["dimension_numbers"], operands[0], result):
        yield Way(tuple(splits), (axis,))


@_finds("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scattered(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    for splits in _indexed(equation.params["dimension_numbers"], result, operands[2]):
        if splits[0] is not None:
            yield Way(splits, splits[:1])
