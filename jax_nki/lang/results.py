"""What a kernel may return."""

from __future__ import annotations

from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import KernelError
from jax_nki.ir.findings import unsupported
from jax_nki.ir.instructions.dma import dma_copy
from jax_nki.ir.values import View, row_major_strides
from jax_nki.lang.recorder import current
from jax_nki.lang.tensor import NkiTensor


def as_output(result: object) -> View:
    """`result` as a whole HBM tensor, copying it into one if it is anything less."""
    if not isinstance(result, NkiTensor):
        raise KernelError(
            f"it returned {result!r}; return tensors, or tuples, lists or dicts of them"
        )
    recorder, view = current(), result._ir
    recorder.use(view, "a returned tensor")
    if 0 in view.shape:
        raise KernelError(f"it returned {view}, which is empty; return None instead")
    if view.tensor.on_chip:
        message = f"it returned {view}; copy it to a tensor in nl.shared_hbm and return that"
        recorder.report(unsupported(message))
    elif view.is_whole and view.tensor.constant is None:
        return View(view.tensor, view.dtype, 0, view.shape, row_major_strides(view.shape))
    recorder.rewritten = True
    copy = recorder.allocate(view.shape, view.dtype, SHARED_HBM).whole()
    recorder.emit(dma_copy, NkiTensor._of(copy), result)
    return copy
