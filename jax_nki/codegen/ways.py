"""The ways in which each primitive can be computed in independent parts, by cores or devices."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_nki.codegen.graph.shapes import Shape, without
from jax_nki.codegen.lower.registry import axis_maps
from jax_nki.jaxpr.control_flow import row_p
from jax_nki.jaxpr.tracing import avals_of

Split = int | None  # The axis along which a value is split, or None if it is replicated.
SEARCH = "search"
COMBINERS = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}


class Way(NamedTuple):
    """How the operands are split, and how the results then are.

    Attributes:
      combines: If each part is left with a partial result, how they are joined: by an operator in
        `COMBINERS`, by the reduction of this name, or by a `SEARCH` for the best of them.
    """

    operands: tuple[Split, ...]
    results: tuple[Split, ...]
    combines: str | None = None

    def fits(self, types: Sequence[ShapedArray], parts: int) -> bool:
        """Whether operands and results of these types make so many equal parts."""
        pairs = zip(types, self.operands + self.results, strict=True)
        return all(axis is None or x.shape[axis] % parts == 0 for x, axis in pairs)


def types_in(equation: JaxprEqn) -> list[ShapedArray]:
    return avals_of([*equation.invars, *equation.outvars])


def divided(shape: Sequence[int], axis: Split, parts: int) -> Shape:
    return tuple(size // parts if i == axis else size for i, size in enumerate(shape))


def divided_params(equation: JaxprEqn, way: Way, parts: int) -> dict[str, Shape]:
    """The parameters that hold sizes, as they are for one part."""
    if equation.primitive is lax.gather_p and way.operands[1] is not None:
        return {}  # What is divided is the number of windows.
    follows = dict.fromkeys(("shape", "new_sizes"), way.results)
    follows |= dict.fromkeys(("slice_sizes", "limit_indices"), way.operands)
    sizes = {key: value for key, value in equation.params.items() if key in follows}
    return {key: divided(value, follows[key][0], parts) for key, value in sizes.items()}


_Finder = Callable[[JaxprEqn, list[Shape], Shape], Iterator[Way]]  # Of the operands and a result.
_FINDERS: dict[str, list[_Finder]] = collections.defaultdict(list)


def ways_of(equation: JaxprEqn) -> list[Way]:
    """An equation that has none can only be computed whole."""
    if equation.effects or not equation.outvars:
        return []
    operands, results = (
        [aval.shape for aval in avals_of(x)] for x in (equation.invars, equation.outvars)
    )
    ways = []
    if (maps := axis_maps(equation)) is not None:
        ways += [Way(tuple(x.get(axis) for x in maps), (axis,)) for axis in range(len(results[0]))]
    for finder in _FINDERS[equation.primitive.name]:
        ways += finder(equation, operands, results[0])
    return ways


def _finds(*names: str) -> Callable[[_Finder], _Finder]:
    def register(finder: _Finder) -> _Finder:
        for name in names:
            _FINDERS[name].append(finder)
        return finder

    return register


@_finds("dot_general")
def _contracted(equation: JaxprEqn, *_: object) -> Iterator[Way]:
    for axes in zip(*equation.params["dimension_numbers"][0], strict=True):
        yield Way(tuple(map(int, axes)), (None,), "add")


@_finds(*COMBINERS, "reduce_prod", "reduce_and", "reduce_or", "reduce_xor")
def _reduced(equation: JaxprEqn, *_: object) -> Iterator[Way]:
    name = equation.primitive.name
    for axis in equation.params["axes"]:
        yield Way((int(axis),), (None,), COMBINERS.get(name, name))


@_finds("argmax", "argmin", "top_k")
def _searched(equation: JaxprEqn, *_: object) -> Iterator[Way]:
    (axis,) = equation.params.get("axes") or [equation.params["axis"]]
    yield Way((int(axis),), (None,) * len(equation.outvars), SEARCH)


@_finds("reshape")
def _reshaped(equation: JaxprEqn, operands: list[Shape], result: Shape) -> Iterator[Way]:
    """Two axes have the same parts if as many elements come before each."""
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
    if "reps" in params:
        return [axis for axis, count in enumerate(params["reps"]) if count != 1]
    if equation.primitive.name.endswith("slice"):
        window = operands[1] if equation.primitive is lax.dynamic_update_slice_p else result
        return [axis for axis, size in enumerate(window) if size != operands[0][axis]]
    named = params.get("dimensions", [params.get("axis", params.get("dimension"))])
    return [axis % len(result) for axis in named]


@_finds("slice", "dynamic_slice", "dynamic_update_slice", "pad", "rev", "concatenate", "split")
@_finds("tile", "iota", "sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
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
    """The axes of an operand, of its indices and of the windows, that split together.

    `numbers` are XLA's dimension numbers, which mean the same for a gather and a scatter.
    """
    window_axes, dropped, _, batched, index_batched = (tuple(map(int, x)) for x in numbers)
    spanned = without(range(len(operand)), dropped + batched)
    for axis, window_axis in zip(spanned, window_axes, strict=True):
        if operand[axis] == windows[window_axis]:  # Only 0 is a start in bounds, for a part too.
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
