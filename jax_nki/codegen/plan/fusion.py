"""Orders the live nodes into groups, and fuses those that can share a pass over the tiles."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Carry, Graph, Loop, LoopResult, Node, Scope, ops
from jax_nki.codegen.graph.printer import Names, indented
from jax_nki.codegen.graph.shapes import Shape2D, partition_bytes
from jax_nki.ir.dtypes import uint8

_Nodes = dict[Node, None]  # A set that keeps its order.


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
        self._fenced: set[Node] = set()  # Nothing before one is fused with anything after it.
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

        for node in self._with_overlap(scope.nodes):
            if isinstance(node.op, ops.Fence) or node in self._fenced:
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

    def _with_overlap(self, nodes: list[Node]) -> list[Node]:
        """Puts work beside the last matmul that streams from HBM, which leaves engines idle.

        It directly follows the matmul, so that it waits for no other work's buffers. The few small
        values that it starts from go first, since the matmul takes all of PSUM.
        """
        streams = [x in self.live and ops.View in (type(y.op) for y in x.operands) for x in nodes]
        if not any(streams) or any(isinstance(node.op, ops.Fence) for node in nodes):
            return nodes
        last = len(nodes) - 1 - streams[::-1].index(True)
        matmul, *later = (node for node in nodes[last:] if node in self.live)
        before, beside = _independent_work(matmul, later)
        after = [node for node in later if node not in before and node not in beside]
        self._fenced.update([matmul, *after[:1]] if beside else [])
        return [*nodes[:last], *before, matmul, *beside, *after]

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


def _independent_work(matmul: Node, later: Sequence[Node]) -> tuple[_Nodes, _Nodes]:
    """The long elementwise passes that do not need `matmul`, such as the noise to sample a token.

    Returns the small nodes among `later` that they need, and then the passes.
    """
    stuck, passes, needed = {matmul}, _Nodes(), set[Node]()
    for node in later:
        elements = partition_bytes(node.shape2d, uint8)
        if not stuck.isdisjoint(node.operands) or elements > tuning.OVERLAPPED_ELEMENTS:
            stuck.add(node)
        elif elements >= tuning.FIXED_TILE_ELEMENTS and isinstance(node.op, ops.Elementwise):
            passes[node] = None
        elif not isinstance(node.op, ops.Elementwise | ops.Move) or passes.keys() & node.operands:
            stuck.add(node)
    for node in reversed(later):
        needed.update(node.operands if node in passes or node in needed else ())
    return {node: None for node in later if node in needed and node not in passes}, passes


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
