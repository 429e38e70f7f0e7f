"""Orders the live nodes into steps, and fuses those that can share a pass over the tiles."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jax_nki.codegen.graph import Carry, Graph, Loop, LoopResult, Node, Scope, ops
from jax_nki.codegen.graph.printer import Names, indented
from jax_nki.codegen.graph.shapes import Shape2D


@dataclasses.dataclass(eq=False)
class Step:
    """One node, or several that are computed together a tile at a time.

    Attributes:
      shape2d: For a fused step, the shape whose tiles it goes through. Otherwise None.
      reads: The nodes of other steps that it needs.
      results: For a loop or a call, the live nodes that name its results.
    """

    nodes: list[Node]
    shape2d: Shape2D | None = None
    reads: list[Node] = dataclasses.field(default_factory=list)
    results: list[Node] = dataclasses.field(default_factory=list)


class Schedule:
    """The steps of a graph.

    Attributes:
      steps: Those of each scope, in order.
      readers: How many steps of its own scope read each node. A scope's end counts as one.
      captured: The nodes that are read inside a loop within their scope.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.live = graph, graph.live_nodes()
        self.steps: dict[Scope, list[Step]] = {}
        self.readers: collections.Counter[Node] = collections.Counter()
        self.captured: set[Node] = set()
        self._schedule(graph.top, graph.outputs)

    def carries(self, loop: Loop) -> list[Carry]:
        """The loop's live carries."""
        return [carry for carry in loop.carries if carry.node in self.live]

    def _schedule(self, scope: Scope, results: Sequence[Node]) -> list[Node]:
        """Schedules a scope, and returns what it reads from outside itself.

        For each shape, one fused step stays open and takes nodes until something needs all of it.
        """
        steps = self.steps[scope] = []
        open_steps: dict[Shape2D | None, Step] = {}
        step_of: dict[Node, Step] = {}

        def close_all() -> None:
            steps.extend(open_steps.values())
            open_steps.clear()

        for node in scope.nodes:
            if isinstance(node.op, ops.Fence):
                close_all()
            if node not in self.live or isinstance(node.op, Carry):
                continue
            if isinstance(node.op, ops.CallResult | LoopResult):
                step_of[node.operands[0]].results.append(node)
                continue
            reads = self._loop_reads(node.op) if isinstance(node.op, Loop) else node.reads
            shape2d = _tiled_shape(node)
            for operand in reads:
                maker = step_of.get(operand)
                is_open = maker is not None and open_steps.get(maker.shape2d) is maker
                if maker and is_open and not _reads_tile_by_tile(node, operand):
                    steps.append(open_steps.pop(maker.shape2d))
            if node.op.works_in_place:  # The other readers of its operands must go first.
                close_all()
            if shape2d is None:
                steps.append(step := Step([]))
            else:
                step = open_steps.setdefault(shape2d, Step([], shape2d))
            step.nodes.append(node)
            step.reads += (each for each in reads if step_of.get(each) is not step)
            step_of[node] = step
        close_all()
        for step in steps:
            step.reads = _distinct(step.reads)
        reads = [node for step in steps for node in step.reads] + _distinct(results)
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
        for step in self.steps[scope]:
            if isinstance(loop := step.nodes[0].op, Loop):
                yield names.loop_header(loop)
                yield from indented(self._lines(loop.body, names))
            else:
                yield describe(step, names)


def describe(step: Step, names: Names) -> str:
    nodes = ", ".join(f"{names(node)} = {type(node.op).__name__}" for node in step.nodes)
    return f"for each tile of {list(step.shape2d)}: {nodes}" if step.shape2d else nodes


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
