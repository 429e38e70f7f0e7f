"""Records a fused step: every node of it on one tile, then on the next."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from jax_nki.codegen.emit import transfers
from jax_nki.codegen.emit.memory import Buffer, Memory, Scratch
from jax_nki.codegen.emit.tiles import Tile, TileView, boxes, tiles_of
from jax_nki.codegen.emit.transfers import ONE_ELEMENT, Window, copy_patch
from jax_nki.codegen.graph import (
    SMALLEST_NORMAL,
    Node,
    Opcode,
    block_height,
    length,
    partition_bytes,
)
from jax_nki.codegen.plan.fusion import GATHERING, REDUCING, Step, is_immediate, operands_read
from jax_nki.ir.dtypes import float32, uint8
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.recorder import current

_SPARE_TILES = 2  # For a reduction's partial results.


def emit_fused(
    step: Step, buffers: Mapping[Node, Buffer], overwriting: Collection[Node], memory: Memory
) -> None:
    """Computes the step's nodes, and stores those that have a buffer.

    The nodes in `overwriting` have the buffer of something that the step reads, so each of their
    tiles is stored only when all else is done with it.
    """
    assert step.shape2d is not None
    deaths = _deaths(step, overwriting)
    tiles = _most_alive(step, deaths, buffers, overwriting) + _SPARE_TILES
    elements = memory.tile_elements(tiles, partition_bytes(step.shape2d, uint8))
    runs = (node.columns for node in step.nodes if node.opcode is Opcode.REDUCE_COLUMNS)
    run = step.shape2d[1] // max(runs, default=1)
    if run < step.shape2d[1] and run <= elements:  # A run that crosses tiles is reduced twice.
        elements -= elements % run
    with memory.streaming(*(buffers[x] for x in (*step.reads, *step.nodes) if x in buffers)):
        for tile in tiles_of(step.shape2d, elements):
            work = _TileWork(step, tile, buffers, overwriting, memory)
            for node, dead in zip(step.nodes, deaths, strict=True):
                current().location = node.location
                work.compute(node)
                for each in dead:
                    work.forget(each)
            for node in overwriting:
                transfers.write(buffers[node], tile, work.patches[node])
            for scratch in work.scratch.values():
                scratch.close()


def _holder(node: Node, members: Collection[Node]) -> Node:
    """The node whose tile this one's is: a bitcast has none of its own."""
    return node.operands[0] if node.opcode is Opcode.BITCAST and node in members else node


def _deaths(step: Step, kept: Collection[Node]) -> list[list[Node]]:
    """For each node, those whose tiles are no longer needed after it."""
    members, last = set(step.nodes), {}
    for position, node in enumerate(step.nodes):
        for each in (node, *operands_read(node)):
            last[_holder(each, members)] = position
    deaths: list[list[Node]] = [[] for _ in step.nodes]
    for node, position in last.items():
        if node not in kept:
            deaths[position].append(node)
    return deaths


def _most_alive(
    step: Step,
    deaths: list[list[Node]],
    buffers: Mapping[Node, Buffer],
    overwriting: Collection[Node],
) -> int:
    alive: set[Node] = set()
    most = 0
    for node, dead in zip(step.nodes, deaths, strict=True):
        for each in (node, *operands_read(node)):
            is_resident = each in buffers and buffers[each].on_chip and each not in overwriting
            if each.opcode is not Opcode.BITCAST and not is_resident:
                alive.add(each)
        most = max(most, len(alive))
        alive.difference_update(dead)
    return most


def binary(dst: TileView, x: TileView, y: TileView, op: str, is_exact: bool) -> None:
    """`tensor_tensor`. On 32-bit integers it would choose exact arithmetic if left to itself."""
    on_vector_engine = dst.dtype.is_integer and not is_exact
    engine = nisa.vector_engine if on_vector_engine else nisa.unknown_engine
    nisa.tensor_tensor(dst=dst.view, data1=x.view, data2=y.view, op=getattr(nl, op), engine=engine)


class _TileWork:
    """One tile of a fused step."""

    def __init__(
        self,
        step: Step,
        tile: Tile,
        buffers: Mapping[Node, Buffer],
        overwriting: Collection[Node],
        memory: Memory,
    ) -> None:
        assert step.shape2d is not None
        self.shape2d, self.tile, self.memory = step.shape2d, tile, memory
        self.buffers, self.overwriting = buffers, overwriting
        self.patches: dict[Node, TileView] = {}
        self.scratch: dict[Node, Scratch] = {}

    def forget(self, node: Node) -> None:
        if node in self.scratch:
            self.scratch.pop(node).close()

    def _scratch_for(self, node: Node) -> Scratch:
        return self.scratch.setdefault(node, Scratch(self.memory))

    def _unstretched(self, node: Node) -> TileView:
        if node not in self.patches:
            tile = self.tile.within(node.shape2d, self.shape2d)
            self.patches[node] = transfers.read(self.buffers[node], tile, self._scratch_for(node))
        return self.patches[node]

    def _operand(self, node: Node) -> TileView:
        return self._unstretched(node).stretched(self.tile)

    def compute(self, node: Node) -> None:
        if node.opcode in REDUCING:
            self._reduce(node)
            return
        buffer = None if node in self.overwriting else self.buffers.get(node)
        if node.opcode is Opcode.BITCAST:
            patch = self._operand(node.operands[0]).typed(node.dtype)
        else:
            if buffer is not None and buffer.on_chip:
                patch, buffer = buffer.patch(self.tile), None
            else:
                patch = self._scratch_for(node).tile(self.tile, node.dtype)
            (self._gather if node.opcode in GATHERING else self._elementwise)(node, patch)
        self.patches[node] = patch
        if buffer is not None:
            transfers.write(buffer, self.tile, patch)

    def _elementwise(self, node: Node, dst: TileView) -> None:
        operands, params = node.operands, node.params
        match node.opcode:
            case Opcode.FILL:
                nisa.memset(dst=dst.view, value=params[0])
            case Opcode.IOTA:
                self._iota(dst, *params)
            case Opcode.COPY:
                copy_patch(dst, self._operand(operands[0]))
            case Opcode.BINARY:
                self._binary(dst, operands[0], operands[1], *params)
            case Opcode.SCALAR:
                stages: dict[str, Any] = {}
                for i, (op, constant, reverse, _) in enumerate(params):
                    stages |= {f"op{i}": getattr(nl, op), f"operand{i}": constant}
                    stages[f"reverse{i}"] = reverse
                nisa.tensor_scalar(dst=dst.view, data=self._operand(operands[0]).view, **stages)
            case Opcode.UNARY if params[0] == "reciprocal":
                nisa.reciprocal(dst=dst.view, data=self._operand(operands[0]).view)
            case Opcode.UNARY if params[0] == "flush":
                self._flush(dst, self._operand(operands[0]))
            case Opcode.UNARY:
                data = self._operand(operands[0]).view
                nisa.activation(dst=dst.view, op=getattr(nl, params[0]), data=data)
            case Opcode.SELECT:
                self._select(dst, *operands)

    def _flush(self, dst: TileView, x: TileView) -> None:
        """`(abs(x) >= SMALLEST_NORMAL) * x`, which keeps NaN and the sign of a zero."""
        nisa.activation(dst=dst.view, op=nl.abs, data=x.view)
        nisa.scalar_tensor_tensor(
            dst=dst.view,
            data=dst.view,
            op0=nl.greater_equal,
            operand0=SMALLEST_NORMAL,
            op1=nl.multiply,
            operand1=x.view,
        )

    def _iota(self, dst: TileView, row_step: int, column_step: int) -> None:
        tile, block_step = self.tile, block_height(self.shape2d[0]) * row_step
        nisa.iota(
            dst=dst.view,
            pattern=[[block_step, tile.blocks], [column_step, tile.width]],
            offset=tile.block * block_step + tile.left * column_step,
            channel_multiplier=row_step,
        )

    def _binary(self, dst: TileView, x: Node, y: Node, op: str, is_exact: bool) -> None:
        # One float32 for each partition costs half as much as a whole second tile.
        for data, scalar, reverse in ((x, y, False), (y, x, True)) if op != "power" else ():
            is_per_row = scalar.dtype is float32 and self._unstretched(scalar).elements == 1
            if is_per_row and dst.elements > 1:
                nisa.tensor_scalar(
                    dst=dst.view,
                    data=self._operand(data).view,
                    op0=getattr(nl, op),
                    operand0=self._unstretched(scalar).view,
                    reverse0=reverse,
                )
                return
        binary(dst, self._operand(x), self._operand(y), op, is_exact)

    def _select(self, dst: TileView, predicate: Node, on_true: Node, on_false: Node) -> None:
        reverse = is_immediate(on_true) and not is_immediate(on_false)
        base, chosen = (on_true, on_false) if reverse else (on_false, on_true)
        if is_immediate(base):
            nisa.memset(dst=dst.view, value=base.params[0])
        else:
            copy_patch(dst, self._operand(base))
        nisa.tensor_copy_predicated(
            dst=dst.view,
            src=chosen.params[0] if is_immediate(chosen) else self._operand(chosen).view,
            predicate=self._operand(predicate).view,
            reverse_pred=reverse,
        )

    def _gather(self, node: Node, dst: TileView) -> None:
        tile = self.tile
        if node.opcode is Opcode.WINDOW:
            with Scratch(self.memory) as scratch:
                source, *shifts = (self.buffers[each] for each in node.operands)
                shift = transfers.read(shifts[0], ONE_ELEMENT, scratch) if shifts else None
                Window(source, *node.params, shift=shift).load(tile, dst)  # type: ignore[misc]
            return
        edge = 0
        for part, (offset, dims) in zip(node.operands, node.params, strict=True):
            left, right = max(edge, tile.left), min(edge + length(dims), tile.left + tile.width)
            if left < right:
                own = tile._replace(left=left - edge, width=right - left)
                place = dst.columns(left - tile.left, own.width)
                transfers.read_columns(self.buffers[part], offset, dims, own, place)
            edge += length(dims)

    def _reduce(self, node: Node) -> None:
        data, tile = self._operand(node.operands[0]), self.tile
        if node.opcode is Opcode.REDUCE_BLOCKS or node.columns == 1:
            dim = int(node.opcode is Opcode.REDUCE_COLUMNS)
            is_first = not (tile.left if dim else tile.block)
            self._fold(node, data, dim, tile.within(node.shape2d, self.shape2d), is_first)
            return
        run = self.shape2d[1] // node.columns
        for box in boxes(((node.columns, 1), (run, 0)), tile.left, tile.left + tile.width, 2):
            count = min(run, length(box.dims))
            part = tile._replace(left=box.offset, width=length(box.dims) // count)
            blocks, (_, step) = data.dims
            dims = blocks, (part.width, count * step), (count, step)
            runs = data.walk((box.start - tile.left) * step, dims)
            self._fold(node, runs, 2, part, box.start % run == 0)

    def _fold(self, node: Node, data: TileView, dim: int, tile: Tile, is_first: bool) -> None:
        """Reduces one dimension of `data`, and folds that into what the earlier tiles left."""
        buffer, (op, is_exact) = self.buffers[node], node.params
        combine = functools.partial(binary, op=op, is_exact=is_exact)
        with Scratch(self.memory) as scratch:
            if is_exact:
                partial = self._halved(data, dim, op, scratch)
            elif data.dims[dim][0] == 1 and (data.dtype is node.dtype or not is_first):
                partial = data
            else:
                is_final = is_first and buffer.on_chip
                partial = buffer.patch(tile) if is_final else scratch.tile(tile, node.dtype)
                kept = [each for i, each in enumerate(data.dims) if i != dim and each[0] > 1]
                dims = (*kept, data.dims[dim])
                operand = data.shaped(dims)
                nisa.tensor_reduce(
                    dst=partial.view, op=getattr(nl, op), data=operand, axis=len(dims)
                )
                if is_final:
                    return
            if not is_first:
                total = transfers.read(buffer, tile, scratch)
                combine(total, total, partial)
                if buffer.on_chip:
                    return
                partial = total
            transfers.write(buffer, tile, partial)

    def _halved(self, data: TileView, dim: int, op: str, scratch: Scratch) -> TileView:
        """An exact reduction of integers: `tensor_reduce` would round them through float32."""
        count = data.dims[dim][0]
        if count == 1:
            return data
        work = scratch.tile(self.tile, data.dtype)
        if len(data.dims) > 2:
            work = work.walk(0, (work.dims[0], (data.dims[1][0], count), (count, 1)))
        copy_patch(work, data)
        while count > 1:
            half = count // 2
            count -= half
            front = work.part(dim, 0, half)
            binary(front, front, work.part(dim, count, half), op, True)
        return work.part(dim, 0, 1)
