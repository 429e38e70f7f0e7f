"""Views of views, for the passes that make instructions without running a kernel's Python."""

import dataclasses
from collections.abc import Callable, Iterator

from jax_nki.ir.chips import PARTITIONS, partition_alignment
from jax_nki.ir.dtypes import DType
from jax_nki.ir.values import Register, Shape, View, is_row_major, row_major_strides


def identity(view: View) -> tuple[object, ...]:
    """A hashable key that is equal for two static views of the same elements."""
    return view.tensor.id, view.dtype, view.offset, view.shape, view.strides


def with_dims(view: View, shape: Shape, strides: Shape, skipped: int = 0) -> View:
    offset = view.offset + skipped
    return View(view.tensor, view.dtype, offset, shape, strides, view.index, view.guards)


def sliced(view: View, dim: int, start: int, stop: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[dim], strides[dim] = len(range(start, min(stop, shape[dim]), step)), step * strides[dim]
    return with_dims(view, tuple(shape), tuple(strides), start * view.strides[dim])


def permuted(view: View, order: Shape) -> View:
    shape, strides = (tuple(each[dim] for dim in order) for each in (view.shape, view.strides))
    return with_dims(view, shape, strides)


def broadcast(column: View, columns: int) -> View:
    """A tile of one column, repeated."""
    return with_dims(column, (column.rows, columns), (column.strides[0], 0))


def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in the same order, if they are evenly spaced. Partitions stay as such."""
    if view.shape == shape:
        return view
    fixed = int(view.tensor.on_chip or view.has_index_per_row or view.rows == shape[0])
    dims = [x for x in zip(view.shape[fixed:], view.strides[fixed:], strict=True) if x[0] > 1]
    counts, steps = zip(*dims, strict=True) if dims else ((1,), (1,))
    is_even = steps == tuple(steps[-1] * each for each in row_major_strides(counts))
    if not is_even or view.shape[:fixed] != shape[:fixed]:
        return None
    strides = tuple(steps[-1] * each for each in row_major_strides(shape[fixed:]))
    return with_dims(view, shape, view.strides[:fixed] + strides)


def retyped(view: View, dtype: DType) -> View | None:
    """The same bytes as elements of `dtype`, if they make whole ones."""
    old, new = view.dtype.itemsize, dtype.itemsize
    if old == new:
        return view if view.dtype is dtype else dataclasses.replace(view, dtype=dtype)
    index = view.index
    amounts = (view.offset, view.shape[-1], *view.strides[:-1], index.stride if index else 0)
    is_contiguous = is_row_major(view.shape[-1:], view.strides[-1:])
    if any(x * old % new for x in amounts) or not is_contiguous or view.is_indirect:
        return None
    offset, count, *strides, stride = (x * old // new for x in amounts)
    index = index and dataclasses.replace(index, stride=stride)
    shape = (*view.shape[:-1], count)
    return View(view.tensor, dtype, offset, shape, (*strides, 1), index, view.guards)


def is_injective(shape: Shape, strides: Shape) -> bool:
    """Whether a pattern is sure to reach no element twice."""
    reach = 0
    for stride, count in sorted(zip(map(abs, strides), shape, strict=True)):
        if count > 1 and stride <= reach:
            return False
        reach += (count - 1) * stride
    return True


def suits_engines(view: View) -> bool:
    """Whether the engines can reach a view, and not only DMA."""
    if not view.tensor.on_chip or view.has_index_per_row:
        return False
    is_adjacent = view.strides[0] * view.dtype.itemsize == view.tensor.partition_bytes
    is_aligned = view.first_partition % partition_alignment(view.rows) == 0
    return is_aligned and (is_adjacent or view.rows == 1)


def with_sources(view: View, function: Callable[[Register | View], Register | View]) -> View:
    """The view, with `function` of each register or tile that its address is read from."""
    index = view.index
    if index is None:
        return view
    dims = tuple(x._replace(register=function(x.register)) for x in index.dims)  # type: ignore[arg-type]
    index = dataclasses.replace(index, source=function(index.source), dims=dims)
    guards = tuple(each._replace(source=function(each.source)) for each in view.guards)
    return dataclasses.replace(view, index=index, guards=guards)


def row_range(view: View, start: int, stop: int) -> View:
    """Some rows of a view. With a `vector_offset`, they must share a column of its tile."""
    if not view.has_index_per_row:
        return sliced(view, 0, start, stop)
    count = min(stop, view.rows) - start

    def part(source: Register | View) -> Register | View:
        if not isinstance(source, View) or source.size == 1:
            return source
        column, top = divmod(start, source.rows)
        skipped = top * source.strides[0] + column * source.strides[-1]
        return with_dims(source, (count, 1), (source.strides[0], 1), skipped)

    return with_sources(with_dims(view, (count, *view.shape[1:]), view.strides), part)


def row_tiles(view: View) -> Iterator[tuple[int, View]]:
    """Cuts a view into pieces that fit the partitions, each with its first row."""
    for top in range(0, view.rows, PARTITIONS):
        yield top, row_range(view, top, top + PARTITIONS)


def without_repeats(view: View) -> View:
    """The view with one position in each free dimension that it broadcasts along."""
    pairs = zip(view.shape[1:], view.strides[1:], strict=True)
    return with_dims(view, (view.rows, *(n if step else 1 for n, step in pairs)), view.strides)


def repeated(view: View, shape: Shape) -> View:
    """Broadcasts the dimensions of size 1 that are longer in `shape`."""
    dims = zip(view.shape, shape, view.strides, strict=True)
    return with_dims(view, shape, tuple(step * (now == wanted) for now, wanted, step in dims))
