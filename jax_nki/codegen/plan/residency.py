"""Finds, before any buffer is placed, which matrices must be in HBM and how much SBUF is left."""

from collections.abc import Collection

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Carry, LoopResult, Node, ops
from jax_nki.codegen.graph.shapes import partition_bytes
from jax_nki.ir.enums import SBUF


def needed_in_hbm(nodes: Collection[Node]) -> set[Node]:
    """The nodes that must be whole tensors in HBM."""
    views = [x for node in nodes for x in node.operands if isinstance(x.op, ops.View)]
    found = {node.operands[0] for node in (*nodes, *views) if node.op.reads_hbm}
    found.update(node for node in nodes if isinstance(node.op, ops.OwnPart))
    for node in nodes:
        if isinstance(call := node.op, ops.Call):
            found.update(x for i, x in enumerate(node.operands) if i not in call.forwarded)
    # A large array that an inner loop needs in HBM stays there in the loops that pass it down.
    # Otherwise the whole of it would move in and out on each of their trips.
    links = [
        (node, source)
        for node in nodes
        if (source := _passed_on_from(node))
        and partition_bytes(node.shape2d, node.dtype) > tuning.SMALL_BYTES
    ]
    while more := [source for node, source in links if node in found and source not in found]:
        found.update(more)
    return found


def _passed_on_from(node: Node) -> Node | None:
    """The state of a loop whose memory `node` can take over, as a carry or through a reshape."""
    source = node.op.initial if isinstance(node.op, Carry) else None
    if isinstance(node.op, ops.ConcatFlat) and [x.size for x in node.operands] == [node.size]:
        source = node.operands[0]
    return source if source and isinstance(source.op, Carry | LoopResult | ops.ConcatFlat) else None


def written_by_kernels(nodes: Collection[Node]) -> set[Node]:
    """The nodes that an inlined kernel writes to."""
    return {
        node.operands[position]
        for node in nodes
        if isinstance(node.op, ops.Call)
        for position in node.op.kernel.program.written_inputs
    }


def sbuf_of_kernels(nodes: Collection[Node]) -> int:
    """The bytes a partition to leave for inlined kernels. In a loop, all their tiles count."""
    outside = in_loops = 0
    for node in nodes:
        if isinstance(node.op, ops.Call) and node.scope.depth:
            tensors = (life.tensor for life in node.op.kernel.program.lifetimes[0].values())
            in_loops += sum(tensor.partition_bytes for tensor in tensors if tensor.space is SBUF)
        elif isinstance(node.op, ops.Call):
            outside = max(outside, node.op.kernel.program.peak(SBUF).nbytes)
    return max(outside, in_loops)
