"""The arithmetic of views: indexing, with constants or run-time values, and reshaping."""

import math
import numbers
from collections.abc import Iterable
from typing import NamedTuple

from jax_nki.ir import dtypes, enums
from jax_nki.ir.errors import KernelError, KernelIndexError
from jax_nki.ir.kinds import as_view, empty_view_message
from jax_nki.ir.values import Guard, Index, Register, Shape, View
from jax_nki.lang import scalars
from jax_nki.lang.recorder import current
from jax_nki.lang.scalars import NkiScalar, RunTimeInteger

DYNAMIC_PARTITION = (
    "the partition dimension cannot have a run-time index; index the HBM tensor instead"
)
PATTERN_AND_INDEX = (
    "a pattern with a run-time stride or count cannot also have a run-time index; use one of them"
)


class DynamicSlice(NamedTuple):
    """`size` positions from `start`, which may be a run-time value."""

    start: object
    size: int


def ds(start: object, size: int) -> DynamicSlice:
    """An index for `size` positions from `start`: an int, a run-time integer or a 1x1 tile."""
    if not isinstance(size, numbers.Integral) or int(size) < 0:
        raise KernelError(f"nl.ds: size is {size!r}; pass a Python int that is not negative")
    return DynamicSlice(start, int(size))


class _DimIndex(NamedTuple):
    """The positions that an index picks along one dimension."""

    start: object
    length: int
    step: int = 1
    keeps_dimension: bool = True


def index_source(value: object, role: str) -> Register | View:
    """A run-time index as a program holds it: a register, or a tile of one integer."""
    if isinstance(value, RunTimeInteger):
        return scalars.register_of(value, role)
    view = as_view(value)
    if view is None or view.size != 1 or not view.dtype.is_integer:
        raise KernelError(
            f"{role} is {value!r}; pass a register, an NkiScalar or a 1x1 integer tile"
        )
    return index_tile(view, role)


def index_tile(view: View, role: str) -> View:
    if 0 in view.shape:
        raise KernelError(empty_view_message(role, view))
    if view.index is not None:
        raise KernelError(f"{role} has a run-time offset itself; copy it to a tile first")
    low, high = view.byte_span()
    if low < 0 or high > view.tensor.nbytes:
        raise KernelError(f"{role} reaches outside {view.tensor}; shrink its access pattern")
    if view.space is not enums.SBUF:
        current().forbid(f"{role} is {view}; copy it to sbuf first")
    return view


def refuse_indirect(view: View) -> None:
    if view.is_indirect:
        raise KernelError("an .indirect() view cannot be viewed again; take the view before it")
    if view.run_time_dims:
        raise KernelError(
            "a pattern with a run-time stride or count cannot be viewed again; pass it to an "
            "instruction as it is"
        )


def with_index(view: View, added: Index) -> Index:
    """`view`'s run-time index plus `added`. The chip takes one, so two are folded together."""
    if view.index is None:
        return added
    if view.run_time_dims:
        raise KernelError(PATTERN_AND_INDEX)
    if view.index.per_row or added.per_row:
        raise KernelError("a vector_offset cannot be combined with another run-time index")
    current().rewritten = True
    stride = math.gcd(view.index.stride, added.stride) or 1
    first, second = (_scaled(each, stride) for each in (view.index, added))
    return Index((first + second)._register, stride)


def _scaled(index: Index, stride: int) -> NkiScalar:
    source = index.source
    if isinstance(source, Register):
        value = scalars.as_scalar(scalars.wrap(source))
    else:
        value = scalars.scalar_load(source)
    if value.dtype is not dtypes.int32:
        raise KernelError(f"two run-time indices on one tensor must be int32, not {value.dtype}")
    return value if index.stride == stride else value * (index.stride // stride)


def index_view(view: View, key: object) -> View:
    """`view[key]`, as NumPy reads it, but a tile keeps its partitions and two dimensions.

    The result may be empty, as the share of a core with no work is. Only using it is an error.
    """
    refuse_indirect(view)
    keys = key if type(key) is tuple else (key,)
    if len(keys) != len(view.shape) or any(each is None or each is ... for each in keys):
        keys = _expand_ellipsis(keys, view)
    on_chip = view.tensor.on_chip
    result = View(view.tensor, view.dtype, view.offset, (), (), view.index, view.guards)
    shape, strides, dim = [], [], 0
    for each in keys:
        if each is None:
            shape.append(1)
            strides.append(1)
            continue
        extent, stride = view.shape[dim], view.strides[dim]
        start, length, step, keeps_dimension = _dim_index(each, extent, dim, view)
        if dim == 0 and view.has_index_per_row and (length < extent or not keeps_dimension):
            raise KernelError("the rows of a view with a vector_offset cannot be indexed again")
        if type(start) is int:
            result.offset += start * stride
        else:
            source = index_source(start, f"the index for dimension {dim}")
            if on_chip and dim == 0:
                current().forbid(DYNAMIC_PARTITION)
            result.index = with_index(result, Index(source, stride, extent=extent))
            result.guards += (Guard(source, dim, (length - 1) * step + 1, extent),)
        if keeps_dimension or (on_chip and dim == 0):
            shape.append(length)
            strides.append(stride * step)
        dim += 1
    padding = [1] * max(0, (2 if on_chip else 1) - len(shape))
    result.shape, result.strides = tuple(shape + padding), tuple(strides + padding)
    return result


def _expand_ellipsis(keys: tuple[object, ...], view: View) -> tuple[object, ...]:
    """`keys` with a slice for each dimension that it leaves unsaid."""
    ellipses = [i for i, each in enumerate(keys) if each is ...]
    missing = len(view.shape) - sum(each is not None and each is not ... for each in keys)
    if missing < 0 or len(ellipses) > 1:
        raise KernelIndexError(
            f"{len(keys)} indices for {view}; give at most one for each dimension"
        )
    if view.tensor.on_chip and keys and keys[0] is None:
        raise KernelError("a tile's partitions stay its first dimension; put None after them")
    at = ellipses[0] if ellipses else len(keys)
    return keys[:at] + (slice(None),) * missing + keys[at + 1 :]


def _dim_index(key: object, extent: int, dim: int, view: View) -> _DimIndex:
    if type(key) is slice:
        if isinstance(key.start, RunTimeInteger) or isinstance(key.stop, RunTimeInteger):
            return _run_time_slice(key, extent)
        start, stop, step = key.indices(extent)
        if step > 0:
            return _DimIndex(start, len(range(start, stop, step)), step)
        raise KernelIndexError(
            f"{key} runs backwards in dimension {dim} of {view}; give it a positive step"
        )
    picked = _DimIndex(*key) if isinstance(key, DynamicSlice) else _DimIndex(key, 1, 1, False)
    if isinstance(picked.start, numbers.Integral):
        start = int(picked.start)
        if start < 0 and not picked.keeps_dimension:
            start += extent
        if start >= 0 and start + picked.length <= extent:
            return _DimIndex(start, *picked[1:])
    elif picked.length <= extent:
        return picked
    raise KernelIndexError(
        f"{key!r} is outside dimension {dim} of {view}; stay within its {extent} positions"
    )


def _run_time_slice(key: slice, extent: int) -> _DimIndex:
    start = scalars.as_scalar(0 if key.start is None else key.start)
    stop = scalars.as_scalar(extent if key.stop is None else key.stop)
    step = 1 if key.step is None else range(0, 1, key.step).step
    length = scalars.constant_difference(stop, start)
    if length is None or not 0 < length <= extent or step < 1:
        found = "is not known until the kernel runs" if length is None else f"is {length}"
        raise KernelError(
            f"the length of this slice {found}, but must be a constant from 1 to {extent}; "
            "write t[i * 128 : (i + 1) * 128] or t[nl.ds(i * 128, 128)]"
        )
    current().rewritten = True
    return _DimIndex(start, (length + step - 1) // step, step)


def check_partition_stride(view: View) -> None:
    stride, free_size = view.strides[0] * view.dtype.itemsize, view.tensor.partition_bytes
    if view.rows > 1 and (stride <= 0 or stride % free_size):
        current().forbid(
            f"ap: the first stride is {view.strides[0]}, but on chip it steps over partitions; "
            f"make it {free_size // view.dtype.itemsize}, the elements in one of {view.tensor}"
        )


def pattern_index(
    view: View, scalar: object, vector: object, dim: int, stride: int, extent: int
) -> Index:
    if vector is None:
        if view.tensor.on_chip and dim == 0:
            current().forbid(DYNAMIC_PARTITION)
        return Index(index_source(scalar, "ap: scalar_offset"), stride, extent=extent)
    if scalar is not None:
        raise KernelError("ap: pass scalar_offset or vector_offset, not both")
    tile = as_view(vector)
    if tile is None or not tile.dtype.is_integer or tile.size < view.rows:
        raise KernelError(
            f"ap: vector_offset is {vector!r}; pass an integer tile with an index for each of "
            f"the pattern's {view.rows} rows"
        )
    if view.tensor.on_chip or dim != 0:
        current().forbid(
            f"ap: vector_offset indexes dimension {dim} of {view.tensor}; "
            "it works only on dimension 0 of an HBM tensor"
        )
    return Index(index_tile(tile, "ap: vector_offset"), stride, per_row=True, extent=extent)


def as_shape(value: object, size: int | None = None) -> Shape:
    """A tuple of positive ints. Given the `size` that it must hold, one of them may be -1."""
    dims = tuple(value) if isinstance(value, (tuple, Iterable)) else (value,)
    if dims and all(type(dim) is int or isinstance(dim, numbers.Integral) for dim in dims):
        shape = tuple(map(int, dims))
        if size is not None and shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(size // -math.prod(shape) if dim == -1 else dim for dim in shape)
        if min(shape) > 0 and size in (None, math.prod(shape)):
            return shape
    holding = "" if size is None else f" whose product is {size}"
    raise KernelError(f"shape is {value!r}; give one or more positive Python ints{holding}")


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that visit the same elements in the same order under `new_shape`, if any do."""
    runs: list[list[int]] = []  # The evenly spaced runs, innermost first: [count, stride].
    for count, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= count
        elif count > 1:
            runs.append([count, stride])
    result: list[int] = []
    remaining, step = runs.pop(0) if runs else (1, 1)
    for count in reversed(new_shape):
        if remaining == 1 and count > 1:
            remaining, step = runs.pop(0)
        if remaining % count:
            return None
        result.append(step)
        remaining, step = remaining // count, step * count
    return tuple(reversed(result))
