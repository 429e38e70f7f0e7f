"""The tensors that hold tangents or cotangents, each laid out as the tensor that it shadows."""

from collections.abc import Callable, Sequence

from jax_nki.ir import views
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.dtypes import DType
from jax_nki.ir.enums import SBUF, MemoryRegion
from jax_nki.ir.statements import Allocate
from jax_nki.ir.transforms.activity import Key
from jax_nki.ir.transforms.linearize import Step, key_of
from jax_nki.ir.values import Tensor, View


def shadow_of(e: Emitter, tensor: Tensor, held: DType, dtype: DType, space: MemoryRegion) -> Tensor:
    """A tensor of `dtype`, with an element for each `held` that `tensor` has room for."""
    shape = tensor.shape
    if held.itemsize != tensor.dtype.itemsize:
        rows = shape[0] if tensor.on_chip else 1
        shape = (rows, tensor.nbytes // rows // held.itemsize)
    return e.allocate(shape, dtype, space).tensor


class Shadows:
    """One core's shadows. That of a tile is made when it is first used, full of zeros.

    Attributes:
      tensors: By the `Key` that each shadows. Those in HBM are given.
    """

    def __init__(
        self,
        emitter: Emitter,
        steps: Sequence[Step],
        in_hbm: dict[Key, Tensor],
        dtype_for: Callable[[DType], DType],
    ) -> None:
        self._emitter, self._dtype_for, self.tensors = emitter, dtype_for, dict(in_hbm)
        self.depths: dict[int, int] = {}
        self._note_depths(steps, 0)

    def _note_depths(self, steps: Sequence[Step], depth: int) -> None:
        for step in steps:
            if isinstance(step.statement, Allocate):
                self.depths[step.statement.tensor.id] = depth
            for inner in step.blocks:
                self._note_depths(inner, depth + 1)

    def view(self, primal: View) -> View:
        e, key = self._emitter, key_of(primal)
        if key not in self.tensors:
            with e.hoisted(self.depths[key[0]]):
                self.tensors[key] = shadow_of(
                    e, primal.tensor, key[1], self._dtype_for(key[1]), SBUF
                )
                e.fill(self.tensors[key].whole())
        tensor = self.tensors[key]
        pattern = primal.offset, primal.shape, primal.strides, primal.index, primal.guards
        return View(tensor, tensor.dtype, *pattern)


def loaded(e: Emitter, view: View, skips: bool) -> View:
    """The view, or if it has a run-time index a copy, with zeros in the rows that it skips."""
    if view.index is None:
        return view
    shape = view.shape if len(view.shape) > 1 else (view.rows, 1)
    copy = e.buffer(shape, view.dtype)
    if skips:
        e.fill(copy)
    for top, rows in views.row_tiles(view) if view.has_index_per_row else [(0, view)]:
        e.copy(views.row_range(copy, top, top + rows.rows), rows, skips=skips)
    return copy
