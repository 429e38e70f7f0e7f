"""Orders the graph's live nodes into steps, fusing those that can share a pass over the tiles."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jax_nki.codegen.graph import (
    ELEMENTWISE,
    Carry,
    Graph,
    Loop,
    Node,
    Opcode,
    Scope,
    Shape2D,
    partition_bytes,
)

GATHERING = frozenset({Opcode.STRIDED_COPY, Opcode.WINDOW})
REDUCING = frozenset({Opcode.REDUCE_COLUMNS, Opcode.REDUCE_BLOCKS})
_FUSIBLE = ELEMENTWISE | GATHERING | REDUCING
_BOUND_BY_OTHERS = (Opcode.CALL_RESULT, Opcode.CARRY, Opcode.LOOP_RESULT)
_WORKING_IN_PLACE = (Opcode.UPDATE_WINDOW, Opcode.SCATTER_ROWS, Opcode.CALL, Opcode.LOOP)
_HANDED_ON = (Opcode.CARRY, Opcode.LOOP_RESULT, Opcode.CONCAT_FLAT)
_SMALL = 2 << 10  # Bytes a partition. Moving so few costs less than working on them in HBM.
_READING_HBM = (Opcode.WINDOW, Opcode.GATHER_ROWS, Opcode.SCATTER_ROWS, Opcode.UPDATE_WINDOW)


@dataclasses.dataclass(eq=False)
class Step:
    """One node, or several that are computed together a tile at a time.

    Attributes:
      shape2d: For a fused step, the matrix whose tiles it goes through.
      reads: The nodes of other steps that it needs.
      results: For a loop or a call, the live nodes that it gives values to.
    """

    nodes: list[Node]
    shape2d: Shape2D | None = None
    reads: list[Node] = dataclasses.field(default_factory=list)
    results: list[Node] = dataclasses.field(default_factory=list)


def _distinct(nodes: Iterable[Node | None]) -> list[Node]:
    return [node for node in dict.fromkeys(nodes) if node is not None]


def operands_read(node: Node) -> Sequence[Node]:
    """A select takes its constants as immediates, where float32 can carry them."""
    if node.opcode is Opcode.SELECT:
        return [each for each in node.operands if not is_immediate(each)]
    return node.operands


def is_immediate(node: Node) -> bool:
    return node.is_constant and (not node.dtype.is_integer or abs(node.params[0]) <= 2**24)


def _dependencies(node: Node) -> Iterable[Node | None]:
    if node.opcode is Opcode.LOOP:
        loop: Loop = node.params[0]
        return [loop.count, loop.flag.node if loop.flag else None]
    if node.opcode is Opcode.LOOP_RESULT:
        return [*node.operands, node.params[0].node]
    if node.opcode is Opcode.CARRY:
        return [node.params[0].initial, node.params[0].next_value]
    return operands_read(node)


def _handed_on_from(node: Node) -> Node | None:
    """The node whose memory this one can take over as it is, across a loop's edge or a reshape."""
    if node.opcode is Opcode.CONCAT_FLAT and len(node.operands) == 1:
        source = node.operands[0]
        return source if source.size == node.size and source.opcode in _HANDED_ON else None
    if node.opcode is Opcode.CARRY:
        initial = node.params[0].initial
        return initial if initial is not None and initial.opcode in _HANDED_ON else None
    return None


class Schedule:
    """The steps of a graph.

    Attributes:
      steps: Those of each scope, in order.
      readers: How many steps of its own scope read each node. A scope's end counts as one.
      captured: The nodes that a loop within their scope reads.
      in_hbm: The nodes that must be whole tensors in HBM.
      written_by_kernels: The nodes that an inlined kernel writes to.
      calls: The nodes that call kernels.
    """

    def __init__(self, graph: Graph) -> None:
        self.top, self.outputs = graph.top, graph.outputs
        self.steps: dict[Scope, list[Step]] = {}
        self.readers: collections.Counter[Node] = collections.Counter()
        self.captured: set[Node] = set()
        self.in_hbm: set[Node] = set()
        self.written_by_kernels: set[Node] = set()
        self.calls: list[Node] = []
        self._live: set[Node] = set()
        pending = [*graph.outputs, *graph.effects]
        while pending:
            node = pending.pop()
            if node not in self._live:
                self._live.add(node)
                pending += _distinct(_dependencies(node))
        self._plan(graph.top, graph.outputs)
        self._keep_carries_in_hbm()

    def carries(self, loop: Loop) -> list[Carry]:
        """Those that anything needs."""
        return [carry for carry in loop.carries if carry.node in self._live]

    def _plan(self, scope: Scope, results: Sequence[Node]) -> list[Node]:
        """Schedules a scope, and returns what it reads from outside itself."""
        steps = self.steps[scope] = []
        unfinished: dict[Shape2D, Step] = {}
        step_of: dict[Node, Step] = {}

        def finish(step: Step | None) -> None:
            if (
                step is not None
                and step.shape2d is not None
                and unfinished.get(step.shape2d) is step
            ):
                steps.append(unfinished.pop(step.shape2d))

        def finish_all() -> None:
            steps.extend(unfinished.values())
            unfinished.clear()

        for node in scope.nodes:
            if node.opcode is Opcode.FENCE:
                finish_all()
            if node not in self._live:
                continue
            if node.opcode in _BOUND_BY_OTHERS:
                for maker in node.operands:
                    step_of[maker].results.append(node)
                continue
            self._note_placement(node)
            reads = self._loop_reads(node) if node.opcode is Opcode.LOOP else operands_read(node)
            shape2d = None
            if node.opcode in _FUSIBLE:
                shape2d = (node.operands[0] if node.opcode in REDUCING else node).shape2d
            for operand in reads:
                flows = operand.shape2d == shape2d and operand.opcode not in REDUCING
                if not flows or node.opcode in GATHERING:
                    finish(step_of.get(operand))
            # Whatever else reads an operand goes first, so that it may be overwritten.
            if node.opcode in _WORKING_IN_PLACE:
                finish_all()
            if shape2d is None:
                steps.append(step := Step([]))
            else:
                step = unfinished.setdefault(shape2d, Step([], shape2d))
            step.nodes.append(node)
            step.reads += (each for each in reads if step_of.get(each) is not step)
            step_of[node] = step
        finish_all()
        for step in steps:
            step.reads = _distinct(step.reads)
        reads = [node for step in steps for node in step.reads] + _distinct(results)
        self.readers.update(node for node in reads if node.scope is scope)
        return _distinct(node for node in reads if node.scope is not scope)

    def _loop_reads(self, node: Node) -> list[Node]:
        loop: Loop = node.params[0]
        carries = self.carries(loop)
        captured = self._plan(loop.body, [carry.next_value for carry in carries])
        self.captured.update(captured)
        return _distinct([loop.count, *(carry.initial for carry in carries), *captured])

    def _keep_carries_in_hbm(self) -> None:
        """A large array that one loop needs in HBM stays there in the loops that hand it on.

        Otherwise the whole of it would move in and out on each trip of an enclosing loop.
        """
        links = [
            (node, source)
            for node in self._live
            if (source := _handed_on_from(node))
            and partition_bytes(node.shape2d, node.dtype) > _SMALL
        ]
        while found := [b for a, b in links if a in self.in_hbm and b not in self.in_hbm]:
            self.in_hbm.update(found)

    def _note_placement(self, node: Node) -> None:
        if node.opcode in _READING_HBM:
            self.in_hbm.add(node.operands[0])
        elif node.opcode is Opcode.CALL:
            self.calls.append(node)
            self.in_hbm.update(node.operands)
            written = node.params[0].program.written_inputs
            self.written_by_kernels.update(node.operands[i] for i in written)
