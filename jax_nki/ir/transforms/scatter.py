"""Adds to a cotangent, or reads it, through views that may reach an element more than once."""

from jax_nki.ir import views
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.dtypes import float32
from jax_nki.ir.enums import PRIVATE_HBM, PSUM
from jax_nki.ir.operators import Operator
from jax_nki.ir.regions import region
from jax_nki.ir.transforms.shadows import loaded
from jax_nki.ir.values import Index, View

_ADD = Operator("add")
_EXACT_INDICES = 1 << 24
_LONGEST_SKEW = 8192


def is_plain(view: View) -> bool:
    """Whether a view reaches each element at most once, whatever its index holds."""
    return not view.has_index_per_row and views.is_injective(view.shape, view.strides)


def add(e: Emitter, target: View, value: View, skips: bool) -> None:
    """`target += value`, pairing their elements in order."""
    if not is_plain(target):
        target = _with_columns(target)
        (_add_rows if target.has_index_per_row else _add_repeated)(e, target, value, skips)
    elif target.index is not None:
        total = loaded(e, target, skips)
        add(e, total, value, skips)
        e.copy(target, total, skips=skips)
    elif views.suits_engines(target) and value.tensor.on_chip and value.rows == target.rows:
        if target.first_partition:
            e.copy(target, e.binary("add", target, value))
        else:
            e.emit("tensor_tensor", target, target, e.operand(value), _ADD)
    else:
        e.emit(
            "dma_compute",
            target,
            (target, e.in_sbuf(value) if value.space is PSUM else value),
            _ADD,
        )


def _with_columns(view: View) -> View:
    return (
        view if len(view.shape) > 1 else views.with_dims(view, (view.rows, 1), (*view.strides, 1))
    )


def _add_repeated(e: Emitter, target: View, value: View, skips: bool) -> None:
    value, shape = e.shaped(value, target.shape), target.shape
    dims = [dim for dim, count in enumerate(shape) if count > 1]
    repeats = [dim for dim in dims if target.strides[dim] == 0]
    low, high = target.span()
    if value.tensor.on_chip and repeats:
        dim = repeats[-1]
        if dim == 0:
            total = e.reduce_rows("add", value)
        else:
            order = (*(each for each in range(len(shape)) if each != dim), dim)
            source, total = (
                views.permuted(e.operand(value), order),
                e.allocate((shape[0], value.columns // shape[dim])),
            )
            e.emit("tensor_reduce", total, _ADD, source, (len(shape) - 1,))
        add(e, views.sliced(target, dim, 0, 1), total, skips)
    elif value.tensor.on_chip and not target.tensor.on_chip and _is_sliding_window(target):
        # Each row goes to its own place in a row of zeros, so that they can be summed as a tile.
        span = high - low + 1
        rows = e.fill(e.allocate((shape[0], span), space=PRIVATE_HBM))
        e.copy(views.with_dims(rows, shape, (span + target.strides[0], *target.strides[1:])), value)
        add(e, views.with_dims(target, (1, span), (span, 1)), e.reduce_rows("add", rows), skips)
    else:
        dim = min(dims, key=lambda x: (not is_plain(views.sliced(target, x, 0, 1)), shape[x]))
        for i in range(shape[dim]):
            add(e, views.sliced(target, dim, i, i + 1), views.sliced(value, dim, i, i + 1), skips)


def _is_sliding_window(view: View) -> bool:
    """Whether its rows overlap one another, and together cover a short range without gaps."""
    (low, high), reached = view.byte_span(), region(view)
    is_dense = (
        reached.is_exact and reached.nbytes == high - low <= _LONGEST_SKEW * view.dtype.itemsize
    )
    return is_dense and min(view.strides) > 0 and is_plain(views.sliced(view, 0, 0, 1))


def _indices(view: View) -> View:
    assert view.index is not None and isinstance(view.index.source, View)
    return view.index.source


def _are_rows_apart(view: View) -> bool:
    """Whether two rows share an element only if their indices are equal, as float32 can tell."""
    assert view.index is not None
    (low, high), stride = view.span(), view.index.stride
    count = view.tensor.nbytes // view.dtype.itemsize // max(stride, 1)
    return (
        high - low < stride
        and count < _EXACT_INDICES
        and views.is_injective(view.shape[1:], view.strides[1:])
    )


def _single_row(view: View, row: int) -> View:
    view = views.row_range(view, row, row + 1)
    assert view.index is not None
    index = Index(view.index.source, view.index.stride, extent=view.index.extent)
    return View(view.tensor, view.dtype, view.offset, view.shape, view.strides, index, view.guards)


def _same_index(e: Emitter, rows: View) -> View:
    """A matrix that is 1 for each pair of rows that have the same index."""

    def compare() -> View:
        numbers = e.in_sbuf(_indices(rows), float32)
        return e.binary(
            "equal", e.transpose(e.duplicate(views.broadcast(numbers, rows.rows))), numbers
        )

    return e.reusing("same index", _indices(rows), compare)


def _add_rows(e: Emitter, target: View, value: View, skips: bool) -> None:
    """Rows that share an index all write the sum of their values, so their order cannot matter."""
    value = e.shaped(value, target.shape)
    for top, rows in views.row_tiles(target):
        part = views.row_range(value, top, top + rows.rows)
        if rows.rows > 1 and _are_rows_apart(rows):
            sums = e.matmul([(_same_index(e, rows), part)], float32)
            e.copy(rows, e.binary("add", loaded(e, rows, skips), sums), skips=skips)
        else:
            for i in range(rows.rows):
                add(e, _single_row(rows, i), views.row_range(part, i, i + 1), skips)


def take(e: Emitter, target: View, skips: bool) -> View:
    """The cotangent of a write. Of several writes to one element, only the last has any."""
    if is_plain(target):
        return loaded(e, target, skips)
    target = _with_columns(target)
    if target.has_index_per_row and target.rows > 1 and _are_rows_apart(target):
        ((_, target),) = views.row_tiles(target)
        later = e.allocate((target.rows, target.rows))
        pattern = ((1, target.rows),)
        e.emit(
            "affine_select", later, pattern, -1, _same_index(e, target), 0.0, Operator("greater")
        )
        is_last = e.binary("equal", e.reduce("add", later), 0.0)
        return e.select(e.spread(is_last, target.columns), loaded(e, target, skips))
    result = e.buffer(target.shape)
    dim = 0 if target.has_index_per_row else next(i for i, n in enumerate(target.shape) if n > 1)
    for i in reversed(range(target.shape[dim])):
        piece = (
            _single_row(target, i)
            if target.has_index_per_row
            else views.sliced(target, dim, i, i + 1)
        )
        e.copy(views.sliced(result, dim, i, i + 1), take(e, piece, skips))
        e.fill(piece, skips=skips)
    return result
