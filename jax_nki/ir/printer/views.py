"""Views, as NKI source: a name or slices where that is exact, and otherwise `.ap`."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from jax_nki.ir.printer.literals import list_of, literal
from jax_nki.ir.values import Register, Shape, View, row_major_strides


class Variable(NamedTuple):
    """Where a tensor is in the print: all of `name`, or one lane of it.

    Attributes:
      leading: The sizes of the lane dimensions that come before the tensor's own.
      position: The variables that hold this lane's index in each of them.
    """

    name: str
    leading: Shape = ()
    position: tuple[str, ...] = ()

    def subscripted(self, *subscripts: str) -> str:
        every = (*self.position, *subscripts)
        return f"{self.name}[{', '.join(every)}]" if every else self.name


def format_view(
    view: View, variable: Variable, expression: Callable[[Register | View], str]
) -> str:
    """An expression that records as `view`. `expression` gives that of a run-time index."""
    tensor = view.tensor
    if (index := view.index) is not None and index.columns:
        shape, strides = (view.rows, index.columns), (view.strides[0], index.stride)
        whole = dataclasses.replace(view, shape=shape, strides=strides, index=None)
        picks = f"{expression(index.source)}, num_elem={view.columns}"
        return f"{format_view(whole, variable, expression)}.indirect({picks})"
    if view.index is None and view.dtype is tensor.dtype:
        if (subscripts := _subscripts(view)) is not None:
            return variable.subscripted(*subscripts)
        if not variable.leading and _is_reshape(view):
            return f"{variable.name}.reshape({literal(view.shape)})"
    base = variable.name
    pattern = [[str(x) for x in pair] for pair in zip(view.strides, view.shape, strict=True)]
    for dim, is_stride, register in view.run_time_dims:
        pattern[dim][0 if is_stride else 1] = expression(register)
    arguments = [f"pattern={list_of(map(list_of, pattern))}"]
    if offset := _offset(view, variable):
        arguments.append(f"offset={offset}")
    if view.index is not None and not view.run_time_dims:
        base, dim = _indexable(view, variable)
        keyword = "vector_offset" if view.index.per_row else "scalar_offset"
        arguments += [f"{keyword}={expression(view.index.source)}", f"indirect_dim={dim}"]
    elif view.dtype is not tensor.dtype:
        arguments.append(f"dtype={literal(view.dtype)}")
    return f"{base}.ap({', '.join(arguments)})"


def format_result(view: View, variable: Variable) -> str:
    """A view of a whole HBM tensor, with all its lanes."""
    tensor = view.tensor
    base, shape = variable.name, variable.leading + tensor.shape
    if view.dtype is not tensor.dtype:
        base, shape = _reinterpreted(base, shape, view)
    wanted = variable.leading + view.shape
    return base if shape == wanted else f"{base}.reshape({literal(wanted)})"


def _is_reshape(view: View) -> bool:
    keeps_partitions = len(view.shape) > 1 and view.rows == view.tensor.shape[0]
    return (
        view.is_whole
        and view.strides == row_major_strides(view.shape)
        and (keeps_partitions or not view.tensor.on_chip)
    )


def _subscripts(view: View) -> list[str] | None:
    """The slices and integers that select `view` from its tensor, if any do."""
    tensor = view.tensor
    dense = row_major_strides(tensor.shape)
    if (view.offset, view.shape, view.strides) == (0, tensor.shape, dense):
        return []
    # NKI puts dimensions back to keep a tile 2-D, and never drops the partitions.
    if len(view.shape) < (2 if tensor.on_chip else 1):
        return None
    if not 0 <= view.offset < math.prod(tensor.shape):
        return None
    wanted = list(zip(view.shape, view.strides, strict=True))
    subscripts = []
    for dim, (extent, unit) in enumerate(zip(tensor.shape, dense, strict=True)):
        start = view.offset // unit % extent
        if wanted and (text := _slice(start, *wanted[0], extent, unit)):
            subscripts.append(text)
            del wanted[0]
        elif dim == 0 and tensor.on_chip:
            return None
        else:
            subscripts.append(str(start))
    return None if wanted else subscripts


def _slice(start: int, count: int, stride: int, extent: int, unit: int) -> str | None:
    step, remainder = divmod(stride, unit)
    stop = start + (count - 1) * step + 1
    if remainder or step < 1 or stop > extent or (count == 1 and step > 1):
        return None
    if step > 1:
        return f"{start}:{stop}:{step}"
    return ":" if count == extent else f"{start}:{stop}"


def _offset(view: View, variable: Variable) -> str:
    lane_size = view.tensor.nbytes // view.dtype.itemsize
    steps = zip(variable.position, row_major_strides(variable.leading), strict=True)
    terms = [f"{index} * {step * lane_size}" for index, step in steps]
    return " + ".join([*terms, str(view.offset)] if view.offset else terms)


def _indexable(view: View, variable: Variable) -> tuple[str, int]:
    """The whole tensor, shaped so that one dimension has the index's stride; and that dimension.

    AWS's documents disagree about `.ap` on a view that starts further in, so this one never does.
    """
    assert view.index is not None
    stride, on_chip = view.index.stride, view.tensor.on_chip
    base, shape = variable.name, variable.leading + view.tensor.shape
    if view.dtype is not view.tensor.dtype:
        base, shape = _reinterpreted(base, shape, view)
    dense = row_major_strides(shape)
    dims = range(1 if on_chip else 0, 1 if view.index.per_row else len(shape))
    partitions = shape[:1] if on_chip else ()
    dim, size = len(partitions), math.prod(shape[len(partitions) :])
    for each in dims:
        spans_all = shape[each] * stride == size
        if dense[each] == stride and (spans_all or shape[each] >= (view.index.extent or math.inf)):
            return base, each
    if stride > 0 and size % stride == 0:
        return f"{base}.reshape({literal((*partitions, size // stride, stride))})", dim
    if 0 < stride < size:
        flat = f"{base}.reshape({literal((*partitions, size))})"
        return f"{flat}[{':, ' * dim}::{stride}]", dim
    # No slice has this stride, so only an access pattern can have given it.
    pattern = [*([size, count] for count in partitions), [stride, 1]]
    return f"{base}.ap(pattern={literal(pattern)})", dim


def _reinterpreted(base: str, shape: Shape, view: View) -> tuple[str, Shape]:
    """`base`, of `shape`, in the view's dtype; and the shape that it then has."""
    old, new = view.tensor.dtype.itemsize, view.dtype.itemsize
    if shape[-1] * old % new:
        partitions = shape[:1] if view.tensor.on_chip else ()
        shape = (*partitions, math.prod(shape[len(partitions) :]))
        base = f"{base}.reshape({literal(shape)})"
        if odd := shape[-1] * old % new // old:
            shape = (*partitions, shape[-1] - odd)
            base = f"{base}[{':, ' * len(partitions)}:{shape[-1]}]"
    return f"{base}.view({literal(view.dtype)})", (*shape[:-1], shape[-1] * old // new)
