"""Prints a graph, a node to a line."""

import os
from collections.abc import Iterable, Iterator

from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.builder import Graph
from jax_nki.codegen.graph.nodes import Carry, Loop, LoopResult, Node, Scope


class Names:
    """Numbers a graph's live nodes, so that each has one name in the dumps of all the passes."""

    def __init__(self, graph: Graph) -> None:
        self.live = graph.live_nodes()
        self._numbers = {node: number for number, node in enumerate(self._values(graph.top))}

    def _values(self, scope: Scope) -> Iterator[Node]:
        for node in filter(self.live.__contains__, scope.nodes):
            yield from self._values(node.op.body) if isinstance(node.op, Loop) else [node]

    def __call__(self, *nodes: Node | None) -> str:
        return ", ".join("undefined" if x is None else f"%{self._numbers[x]}" for x in nodes)

    def loop_header(self, loop: Loop) -> str:
        return f"{loop.keyword} {self(loop.control)}:"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def format_graph(graph: Graph) -> str:
    """The nodes that the outputs and effects need, each with its type and its source line."""
    names = Names(graph)
    return "\n".join([*_lines(graph.top, names), f"return {names(*graph.outputs)}"])


def _lines(scope: Scope, names: Names) -> Iterator[str]:
    for node in filter(names.live.__contains__, scope.nodes):
        if isinstance(loop := node.op, Loop):
            carries = [carry for carry in loop.carries if carry.node in names.live]
            yield names.loop_header(loop)
            yield from indented(_lines(loop.body, names))
            yield from indented(f"{names(c.node)} <- {names(c.next_value)}" for c in carries)
            continue
        at = node.location
        comment = f"  # {os.path.basename(at.file)}:{at.line}" if at else ""
        yield f"{names(node)}: {node.dtype}{list(node.shape2d)} = {_value(node, names)}{comment}"


def _value(node: Node, names: Names) -> str:
    if isinstance(node.op, Carry):
        return f"Carry(initial={names(node.op.initial)})"
    if isinstance(node.op, LoopResult):
        return f"LoopResult({names(node.op.carry.node)})"

    def operand(x: Node) -> str:
        if isinstance(x.op, ops.View):
            return f"({_value(x, names)})"
        return names(x) if x in node.reads else str(x.value)

    operands = map(operand, node.operands)
    return f"{node.op} {', '.join(operands)}".replace(", is_exact=False", "").rstrip()
