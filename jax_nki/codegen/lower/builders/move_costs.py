"""Estimates how long it takes to rearrange a matrix, to choose among the ways of doing so."""

import math

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Node, graph, ops
from jax_nki.codegen.graph.shapes import (
    AccessPattern,
    block_height,
    coalesce,
    length,
    partition_bytes,
)
from jax_nki.ir.chips import PARTITIONS, SATURATING_BYTES
from jax_nki.ir.dtypes import uint8
from jax_nki.kernels.lib.ranges import ceil_div

from . import hbm

_PARTITIONS_PER_ENGINE = 8  # Of DMA's sixteen.
_VECTOR_TRANSPOSE = 32


def cycles(x: Node, *sources: Node) -> float:
    """The time to move `sources` to `x`, in vector engine cycles; infinity if SBUF is too small."""
    total, seen, pending = 0.0, {*sources, *(hbm.origin(each)[0] for each in sources)}, [x]
    in_sbuf = {each for each in seen if not hbm.holds(each)}
    while pending:
        node = pending.pop()
        if node in seen or not isinstance(node.op, ops.Move | ops.Window):
            continue
        seen.add(node)
        is_window = isinstance(node.op, ops.Window)
        is_too_large = partition_bytes(node.shape2d, node.dtype) > graph().budget.large_bytes
        if is_too_large or (is_window and in_sbuf):
            return math.inf
        total += of_node(node)
        pending += () if is_window else node.operands
    return total


def of_node(x: Node) -> float:
    """The cycles that one node takes, leaving out a matmul's products, which no layout changes."""
    blocks = ceil_div(x.rows, PARTITIONS)
    match x.op:
        case ops.Reblock() | ops.View():
            return 0
        case ops.Window(_, _, column_dims):
            return transfer(x, column_dims)
        case ops.ConcatFlat(runs):
            return sum(
                _run(x, part, count) for part, (_, count) in zip(x.operands, runs, strict=True)
            )
        case ops.Matmul(transposes_x=True):
            return x.operands[0].size / PARTITIONS + blocks * x.columns
        case ops.Reduction():
            return tuning.INSTRUCTION_CYCLES + partition_bytes(x.operands[0].shape2d, uint8)
        case ops.StridedCopy(walks):
            copies = sum(length(dims[:-3]) for _, dims in walks)
            return copies * tuning.INSTRUCTION_CYCLES + blocks * x.columns
        case ops.Transpose(batch):
            side = PARTITIONS if graph().target.chip.generation > 2 else _VECTOR_TRANSPOSE
            squares = batch * ceil_div(x.rows, side) * ceil_div(x.columns // batch, side)
            return (2 + squares) * tuning.INSTRUCTION_CYCLES + blocks * x.columns
    return tuning.INSTRUCTION_CYCLES + blocks * x.columns


def transfer(x: Node, column_dims: AccessPattern | None = None) -> float:
    """The cycles to load or store `x`, whose columns have this pattern in HBM, or are dense."""
    count, stride = coalesce(column_dims)[-1] if column_dims else (x.columns, 1)
    return _dma(x.size, count if stride == 1 else 1, block_height(x.rows), x.dtype.itemsize)


def _run(x: Node, part: Node, count: int) -> float:
    if hbm.holds(part):
        return _dma(count, x.columns, block_height(x.rows), x.dtype.itemsize)
    narrow, wide = sorted([x, part], key=lambda each: each.columns)
    at_once = min(count, block_height(narrow.rows) * narrow.columns)
    rows = min(ceil_div(at_once, wide.columns), block_height(wide.rows))
    rows = 1 if wide.columns % narrow.columns else rows
    return _dma(count, narrow.columns, rows, x.dtype.itemsize)


def _dma(size: int, run: int, partitions: int, itemsize: int) -> float:
    """Moves `size` elements in runs, to or from so many partitions at a time."""
    chip = graph().target.chip
    charged = max(size * itemsize, size / run * SATURATING_BYTES)
    slowdown = PARTITIONS / max(partitions, _PARTITIONS_PER_ENGINE)
    return tuning.DMA_CYCLES + charged * slowdown * chip.vector_hertz / chip.dma_bytes_per_second
