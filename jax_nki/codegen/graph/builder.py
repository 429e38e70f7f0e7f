"""Builds a graph.

Equal nodes are shared, and each node goes in the outermost scope that has its operands. So building
the graph also eliminates common subexpressions and hoists loop invariants.
"""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.nodes import Array, Carry, Loop, LoopResult, Node, Scope
from jax_nki.codegen.graph.shapes import Bounds, Shape2D, partition_bytes, range_of
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType, int32
from jax_nki.ir.errors import Location


class Graph:
    """The nodes of one kernel.

    Attributes:
      budget: The sizes by which the target's SBUF is shared out.
      top: The scope outside all loops.
      scope, location: Where the equation being translated stands, here and in the user's source.
      effects: The nodes that must run even if no output needs them.
      concatenations: For the node of a concatenation: its array, the axis, and the parts.
      by_dma: For a node that the engines lay out, an equal one that says where it comes from.
    """

    def __init__(self, target: Target, is_crowded: bool = False) -> None:
        self.target, self.budget = target, tuning.Budget.of(target.chip, is_crowded)
        self.top = self.scope = Scope(0)
        self.top.hoist_limit = self.top
        self.location: Location | None = None
        self.outputs: list[Node] = []
        self.effects: list[Node] = []
        self.concatenations: dict[Node, tuple[Array, int, Sequence[Array]]] = {}
        self.by_dma: dict[Node, Node] = {}
        self._cse_table: dict[Hashable, Node] = {}

    def add(
        self,
        op: ops.Op,
        operands: Sequence[Node],
        shape2d: Shape2D,
        dtype: DType,
        bounds: Bounds | None = None,
        *,
        hoist: bool = True,
    ) -> Node:
        """Returns the node that computes this, and makes one only if there is none yet."""
        scope = self.scope.hoist_limit if hoist else self.scope
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        if isinstance(op, ops.Elementwise):
            operands = [self._rematerialize(each, scope) for each in operands]
        return self._intern(op, operands, shape2d, dtype, bounds, scope)

    def append(
        self,
        op: ops.Op,
        operands: Sequence[Node] = (),
        shape2d: Shape2D = (1, 1),
        dtype: DType = int32,
        bounds: Bounds | None = None,
        scope: Scope | None = None,
    ) -> Node:
        """Makes a node that is neither shared nor hoisted. One with no value needs no type."""
        scope, bounds = scope or self.scope, bounds or range_of(dtype)
        node = Node(op, tuple(operands), shape2d, dtype, bounds, scope, self.location)
        scope.nodes.append(node)
        return node

    def _intern(
        self,
        op: ops.Op,
        operands: Sequence[Node],
        shape2d: Shape2D,
        dtype: DType,
        bounds: Bounds | None,
        scope: Scope,
    ) -> Node:
        key = (op, *operands, shape2d, id(dtype), scope)
        node = self._cse_table.get(key)
        if node is None:
            node = self._cse_table[key] = self.append(op, operands, shape2d, dtype, bounds, scope)
        return node

    def _rematerialize(self, x: Node, scope: Scope) -> Node:
        """Recomputes a loop invariant inside the loop, if that is cheaper than keeping it.

        That is so if it is too large for SBUF, and is a few elementwise operations on broadcast
        vectors and on windows of HBM.
        """
        if x.scope is scope or partition_bytes(x.shape2d, x.dtype) <= self.budget.large_bytes:
            return x
        parts = [x]
        for part in parts:
            if isinstance(part.op, ops.Window):
                continue
            if not isinstance(part.op, ops.Elementwise) or len(parts) > tuning.MOST_REMATERIALIZED:
                return x
            parts += [each for each in part.operands if each.shape2d == x.shape2d]
        new: dict[Node, Node] = {}
        for old in reversed(parts):
            operands = [new.get(each, each) for each in old.operands]
            new[old] = self._intern(old.op, operands, old.shape2d, old.dtype, old.bounds, scope)
        return new[x]

    @contextlib.contextmanager
    def no_hoist_or_cse(self, inputs: Sequence[Node]) -> Iterator[None]:
        """Its nodes are not shared with earlier ones, nor hoisted beyond the scope of `inputs`."""
        hoist_limit, cse_table = self.scope.hoist_limit, self._cse_table
        scopes = (hoist_limit, *(x.scope for x in inputs))
        self.scope.hoist_limit, self._cse_table = max(scopes, key=lambda scope: scope.depth), {}
        yield
        self.scope.hoist_limit, self._cse_table = hoist_limit, cse_table

    def fence(self) -> None:
        """Keeps the nodes so far from fusing with later ones, so that their inputs can be freed."""
        for scope in {self.scope, self.scope.hoist_limit}:
            self.append(ops.Fence(), scope=scope)

    @contextlib.contextmanager
    def inside(self, *, hoists: bool) -> Iterator[Scope]:
        """Builds a loop's body. Unless it `hoists`, all of its work stays in it."""
        outer, location = self.scope, self.location
        self.scope = Scope(outer.depth + 1)
        self.scope.hoist_limit = outer.hoist_limit if hoists else self.scope
        yield self.scope
        self.scope, self.location = outer, location

    def live_nodes(self) -> set[Node]:
        """The nodes that the outputs and effects depend on."""
        return dependencies([*self.outputs, *self.effects])


def dependencies(nodes: Sequence[Node]) -> set[Node]:
    """These nodes, and all that they depend on."""
    found: set[Node] = set()
    pending: list[Node | None] = list(nodes)
    while pending:
        if (node := pending.pop()) is None or node in found:
            continue
        found.add(node)
        pending += node.reads
        match node.op:
            case Loop(control=control):
                pending.append(control)
            case LoopResult(carry):
                pending.append(carry.node)
            case Carry():
                pending += node.op.initial, node.op.next_value
    return found


_BUILDING: contextvars.ContextVar[Graph] = contextvars.ContextVar("graph")


def graph() -> Graph:
    """The graph being built."""
    return _BUILDING.get()


@contextlib.contextmanager
def building(target: Target, is_crowded: bool = False) -> Iterator[Graph]:
    token = _BUILDING.set(Graph(target, is_crowded))
    try:
        yield graph()
    finally:
        _BUILDING.reset(token)
