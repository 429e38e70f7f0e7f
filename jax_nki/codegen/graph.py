"""The compiler's own form of a program: a graph of operations on matrices.

A matrix's rows are dealt over the partitions in blocks, and its columns lie along the free
dimension. Nodes are shared when equal, and each belongs to the outermost loop that can hold it, so
building the graph also removes common subexpressions and hoists loop invariants.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType, int32
from jax_nki.ir.errors import Location

Shape2D = tuple[int, int]  # Rows and columns.
AccessPattern = tuple[tuple[int, int], ...]  # A strided walk: (count, stride), outermost first.
Bounds = tuple[int, int]  # The lowest and highest value of an integer, both included.


class Opcode(enum.Enum):
    """What a node computes. Comments give its operands, then its parameters.

    Elementwise nodes broadcast an operand that has one column, or only one block of the rows.
    """

    # Elementwise.
    FILL = enum.auto()  # ; value, sign
    IOTA = enum.auto()  # ; step between rows, step between columns
    COPY = enum.auto()  # x; It casts through float32, rounding, if the dtypes differ.
    BITCAST = enum.auto()  # x
    BINARY = enum.auto()  # x, y; operator, whether in exact integers
    SCALAR = enum.auto()  # x; one or two of (operator, constant, reversed, sign)
    UNARY = enum.auto()  # x; an activation, "reciprocal", or "flush" for subnormals to zero
    SELECT = enum.auto()  # predicate, on true, on false
    # Made tile by tile, from any part of their operands.
    STRIDED_COPY = enum.auto()  # *parts, side by side; for each, (offset, dims) over its columns
    WINDOW = enum.auto()  # x in HBM, [run-time offset]; offset, row dims, column dims
    # Accumulated tile by tile.
    REDUCE_COLUMNS = enum.auto()  # x; operator, whether in exact integers. Each result has a run.
    REDUCE_BLOCKS = enum.auto()  # x; the same. One block of rows is left.
    # Each a step of its own.
    CONCAT_FLAT = enum.auto()  # *parts, end to end in row-major order; for each, (start, length)
    TRANSPOSE = enum.auto()  # x
    MATMUL = enum.auto()  # [k, batch * m], [k, batch * n]; batch
    SCAN = enum.auto()  # x; operator, identity
    TAKE = enum.auto()  # x, for each row the columns to take. Either may be one block of the rows.
    GATHER_ROWS = enum.auto()  # x in HBM, a column of row numbers
    SCATTER_ROWS = enum.auto()  # x in HBM, rows, a column of row numbers
    UPDATE_WINDOW = enum.auto()  # x in HBM, update, [run-time offset]; as WINDOW
    INPUT = enum.auto()  # ; position
    CONSTANT = enum.auto()  # ; bytes
    RANK_ENTRY = enum.auto()  # a table in HBM with an entry for each rank
    CALL = enum.auto()  # *inputs in HBM; kernel
    HOST_CALLBACK = enum.auto()  # *values; callback, their offsets in its payload, its bytes
    LOOP = enum.auto()  # ; Loop
    # Given their values by a CALL or a LOOP.
    CALL_RESULT = enum.auto()  # call; position
    CARRY = enum.auto()  # ; Carry
    LOOP_RESULT = enum.auto()  # loop; Carry
    FENCE = enum.auto()  # It has no value.


ELEMENTWISE = frozenset(
    Opcode[name]
    for name in ["FILL", "IOTA", "COPY", "BITCAST", "BINARY", "SCALAR", "UNARY", "SELECT"]
)
LARGE = 64 << 10  # A matrix of more bytes a partition is expected to live in HBM.
SMALLEST_NORMAL = 2.0**-126  # Of float32 and bfloat16.
_MOST_REMADE = 8
_BORN_IN_HBM = (
    Opcode.INPUT,
    Opcode.CONSTANT,
    Opcode.CALL_RESULT,
    Opcode.UPDATE_WINDOW,
    Opcode.SCATTER_ROWS,
)


def block_height(rows: int) -> int:
    """How many partitions the rows are dealt over: as few as make the fewest blocks."""
    return -(-rows // -(-rows // PARTITIONS))


def partition_bytes(shape2d: Shape2D, dtype: DType) -> int:
    """The bytes that a matrix takes in each partition."""
    rows, columns = shape2d
    return -(-rows // PARTITIONS) * columns * dtype.itemsize


def range_of(dtype: DType) -> Bounds:
    bits = 8 * dtype.itemsize
    return (
        (0, 2**bits - 1) if dtype.family == "unsigned" else (-(2 ** (bits - 1)), 2**bits // 2 - 1)
    )


def coalesce(dims: Sequence[tuple[int, int]]) -> AccessPattern:
    """The same walk in the fewest dimensions, but at least one."""
    result: list[tuple[int, int]] = []
    for count, stride in dims:
        if result and result[-1][1] == count * stride:
            result[-1] = (result[-1][0] * count, stride)
        elif count > 1:
            result.append((count, stride))
    return tuple(result) or ((1, 1),)


def length(dims: AccessPattern) -> int:
    return math.prod(count for count, _ in dims)


@dataclasses.dataclass(eq=False, slots=True)
class Scope:
    """The top level, or a loop's body.

    Attributes:
      hoist_limit: The outermost scope that its nodes may move to. None may leave a branch.
    """

    depth: int
    hoist_limit: Scope | None = None
    nodes: list[Node] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One matrix. `bounds` means something only if it holds integers."""

    opcode: Opcode
    operands: tuple[Node, ...]
    params: tuple[Any, ...]
    shape2d: Shape2D
    dtype: DType
    bounds: Bounds
    scope: Scope
    location: Location | None

    @property
    def rows(self) -> int:
        return self.shape2d[0]

    @property
    def columns(self) -> int:
        return self.shape2d[1]

    @property
    def size(self) -> int:
        return self.shape2d[0] * self.shape2d[1]

    @property
    def is_constant(self) -> bool:
        return self.opcode is Opcode.FILL

    @property
    def is_born_in_hbm(self) -> bool:
        return self.opcode in _BORN_IN_HBM

    def __repr__(self) -> str:
        return f"{self.opcode.name} {self.dtype}{list(self.shape2d)}"


@dataclasses.dataclass(eq=False)
class Carry:
    """One piece of a loop's state.

    Attributes:
      initial: None if it starts undefined.
      is_stack: Whether it only collects a row from each trip.
      node, next_value: Its value as a trip begins, and as it ends.
    """

    initial: Node | None
    is_stack: bool = False
    node: Node = dataclasses.field(init=False)
    next_value: Node = dataclasses.field(init=False)


@dataclasses.dataclass(eq=False)
class Loop:
    """Runs `body` `count` times or, with no count, while the carry `flag` is nonzero."""

    body: Scope
    carries: list[Carry] = dataclasses.field(default_factory=list)
    count: Node | None = None
    flag: Carry | None = None


class Graph:
    """The nodes of one kernel.

    Attributes:
      scope: Where the equation being translated stands.
      location: Its line in the user's source.
      effects: The nodes that must run though no output needs them.
      joins: For the node of a concatenation, the array, the axis, and the arrays joined.
    """

    def __init__(self) -> None:
        self.top = self.scope = Scope(0)
        self.top.hoist_limit = self.top
        self.location: Location | None = None
        self.outputs: list[Node] = []
        self.effects: list[Node] = []
        self.joins: dict[Node, tuple[Any, Any, Sequence[Any]]] = {}
        self._cse_table: dict[tuple[Any, ...], Node] = {}

    def add(
        self,
        opcode: Opcode,
        operands: Sequence[Node],
        params: tuple[Any, ...],
        shape2d: Shape2D,
        dtype: DType,
        bounds: Bounds | None = None,
        *,
        hoist: bool = True,
    ) -> Node:
        """The node that computes this, made if there is none yet."""
        scope = self.scope.hoist_limit if hoist else self.scope
        assert scope is not None
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        if opcode in ELEMENTWISE:
            operands = [self._rematerialize(each, scope) for each in operands]
        return self._intern(opcode, operands, params, shape2d, dtype, bounds, scope)

    def _intern(
        self,
        opcode: Opcode,
        operands: Sequence[Node],
        params: tuple[Any, ...],
        shape2d: Shape2D,
        dtype: DType,
        bounds: Bounds | None,
        scope: Scope,
    ) -> Node:
        key = (opcode, *operands, params, shape2d, id(dtype), scope)
        node = self._cse_table.get(key)
        if node is None:
            node = self._cse_table[key] = self.append(
                opcode, operands, params, shape2d, dtype, scope
            )
            node.bounds = bounds or node.bounds
        return node

    def _rematerialize(self, x: Node, scope: Scope) -> Node:
        """`x` made again in `scope`, if it is a large invariant that a row and a column give."""
        if x.scope is scope or partition_bytes(x.shape2d, x.dtype) <= LARGE:
            return x
        parts = [x]
        for part in parts:
            if part.opcode not in ELEMENTWISE or len(parts) > _MOST_REMADE:
                return x
            parts += [each for each in part.operands if each.shape2d == x.shape2d]
        remade: dict[Node, Node] = {}
        for part in reversed(parts):
            operands = [remade.get(each, each) for each in part.operands]
            details = part.params, part.shape2d, part.dtype, part.bounds
            remade[part] = self._intern(part.opcode, operands, *details, scope)
        return remade[x]

    def append(
        self,
        opcode: Opcode,
        operands: Sequence[Node],
        params: tuple[Any, ...],
        shape2d: Shape2D,
        dtype: DType,
        scope: Scope | None = None,
    ) -> Node:
        """A new node, which is neither shared nor moved."""
        scope, bounds = scope or self.scope, range_of(dtype)
        node = Node(opcode, tuple(operands), params, shape2d, dtype, bounds, scope, self.location)
        scope.nodes.append(node)
        return node

    @contextlib.contextmanager
    def no_hoist_or_cse(self, inputs: Sequence[Node]) -> Iterator[None]:
        """For nodes too large to keep: none is hoisted beyond `inputs`, or shared with others."""
        hoist_limit, known = self.scope.hoist_limit, self._cse_table
        assert hoist_limit is not None
        self.scope.hoist_limit = max(
            (hoist_limit, *(x.scope for x in inputs)), key=lambda scope: scope.depth
        )
        self._cse_table = {}
        yield
        self.scope.hoist_limit, self._cse_table = hoist_limit, known

    def fence(self) -> None:
        """Keeps what has been added out of the passes of what follows, so that its inputs die."""
        for scope in {self.scope, self.scope.hoist_limit}:
            self.append(Opcode.FENCE, (), (), (1, 1), int32, scope)

    @contextlib.contextmanager
    def inside(self, *, hoists: bool) -> Iterator[Scope]:
        """Builds a body. Unless it `hoists`, all of its work stays in it."""
        outer, location = self.scope, self.location
        self.scope = Scope(outer.depth + 1)
        self.scope.hoist_limit = outer.hoist_limit if hoists else self.scope
        yield self.scope
        self.scope, self.location = outer, location


_BUILDING: contextvars.ContextVar[Graph] = contextvars.ContextVar("graph")


def graph() -> Graph:
    """The graph being built."""
    return _BUILDING.get()


@contextlib.contextmanager
def building() -> Iterator[Graph]:
    token = _BUILDING.set(Graph())
    try:
        yield graph()
    finally:
        _BUILDING.reset(token)
