"""`NkiTensor`: a view of storage, and the ways to make other views of it."""

from __future__ import annotations

import builtins
import dataclasses
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType, DTypeLike, as_dtype
from jax_nki.ir.enums import SBUF, SHARED_HBM, InputRegion, MemoryRegion, RegionLike
from jax_nki.ir.errors import KernelError, KernelIndexError
from jax_nki.ir.instructions.dma import dma_copy
from jax_nki.ir.instructions.elementwise import memset, tensor_copy
from jax_nki.ir.kinds import KindError, member
from jax_nki.ir.values import Guard, Index, Shape, Tensor, View, is_row_major
from jax_nki.lang import indexing
from jax_nki.lang.indexing import as_shape, reshaped_strides
from jax_nki.lang.patterns import with_pattern
from jax_nki.lang.recorder import current, is_our_call, is_recording
from jax_nki.lang.scalars import IntegerLike

_FILL_COLUMNS = 2048


def as_region(buffer: RegionLike) -> MemoryRegion:
    if type(buffer) is MemoryRegion:
        return buffer
    if type(buffer) is InputRegion:
        return SHARED_HBM
    try:
        return MemoryRegion(member(MemoryRegion, buffer))
    except KindError:
        raise KernelError(
            f"buffer is {buffer!r}; pass nl.sbuf, nl.psum, nl.private_hbm or nl.shared_hbm"
        ) from None


def _forwarded(path: str) -> Any:
    return property(operator.attrgetter(path), doc="")


class NkiTensor:
    """A tensor in HBM, SBUF or PSUM. On chip, dimension 0 is the partitions, and stays so.

    Every method returns a view of the same storage. Make tensors with `nl.ndarray`.
    """

    __slots__ = ("_ir",)
    _ir: View
    strides: Shape = _forwarded("_ir.strides")
    offset: int = _forwarded("_ir.offset")
    dtype: DType = _forwarded("_ir.dtype")
    name: str = _forwarded("_ir.tensor.name")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        storage: NkiTensor | None,
        buffer: RegionLike = SBUF,
        name: str = "",
        address: tuple[int, int] | None = None,
    ) -> None:
        """Another tensor's `storage` under a new shape and dtype; with None, a mere placeholder."""
        if storage is None:
            space = as_region(buffer)
            self._ir = Tensor(-1, as_shape(shape), as_dtype(dtype), space, name, address).whole()
        elif isinstance(storage, NkiTensor):
            self._ir = storage.view(dtype).reshape(shape)._ir
        else:
            raise KernelError(f"NkiTensor: storage is {storage!r}; make tensors with nl.ndarray")

    @classmethod
    def _of(cls, view: View) -> NkiTensor:
        tensor = object.__new__(cls)
        tensor._ir = view
        return tensor

    def _with(self, **changes: Any) -> NkiTensor:
        indexing.refuse_indirect(self._ir)
        return self._of(dataclasses.replace(self._ir, **changes))

    @property
    def shape(self) -> Shape:
        view = self._ir
        if view.index is not None and view.has_run_time_size:
            raise KernelError(
                "a pattern with a run-time count has no shape until the kernel runs; allocate the "
                "other operand yourself, and give it the same count"
            )
        return view.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def buffer(self) -> RegionLike:
        tensor = self._ir.tensor
        is_input = not tensor.on_chip and is_recording() and current().is_input(tensor)
        return InputRegion.shared_hbm if is_input else tensor.space

    @property
    def ndim(self) -> int:
        return len(self._ir.shape)

    @property
    def data(self) -> NkiTensor:
        """The tensor itself, so that it can stand where a grid of tiles does."""
        return self

    @property
    def base_tensor(self) -> NkiTensor:
        """The tensor itself. AWS's MX kernels ask it of tensors as well as of their own views."""
        if is_recording():
            current().rewritten = True
        return self

    def __repr__(self) -> str:
        return f"<tensor {self._ir}>"

    def is_contiguous(self) -> bool:
        """Whether the elements (on chip, those of each partition) are adjacent and in order."""
        first = 1 if self._ir.tensor.on_chip else 0
        return is_row_major(self.shape[first:], self.strides[first:])

    def is_indirect(self) -> bool:
        """Whether the view's address depends on a run-time index."""
        return self._ir.index is not None

    def get_pattern(self) -> list[list[int]]:
        """The `[[stride, count], ...]` that `ap` would need for this view."""
        return [list(pair) for pair in zip(self.strides, self.shape, strict=True)]

    def __getitem__(self, key: object) -> NkiTensor:
        return self._of(indexing.index_view(self._ir, key))

    def __setitem__(self, key: object, value: NkiTensor | float) -> None:
        """Copies a tensor to the selection, or fills it with a number."""
        dst = self[key]
        if isinstance(value, NkiTensor):
            on_chip = dst._ir.tensor.on_chip and value._ir.tensor.on_chip
            current().emit(tensor_copy if on_chip else dma_copy, dst, value)
        elif dst._ir.tensor.on_chip:
            current().emit(memset, dst, value)
        else:
            _fill_hbm(dst, value)

    def _dim(self, dim: int, rank: int | None = None) -> int:
        rank = self.ndim if rank is None else rank
        if not isinstance(dim, numbers.Integral) or not -rank <= dim < rank:
            raise KernelIndexError(f"dim is {dim!r} for {self._ir}; use 0 to {rank - 1}")
        return int(dim) % rank

    @property
    def _has_fixed_rows(self) -> bool:
        """Whether dimension 0 is the partitions, or the positions of a `vector_offset`."""
        view = self._ir
        return view.tensor.on_chip or view.has_index_per_row

    def _keep_rows(self, call: str, kept: bool) -> None:
        if self._has_fixed_rows and not kept:
            raise KernelError(
                f"{call} would change dimension 0 of {self._ir}, which is tied to the "
                "partitions; work on the free dimensions, or transpose with nisa.nc_transpose"
            )

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> NkiTensor:
        """Positions `range(start, end, step)` of `dim`. Unlike brackets, it does not clamp."""
        dim = self._dim(dim)
        if not 0 <= start < end <= self.shape[dim]:
            raise KernelIndexError(
                f"slice {start}:{end} is outside dimension {dim} of {self._ir}; "
                f"keep 0 <= start < end <= {self.shape[dim]}"
            )
        return self[(builtins.slice(None),) * dim + (builtins.slice(start, end, step),)]

    def select(self, dim: int, index: IntegerLike | NkiTensor) -> NkiTensor:
        """One position of `dim`, which is dropped. `index` may be a run-time value."""
        return self[(builtins.slice(None),) * self._dim(dim) + (index,)]

    def vector_select(self, dim: int, vector_offset: NkiTensor) -> NkiTensor:
        """The rows of an HBM tensor that a `(P, 1)` tile of indices names."""
        pattern = [[self.strides[0], vector_offset.shape[0]], *self.get_pattern()[1:]]
        return self.ap(pattern, vector_offset=vector_offset, indirect_dim=dim)

    def permute(self, dims: Sequence[int]) -> NkiTensor:
        """The dimensions in another order."""
        order = [self._dim(dim) for dim in dims]
        if sorted(order) != list(range(self.ndim)):
            raise KernelError(f"permute: dims is {dims}; name each dimension of {self._ir} once")
        self._keep_rows("permute", order[0] == 0)
        shape, strides = (tuple(each[dim] for dim in order) for each in (self.shape, self.strides))
        return self._with(shape=shape, strides=strides)

    def broadcast(self, dim: int, size: int) -> NkiTensor:
        """A dimension of size 1, repeated `size` times."""
        dim = self._dim(dim)
        self._keep_rows("broadcast", dim != 0)
        if self.shape[dim] != 1:
            raise KernelError(f"broadcast: dimension {dim} of {self._ir} must have size 1")
        return self._with(
            shape=as_shape((*self.shape[:dim], size, *self.shape[dim + 1 :])),
            strides=(*self.strides[:dim], 0, *self.strides[dim + 1 :]),
        )

    def reshape(self, shape: Sequence[int]) -> NkiTensor:
        """The same elements in the same order, if strides can reach them under `shape`."""
        new = as_shape(shape, self.size)
        self._keep_rows("reshape", new[0] == self.shape[0])
        first = 1 if self._has_fixed_rows else 0
        if self._ir.tensor.on_chip and len(new) == 1:
            new = (*new, 1)
        strides = reshaped_strides(self.shape[first:], self.strides[first:], new[first:])
        if strides is None:
            raise KernelError(
                f"{self._ir} has strides {self.strides}, so it cannot be seen as {list(new)}; "
                "copy it to a new tensor first"
            )
        return self._with(shape=new, strides=self.strides[:first] + strides)

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> NkiTensor:
        """One dimension split into several."""
        dim = self._dim(dim)
        parts = as_shape(shape, self.shape[dim])
        return self.reshape(self.shape[:dim] + parts + self.shape[dim + 1 :])

    def flatten_dims(self, start_dim: int, end_dim: int) -> NkiTensor:
        """Dimensions `start_dim` to `end_dim`, inclusive, merged into one."""
        start, stop = self._dim(start_dim), self._dim(end_dim) + 1
        merged = math.prod(self.shape[start:stop])
        return self.reshape((*self.shape[:start], merged, *self.shape[stop:]))

    def expand_dim(self, dim: int) -> NkiTensor:
        """A new dimension of size 1 at `dim`."""
        dim = self._dim(dim, self.ndim + 1)
        self._keep_rows("expand_dim", dim != 0)
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def squeeze_dim(self, dim: int) -> NkiTensor:
        """A dimension of size 1, dropped."""
        dim = self._dim(dim)
        self._keep_rows("squeeze_dim", dim != 0)
        if self.shape[dim] != 1:
            raise KernelError(f"squeeze_dim: dimension {dim} of {self._ir} must have size 1")
        return self.select(dim, 0)

    def rearrange(
        self,
        src_pattern: Sequence[str | Sequence[str]],
        dst_pattern: Sequence[str | Sequence[str]],
        fixed_sizes: dict[str, int] | None = None,
    ) -> NkiTensor:
        """Splits, reorders and merges dimensions by name, as einops does."""
        sources, results = (
            [(each,) if isinstance(each, str) else tuple(each) for each in pattern]
            for pattern in (src_pattern, dst_pattern)
        )
        before, after = ([name for group in each for name in group] for each in (sources, results))
        if len(sources) != self.ndim or sorted(set(before)) != sorted(after):
            raise KernelError(
                f"rearrange: {src_pattern} and {dst_pattern} must use the same names once each, "
                f"and the first must have an entry for each dimension of {self._ir}"
            )
        sizes: dict[str, int] = {}
        for group, extent in zip(sources, self.shape, strict=True):
            known = [(fixed_sizes or {}).get(name, -1) for name in group]
            sizes.update(zip(group, as_shape(known, extent), strict=True))
        split = self.reshape([sizes[name] for name in before])
        ordered = split.permute([before.index(name) for name in after])
        return ordered.reshape([math.prod(sizes[name] for name in group) for group in results])

    def view(self, dtype: DTypeLike) -> NkiTensor:
        """The same bytes as another dtype; the last dimension grows or shrinks to fit."""
        new, old = as_dtype(dtype), self._ir
        if new.itemsize == old.dtype.itemsize:
            return self._with(dtype=new)
        if old.shape[-1] > 1 and old.strides[-1] != 1:
            raise KernelError(f"view: the last dimension of {old} must be contiguous; copy it")
        return self._retyped(new)._with(
            shape=(*old.shape[:-1], self._rescaled(old.shape[-1], new)),
            strides=(*(self._rescaled(stride, new) for stride in old.strides[:-1]), 1),
        )

    reinterpret_cast = view

    def _rescaled(self, elements: int, dtype: DType) -> int:
        count, remainder = divmod(elements * self.dtype.itemsize, dtype.itemsize)
        if remainder:
            raise KernelError(
                f"{elements} elements of {self._ir} are not a whole number of {dtype}; "
                f"keep its offset, strides and last dimension multiples of {dtype.itemsize} bytes"
            )
        return count

    def ap(
        self,
        pattern: Sequence[Sequence[IntegerLike]],
        offset: int | None = None,
        scalar_offset: IntegerLike | NkiTensor | None = None,
        vector_offset: NkiTensor | None = None,
        indirect_dim: int = 0,
        dtype: DTypeLike | None = None,
    ) -> NkiTensor:
        """An explicit access pattern, `[[stride, count], ...]`, over the flattened storage.

        `offset` adds to this view's own. `scalar_offset` (one run-time index) and `vector_offset`
        (one for each row of the pattern) count along this view's `indirect_dim`. Without
        them, any stride or count may be a run-time integer.
        """
        indexing.refuse_indirect(self._ir)
        base = self if dtype is None else self._retyped(as_dtype(dtype))
        view = with_pattern(base._ir, pattern, offset)
        if scalar_offset is not None or vector_offset is not None:
            dim = self._dim(indirect_dim)
            stride = self._rescaled(self.strides[dim], view.dtype)
            if isinstance(scalar_offset, numbers.Integral) and vector_offset is None:
                view.offset += int(scalar_offset) * stride
            else:
                offsets, extent = (scalar_offset, vector_offset), self.shape[dim]
                index = indexing.pattern_index(view, *offsets, dim, stride, extent)
                view.index = indexing.with_index(view, index)
                if is_our_call():  # AWS does not say whether it checks the index or the address.
                    view.guards += (Guard(index.source, dim, 1, extent),)
        return self._of(view)

    def indirect(self, index: NkiTensor, num_elem: int | None = None) -> NkiTensor:
        """`num_elem` columns of a tile, chosen at run time, for an engine to gather or scatter.

        Each group of 16 partitions (32 on the tensor engine) takes column `i` from the offset at
        `index[i % 16, i // 16]` of that group. By default there are `index.size` columns.
        """
        view = self._ir
        if not view.tensor.on_chip or view.index is not None:
            raise KernelError(
                f"indirect: {view} is in HBM or has a run-time index already; copy it to a tile"
            )
        if not (
            isinstance(index, NkiTensor) and index.dtype.is_integer and index.shape[0] == view.rows
        ):
            raise KernelError(
                f"indirect: index is {index!r}; pass an integer tile of {view.rows} partitions"
            )
        flat = self.reshape((view.rows, view.columns))
        offsets = indexing.index_tile(index._ir, "indirect: index")
        return flat._with(
            shape=as_shape((view.rows, index.size if num_elem is None else num_elem)),
            strides=(flat.strides[0], 0),
            index=Index(offsets, flat.strides[1], columns=view.columns),
        )

    def _retyped(self, dtype: DType) -> NkiTensor:
        index = self._ir.index
        return self._with(
            dtype=dtype,
            offset=self._rescaled(self.offset, dtype),
            index=index and dataclasses.replace(index, stride=self._rescaled(index.stride, dtype)),
        )


def _fill_hbm(dst: NkiTensor, value: float) -> None:
    if dst.ndim > 2 and not dst.is_contiguous():
        for i in range(dst.shape[0]):
            _fill_hbm(dst[i], value)
        return
    rows = dst.reshape((-1, dst.shape[-1]))
    height, width = min(rows.shape[0], PARTITIONS), min(rows.shape[1], _FILL_COLUMNS)
    tile = NkiTensor._of(current().allocate((height, width), dst.dtype, SBUF).whole())
    tile[...] = value
    for top in range(0, rows.shape[0], height):
        for left in range(0, rows.shape[1], width):
            part = rows[top : top + height, left : left + width]
            part[...] = tile[: part.shape[0], : part.shape[1]]
