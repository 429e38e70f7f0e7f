"""What instructions operate on: tensors, views of them, and registers."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

from jax_nki.ir.dtypes import DType
from jax_nki.ir.enums import PSUM, SBUF, MemoryRegion

Shape = tuple[int, ...]
Groups = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(slots=True)
class Tensor:
    """Row-major storage. On chip, the first dimension counts partitions.

    `id` is unique in a program. The two cores of an LNC2 program hold the same `Tensor` for an
    input or a `shared_hbm` allocation.
    """

    id: int
    shape: Shape
    dtype: DType
    space: MemoryRegion
    name: str = ""
    address: tuple[int, int] | None = None
    constant: bytes | None = dataclasses.field(default=None, repr=False)
    nbytes: int = dataclasses.field(init=False, repr=False)
    on_chip: bool = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.on_chip = self.space is SBUF or self.space is PSUM

    @property
    def partition_bytes(self) -> int:
        return self.nbytes // self.shape[0]

    def whole(self) -> View:
        return View(self, self.dtype, 0, self.shape, row_major_strides(self.shape))

    def __str__(self) -> str:
        name = f" '{self.name}'" if self.name else ""
        return f"{self.dtype}{list(self.shape)}{name} in {self.space.name}"


class RegisterKind(enum.Enum):
    """Which of AWS's two scalar types a value has. The printer names variables by these values."""

    VIRTUAL = "register"  # A `VirtualRegister`: mutable, with no arithmetic.
    SCALAR = "scalar"  # An `NkiScalar`: assigned once.
    RANK = "rank"  # One or the other, depending on the SDK's version.


@dataclasses.dataclass(frozen=True, slots=True)
class Register:
    """One run-time integer. `id` is unique in a program."""

    id: int
    dtype: DType
    kind: RegisterKind


class RunTimeDim(NamedTuple):
    """The stride, or else the count, of one dimension of a view, held in a register."""

    dim: int
    is_stride: bool
    register: Register


@dataclasses.dataclass(frozen=True, slots=True)
class Index:
    """The run-time part of a view's address: `stride` elements for each unit of `source`.

    With `per_row`, `source` holds an index for each position of the view's first dimension, and
    that dimension's own stride is ignored. With `columns`, it is the tile of `NkiTensor.indirect`,
    which picks each column of the view from that many.

    `extent` is the size of the dimension that it counts along, if it came from one. AWS may check
    the index against that, so a print must name a dimension that is no shorter.

    With `dims`, it is the view's strides or counts that are read at run time, and `stride` is 0.
    The view's own then stand in for them, and are as large as its tensor allows.
    """

    source: Register | View
    stride: int
    per_row: bool = False
    columns: int = 0
    dims: tuple[RunTimeDim, ...] = ()
    extent: int | None = dataclasses.field(default=None, compare=False)


class Guard(NamedTuple):
    """Demands that `length` positions from `source` stay in dimension `dim`, of `extent`.

    Addresses are flat, so without this an index that leaves one row would read the next.
    """

    source: Register | View
    dim: int
    length: int
    extent: int


@dataclasses.dataclass(slots=True)
class View:
    """An access pattern over a tensor, in elements of `dtype`, partitions included.

    Position `i` is element `offset + index + sum(strides * i)` of the flattened tensor.
    """

    tensor: Tensor
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    index: Index | None = None
    # Guards only sharpen faults, so they take no part in what makes two programs the same.
    guards: tuple[Guard, ...] = dataclasses.field(default=(), compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rows(self) -> int:
        """On chip, the number of partitions."""
        return self.shape[0]

    @property
    def columns(self) -> int:
        """On chip, the number of elements in each partition."""
        return math.prod(self.shape[1:])

    @property
    def space(self) -> MemoryRegion:
        return self.tensor.space

    @property
    def first_partition(self) -> int:
        return self.offset * self.dtype.itemsize // self.tensor.partition_bytes

    @property
    def is_whole(self) -> bool:
        """Whether this is the entire tensor, in order, under any shape."""
        return (
            self.offset == 0
            and self.index is None
            and self.nbytes == self.tensor.nbytes
            and is_row_major(self.shape, self.strides)
        )

    @property
    def is_indirect(self) -> bool:
        """Whether its columns are picked at run time, as `NkiTensor.indirect` does."""
        return self.index is not None and self.index.columns > 0

    @property
    def has_index_per_row(self) -> bool:
        """Whether each row has its own run-time index, as with a `vector_offset`."""
        return self.index is not None and self.index.per_row

    @property
    def run_time_dims(self) -> tuple[RunTimeDim, ...]:
        return self.index.dims if self.index else ()

    @property
    def has_run_time_size(self) -> bool:
        return not all(each.is_stride for each in self.run_time_dims)

    def span(self) -> tuple[int, int]:
        """The lowest and highest element reached when every run-time index is zero."""
        skip = 1 if self.has_index_per_row else 0
        low, high = reach(self.shape[skip:], self.strides[skip:])
        return self.offset + low, self.offset + high

    def byte_span(self) -> tuple[int, int]:
        """Returns the first byte of `span`, and the byte after its last."""
        low, high = self.span()
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} in {self.space.name}"


@functools.lru_cache(maxsize=4096)
def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest and highest element of a pattern that starts at 0."""
    ends = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


@functools.lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def is_row_major(shape: Shape, strides: Shape) -> bool:
    dims = zip(shape, strides, row_major_strides(shape), strict=True)
    return all(count == 1 or stride == dense for count, stride, dense in dims)
