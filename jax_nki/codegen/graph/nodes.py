"""The nodes of the graph, the loops that hold them, and n-dimensional views of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jax_nki.codegen.graph.ops import Fill, Matmul, Op, Select, View
from jax_nki.codegen.graph.shapes import AccessPattern, Axes, Bounds, Shape, Shape2D, long_axes
from jax_nki.ir.dtypes import DType
from jax_nki.ir.errors import Location


@dataclass(eq=False, slots=True)
class Scope:
    """The top level, or a loop's body, with its nodes in an order in which they can be computed.

    Attributes:
      depth: How many loops enclose it.
      hoist_limit: The outermost scope that its nodes may move to. A branch's own nodes stay in it.
    """

    depth: int
    hoist_limit: Scope = field(init=False, repr=False)
    nodes: list[Node] = field(default_factory=list, repr=False)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One matrix, and the operation that computes it.

    Attributes:
      bounds: For integers, a range that holds every element.
      location: The line of the user's source that it comes from.
    """

    op: Op
    operands: tuple[Node, ...]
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
        return type(self.op) is Fill

    @property
    def value(self) -> float:
        """The value of every element of a constant."""
        assert type(self.op) is Fill
        return self.op.value

    @property
    def is_immediate(self) -> bool:
        """Whether it is a constant that an instruction can carry, as a float32."""
        return self.is_constant and (not self.dtype.is_integer or abs(self.value) <= 2**24)

    @property
    def reads(self) -> Sequence[Node]:
        """What must be in memory. A select takes immediates, and a matmul reads through views."""
        if type(self.op) is Matmul:
            views = (each.operands if type(each.op) is View else [each] for each in self.operands)
            return [each for view in views for each in view]
        if type(self.op) is Select:
            return [each for each in self.operands if not each.is_immediate]
        return self.operands

    def narrow(self, low: int, high: int) -> None:
        """Tightens `bounds`. Nodes are shared, so the range must hold wherever this one is used."""
        self.bounds = max(self.bounds[0], low), min(self.bounds[1], high)

    def __repr__(self) -> str:
        return f"{type(self.op).__name__} {self.dtype}{list(self.shape2d)}"


@dataclass(eq=False)
class Carry(Op):
    """One piece of a loop's state, and the operation of the node that stands for it in the body.

    Attributes:
      initial: Its value before the first trip, or None if that is undefined.
      is_stack: Whether it only collects a row from each trip.
      node, next_value: Its value as a trip begins, and as it ends.
    """

    initial: Node | None
    is_stack: bool = False
    node: Node = field(init=False)
    next_value: Node = field(init=False)


@dataclass(eq=False)
class Loop(Op):
    """Runs `body` `count` times or, with no count, while the carry `flag` is nonzero.

    A branch is a loop whose count is 0 or 1.
    """

    body: Scope
    carries: list[Carry]
    count: Node | None
    flag: Carry | None
    is_branch: bool = False
    works_in_place = True

    @property
    def keyword(self) -> Literal["while", "if", "repeat"]:
        return "while" if self.flag else "if" if self.is_branch else "repeat"

    @property
    def control(self) -> Node:
        """The node that decides whether there is another trip."""
        control = self.flag.node if self.flag else self.count
        assert control is not None
        return control


@dataclass(frozen=True)
class LoopResult(Op):
    """The last value of a carry of the `Loop` that is its operand."""

    carry: Carry


class Array(NamedTuple):
    """An n-dimensional view of a node, which is what one variable of a jaxpr is translated to.

    The node's elements, row by row, are the array's with its axes in `order`. The array is
    broadcast along the axes that `order` leaves out, which include all those of size 1. The node's
    rows need not end where an axis does.
    """

    shape: Shape
    node: Node
    order: Axes = ()

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> Axes:
        """The axes that are longer than 1."""
        return long_axes(self.shape)

    def extent(self, axes: Iterable[int]) -> int:
        """The product of the sizes of `axes`."""
        return math.prod(self.shape[axis] for axis in axes)

    def stride(self, axis: int) -> int:
        """How far one step along `axis` moves among the node's elements."""
        return self.extent(self.order[self.order.index(axis) + 1 :]) if axis in self.order else 0

    def dims(self, axes: Iterable[int]) -> AccessPattern:
        """The access pattern that visits the node's elements with `axes` in this order."""
        return tuple((self.shape[axis], self.stride(axis)) for axis in axes)
