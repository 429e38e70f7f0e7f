"""Allocating tensors, and moving whole tensors between memories."""

import os
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DTypeLike, as_dtype
from jax_nki.ir.enums import HBM, ON_CHIP, PSUM, SBUF, SHARED_HBM, RegionLike
from jax_nki.ir.errors import KernelError
from jax_nki.ir.instructions.dma import dma_copy, dma_transpose
from jax_nki.ir.instructions.elementwise import tensor_copy
from jax_nki.lang.indexing import as_shape
from jax_nki.lang.recorder import current
from jax_nki.lang.tensor import NkiTensor, as_region


def is_hbm(buffer: RegionLike) -> bool:
    return as_region(buffer) in HBM


def is_on_chip(buffer: RegionLike) -> bool:
    return as_region(buffer) in ON_CHIP


def is_psum(buffer: RegionLike) -> bool:
    return as_region(buffer) is PSUM


def is_sbuf(buffer: RegionLike) -> bool:
    return as_region(buffer) is SBUF


def as_tensor(value: object, role: str) -> NkiTensor:
    if not isinstance(value, NkiTensor):
        raise KernelError(f"{role} must be a tensor, not {value!r}")
    return value


def ndarray(
    shape: Sequence[int],
    dtype: DTypeLike,
    buffer: RegionLike = SBUF,
    name: str = "",
    address: tuple[int, int] | None = None,
) -> NkiTensor:
    """A new tensor, whose contents are undefined. On chip, `shape[0]` counts partitions."""
    recorder, dims, space = current(), as_shape(shape), as_region(buffer)
    if space is SBUF or space is PSUM:
        if len(dims) == 1:
            dims = (*dims, 1)
            recorder.rewrite(
                f"NKI 0.7 refuses a tile of one dimension; give it, or the tensor that it is "
                f"loaded from, the shape {dims}"
            )
        if dims[0] > PARTITIONS:
            recorder.forbid(
                f"a tile of shape {list(dims)} needs {dims[0]} partitions, but there are "
                f"{PARTITIONS}; split its first dimension into tiles"
            )
    if address is not None:
        address = (int(address[0]), int(address[1]))
    tensor = recorder.allocate(dims, as_dtype(dtype), space, name or "", address)
    return NkiTensor._of(tensor.whole())


def empty_like(
    x: NkiTensor, dtype: DTypeLike | None = None, buffer: RegionLike | None = None, name: str = ""
) -> NkiTensor:
    """A new tensor like `x`, whose contents are undefined."""
    x = as_tensor(x, "empty_like: x")
    return ndarray(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def full(
    shape: Sequence[int],
    fill_value: float,
    dtype: DTypeLike,
    buffer: RegionLike = SBUF,
    name: str = "",
) -> NkiTensor:
    """A new tensor filled with `fill_value`."""
    tensor = ndarray(shape, dtype, buffer, name)
    if is_hbm(buffer):
        current().rewrite(
            "NKI 0.7 refuses to fill a new tensor in HBM; allocate it with nl.ndarray, and copy "
            "a filled tile to it"
        )
    tensor[...] = fill_value
    return tensor


def zeros(
    shape: Sequence[int], dtype: DTypeLike, buffer: RegionLike = SBUF, name: str = ""
) -> NkiTensor:
    """A new tensor of zeros."""
    return full(shape, 0, dtype, buffer, name)


def ones(
    shape: Sequence[int], dtype: DTypeLike, buffer: RegionLike = SBUF, name: str = ""
) -> NkiTensor:
    """A new tensor of ones."""
    return full(shape, 1, dtype, buffer, name)


def zeros_like(
    x: NkiTensor, dtype: DTypeLike | None = None, buffer: RegionLike | None = None, name: str = ""
) -> NkiTensor:
    """A new tensor of zeros like `x`."""
    x = as_tensor(x, "zeros_like: x")
    return zeros(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def shared_constant(constant: npt.ArrayLike | os.PathLike[str]) -> NkiTensor:
    """A tensor in shared HBM holding a NumPy array, or the contents of a `.npy` file."""
    data = np.load(constant) if isinstance(constant, str | os.PathLike) else np.asarray(constant)
    shape, dtype = as_shape(data.shape), as_dtype(data.dtype)
    tensor = current().allocate(shape, dtype, SHARED_HBM, constant=data.tobytes())
    return NkiTensor._of(tensor.whole())


def load(src: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """A copy of an HBM tensor in SBUF."""
    tile = empty_like(as_tensor(src, "load: src"), dtype, SBUF)
    current().emit(dma_copy, tile, src)
    return tile


def load_transpose2d(src: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """A transposed copy of a 2-D HBM tensor in SBUF."""
    tile = ndarray(as_tensor(src, "load_transpose2d: src").shape[::-1], src.dtype)
    current().emit(dma_transpose, tile, src)
    return cast(tile, dtype)


def store(dst: NkiTensor, value: NkiTensor) -> None:
    """Copies an SBUF tile to an HBM tensor."""
    current().emit(dma_copy, dst, value)


def copy(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """A copy of a tile in SBUF."""
    tile = empty_like(as_tensor(x, "copy: x"), dtype, SBUF)
    current().emit(tensor_copy, tile, x)
    return tile


def cast(x: NkiTensor, dtype: DTypeLike | None) -> NkiTensor:
    """`x` itself if it has that dtype, or none is given; otherwise a converted copy."""
    return x if dtype is None or x.dtype == dtype else copy(x, dtype)
