"""Orders the live nodes into groups, and fuses those that can share a pass over the tiles."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jax_nki.codegen.graph import Carry, Graph, Loop, LoopResult, Node, Scope, ops
from jax_nki.codegen.graph.printer import Names, indented
from jax_nki.codegen.graph.shapes import Shape2D


@dataclasses.dataclass(eq=False)
class FusionGroup:
    """One node, or several that are computed together a tile at a time.

    Attributes:
      shape2d: For a fused group, the shape whose tiles it goes through. Otherwise None.
      reads: The nodes of other groups that it needs.
      results: For a loop or a call, the live nodes that name its results.
    """

    nodes: list[Node]
    shape2d: Shape2D | None = None
    reads: list[Node] = dataclasses.field(default_factory=list)
    results: list[Node] = dataclasses.field(default_factory=list)


class Schedule:
    """The groups of a graph.

    Attributes:
      groups: Those of each scope, in order.
      readers: How many groups of its own scope read each node. A scope's end counts as one.
      captured: The nodes that are read inside a loop within their scope.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.live = graph, graph.live_nodes()
        self.groups: dict[Scope, list[FusionGroup]] = {}
        self.readers: collections.Counter[Node] = collections.Counter()
        self.captured: set[Node] = set()
        self._schedule(graph.top, graph.outputs)

    def carries(self, loop: Loop) -> list[Carry]:
        """The loop's live carries."""
        return [carry for carry in loop.carries if carry.node in self.live]

    def _schedule(self, scope: Scope, results: Sequence[Node]) -> list[Node]:
        """Schedules a scope, and returns what it reads from outside itself.

        For each shape, one fused group stays open and takes nodes until something needs all of it.
        """
        groups = self.groups[scope] = []
        open_groups: dict[Shape2D | None, FusionGroup] = {}
        group_of: dict[Node, FusionGroup] = {}

        def close_all() -> None:
            groups.extend(open_groups.values())
            open_groups.clear()

        for node in scope.nodes:
            if isinstance(node.op, ops.Fence):
                close_all()
            if node not in self.live or isinstance(node.op, Carry):
                continue
            if isinstance(node.op, ops.CallResult | LoopResult):
                group_of[node.operands[0]].results.append(node)
                continue
            reads = self._loop_reads(node.op) if isinstance(node.op, Loop) else node.reads
            shape2d = _tiled_shape(node)
            for operand in reads:
                maker = group_of.get(operand)
                is_open = maker is not None and open_groups.get(maker.shape2d) is maker
                if maker and is_open and not _reads_tile_by_tile(node, operand):
                    groups.append(open_groups.pop(maker.shape2d))
            if node.op.works_in_place:  # The other readers of its operands must go first.
                close_all()
            if shape2d is None:
                groups.append(group := FusionGroup([]))
            else:
                group = open_groups.setdefault(shape2d, FusionGroup([], shape2d))
            group.nodes.append(node)
            group.reads += (each for each in reads if group_of.get(each) is not group)
            group_of[node] = group
        close_all()
        for group in groups:
            group.reads = _distinct(group.reads)
        reads = [node for group in groups for node in group.reads] + _distinct(results)
        self.readers.update(node for node in reads if node.scope is scope)
        return _distinct(node for node in reads if node.scope is not scope)

    def _loop_reads(self, loop: Loop) -> list[Node]:
        carries = self.carries(loop)
        captured = self._schedule(loop.body, [carry.next_value for carry in carries])
        self.captured.update(captured)
        return _distinct([loop.count, *(carry.initial for carry in carries), *captured])

    def __str__(self) -> str:
        return "\n".join(self._lines(self.graph.top, Names(self.graph)))

    def _lines(self, scope: Scope, names: Names) -> Iterator[str]:
        for group in self.groups[scope]:
            if isinstance(loop := group.nodes[0].op, Loop):
                yield names.loop_header(loop)
                yield from indented(self._lines(loop.body, names))
            else:
                yield describe(group, names)


def describe(group: FusionGroup, names: Names) -> str:
    nodes = ", ".join(f"{names(node)} = {type(node.op).__name__}" for node in group.nodes)
    return f"for each tile of {list(group.shape2d)}: {nodes}" if group.shape2d else nodes


def _distinct(nodes: Iterable[Node | None]) -> list[Node]:
    return [node for node in dict.fromkeys(nodes) if node is not None]


def _tiled_shape(node: Node) -> Shape2D | None:
    """The shape whose tiles a node goes through, or None if it cannot be fused."""
    if isinstance(node.op, ops.Reduction):
        return node.operands[0].shape2d
    return node.shape2d if isinstance(node.op, ops.Elementwise | ops.Gathering) else None


def _reads_tile_by_tile(node: Node, operand: Node) -> bool:
    """Whether each tile of `node` needs only the tile of `operand` that has just been computed."""
    needs_all = isinstance(node.op, ops.Gathering) or isinstance(operand.op, ops.Reduction)
    return operand.shape2d == _tiled_shape(node) and not needs_all
