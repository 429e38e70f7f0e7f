"""The operations that a node can compute. Each class's fields are the operation's attributes.

An `operator` is the name of a function in `nki.language`. The operations of loops refer to nodes,
so they are in `nodes.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from jax_nki.codegen.graph.shapes import AccessPattern, Shape
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType
from jax_nki.ir.kinds import HostCallback
from jax_nki.ir.program import Program
from jax_nki.lang.recorder import Check
from jax_nki.lang.tensor import NkiTensor

SMALLEST_NORMAL = 2.0**-126  # Of float32 and bfloat16.


class Op:
    """The properties that planning needs. Equal operations on the same operands share a node."""

    reads_hbm: ClassVar[bool] = False  # Its first operand must be a whole tensor in HBM.
    is_in_hbm: ClassVar[bool] = False  # Its result always lies in HBM.
    works_in_place: ClassVar[bool] = False  # It may overwrite an operand that nothing reads later.


class Elementwise(Op):
    """An operand may have one column, or only one block of the rows, and is then broadcast."""


class Gathering(Op):
    """It is computed a tile at a time, but a tile may need any part of the operands."""


class Move(Op):
    """Each element of its result is an element of an operand."""


@dataclass(frozen=True)
class Fill(Elementwise):
    """A matrix whose elements all equal `value`."""

    value: float = field(compare=False)
    key: str = field(init=False, repr=False)  # Unlike ==, it tells -0.0 from 0.0 and matches NaNs.

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self.value))


@dataclass(frozen=True)
class Iota(Elementwise):
    """`row * row_step + column * column_step`."""

    row_step: int
    column_step: int


@dataclass(frozen=True)
class Copy(Elementwise, Move):
    """Its operand. If the dtypes differ it casts through float32, rounding to nearest."""


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """Its operand's bits, as another dtype of the same size."""


@dataclass(frozen=True)
class Unary(Elementwise):
    """An activation function, "reciprocal", or "flush", which turns subnormals to zero."""

    operator: str


@dataclass(frozen=True)
class Binary(Elementwise):
    """`operator(x, y)`, computed in exact integers or else in float32."""

    operator: str
    is_exact: bool = False


class ScalarStage(NamedTuple):
    """`operator(x, constant)` or, if it is reversed, `operator(constant, x)`."""

    operator: str
    constant: Fill
    is_reversed: bool

    def __repr__(self) -> str:
        operands = (self.constant.value, "x") if self.is_reversed else ("x", self.constant.value)
        return "{}({}, {})".format(self.operator, *operands)


@dataclass(frozen=True)
class WithScalars(Elementwise):
    """Applies one or two operators with constants to its operand, in one instruction."""

    stages: tuple[ScalarStage, ...]


@dataclass(frozen=True)
class Select(Elementwise):
    """Of `(predicate, on_true, on_false)`."""


@dataclass(frozen=True)
class StridedCopy(Gathering, Move):
    """Columns of its operands, side by side. Each operand has an offset and an access pattern."""

    columns: tuple[tuple[int, AccessPattern], ...]


@dataclass(frozen=True)
class Window(Gathering):
    """A strided view of all the elements of `x`. A second operand adds a run-time offset.

    Attributes:
      core_step: How much further on the second core's window starts.
    """

    offset: int
    row_dims: AccessPattern
    column_dims: AccessPattern
    core_step: int = 0
    reads_hbm = True


class View(Window):
    """A window that is never stored: the matmul that it is an operand of reads it in place."""


@dataclass(frozen=True)
class Reduction(Op):
    """Combines elements with `operator`, in exact integers or else in float32."""

    operator: str
    is_exact: bool = False


class ReduceColumns(Reduction):
    """Divides each row into equal runs, one for each column of the result, and reduces those."""


class ReduceBlocks(Reduction):
    """Combines the blocks of rows, partition by partition, and so leaves one block."""


@dataclass(frozen=True)
class ReduceRows(Op):
    """Reduces each column of one square of float32, as the tensor engine transposes it."""

    operator: str


@dataclass(frozen=True)
class ConcatFlat(Move):
    """A run `(start, length)` of each operand's elements, end to end in row-major order."""

    runs: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Transpose(Move):
    """Transposes each of `batch` groups of columns: `[m, batch * n]` becomes `[n, batch * m]`."""

    batch: int = 1


@dataclass(frozen=True)
class Reblock(Move):
    """Its operand's blocks, which lie side by side in SBUF, cut into blocks of another width.

    In SBUF, nothing moves. The blocks must all be of one height, before and after.
    """


@dataclass(frozen=True)
class Exchange(Move):
    """The first core's value of its operand, and to the right of it the second core's."""


@dataclass(frozen=True)
class ByCore(Elementwise, Move):
    """Its first operand on the first core, and its second on the second."""


@dataclass(frozen=True)
class Matmul(Op):
    """`x.T @ y` for each of `batch` groups of columns: `[k, batch * m]` by `[k, batch * n]`.

    The sums are float32, and are rounded once to the node's dtype.

    Attributes:
      transposes_x: Whether the first operand is `[batch * m, k]` instead.
      stacks_rows: Whether the result is `[batch * m, n]`, and not `[m, batch * n]`.
    """

    batch: int
    transposes_x: bool = False
    stacks_rows: bool = False


@dataclass(frozen=True)
class Largest(Op):
    """The largest elements of each row, in descending order, or else their `positions`.

    Of equal elements the earlier comes first. All must be integers that float32 holds. The result
    has a multiple of 8 columns, and the operand at least as many.
    """

    positions: bool


@dataclass(frozen=True)
class Scan(Op):
    """Running totals along each row."""

    operator: str
    identity: float


@dataclass(frozen=True)
class Take(Op):
    """`x[row, indices[row, column]]`. Either operand may have only one block of the rows."""


@dataclass(frozen=True)
class GatherRows(Op):
    """Of `(table, numbers)`: the rows of the table that a column of numbers names."""

    reads_hbm = True


@dataclass(frozen=True)
class ScatterRows(Op):
    """Of `(table, rows, numbers)`: the table, with the rows that the numbers name replaced."""

    reads_hbm = is_in_hbm = works_in_place = True


@dataclass(frozen=True)
class UpdateWindow(Op):
    """Of `(x, update)` and perhaps a run-time offset: `x`, with the window replaced."""

    window: Window
    reads_hbm = is_in_hbm = works_in_place = True


@dataclass(frozen=True)
class OwnPart(Op):
    """An output, of which each core writes its operand to its own window and no more."""

    window: Window
    is_in_hbm = True


@dataclass(frozen=True)
class Input(Op):
    """One of the kernel's inputs."""

    position: int
    is_in_hbm = True


@dataclass(frozen=True)
class Constant(Op):
    """A row of values that are known when compiling."""

    data: bytes = field(repr=False)
    is_in_hbm = True


@dataclass(frozen=True)
class RankEntry(Op):
    """This device's entry, in a constant that has one for each rank."""


class Kernel(Protocol):
    """An NKI function that has been specialised to its inputs' types, and so can be inlined."""

    name: str
    target: Target
    check: Check
    input_types: Sequence[tuple[Shape, DType]]

    @property
    def program(self) -> Program: ...

    @property
    def output_types(self) -> Sequence[tuple[Shape, DType]]: ...

    def inline(self, *tensors: NkiTensor) -> list[NkiTensor]: ...


@dataclass(frozen=True)
class Call(Op):
    """Runs a kernel. It has no value; `CallResult` nodes name its results.

    Attributes:
      forwarded: The positions of the operands that may be in SBUF. The others must be in HBM.
    """

    kernel: Kernel
    forwarded: frozenset[int] = frozenset()
    works_in_place = True


@dataclass(frozen=True)
class CallResult(Op):
    """One result of the `Call` that is its operand."""

    position: int
    is_in_hbm = True


class ForwardedResult(CallResult):
    """A result that the kernel can be made to leave in SBUF."""

    is_in_hbm = False


@dataclass(frozen=True)
class HostCall(Op):
    """Packs its operands into `nbytes`, at these offsets, and hands them to the host."""

    callback: HostCallback
    offsets: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Fence(Op):
    """Has no value. Nothing before it is fused with anything after it."""
