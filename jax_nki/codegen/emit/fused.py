"""Records a fused group: all of its nodes on one tile, and then all of them on the next."""

from collections.abc import Collection, Mapping, Sequence

from jax_nki.codegen.emit import transfers
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Tile, TileView, split_pattern, tiles_of
from jax_nki.codegen.emit.transfers import HbmView, copy_tile
from jax_nki.codegen.graph import Node, ops
from jax_nki.codegen.graph.ops import SMALLEST_NORMAL
from jax_nki.codegen.graph.shapes import block_height, length, partition_bytes
from jax_nki.codegen.plan.fusion import FusionGroup
from jax_nki.ir.dtypes import float32, uint8
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.recorder import current

_SPARE_TILES = 2  # For a reduction's partial results.


def emit_fused(
    group: FusionGroup,
    matrices: Mapping[Node, Matrix],
    overwriting: Collection[Node],
    memory: Memory,
) -> None:
    """Computes the group's nodes, and stores those that are in `matrices`.

    The nodes in `overwriting` share the buffer of something that the group reads, so each of their
    tiles is stored only when all else is done with it.
    """
    assert group.shape2d is not None
    last_uses = _last_uses(group, overwriting)
    tiles = _most_alive(group, last_uses, matrices, overwriting) + _SPARE_TILES
    with memory.streaming(*(matrices[x] for x in (*group.reads, *group.nodes) if x in matrices)):
        elements = memory.tile_elements(tiles, partition_bytes(group.shape2d, uint8))
        runs = (node.columns for node in group.nodes if isinstance(node.op, ops.ReduceColumns))
        run = group.shape2d[1] // max(runs, default=1)
        if run < group.shape2d[1] and run <= elements:  # A run that crosses tiles is reduced twice.
            elements -= elements % run
        for tile in tiles_of(group.shape2d, elements):
            work = _TileWork(group, tile, matrices, overwriting, memory)
            for node, dead in zip(group.nodes, last_uses, strict=True):
                current().location = node.location
                work.compute(node)
                for each in dead:
                    work.forget(each)
            for node in overwriting:
                transfers.write(matrices[node], tile, work.views[node])
            for scratch in work.scratch.values():
                scratch.close()


def _holder(node: Node, members: Collection[Node]) -> Node:
    """The node that owns this one's tile. A bitcast shares its operand's."""
    return node.operands[0] if isinstance(node.op, ops.Bitcast) and node in members else node


def _last_uses(group: FusionGroup, kept: Collection[Node]) -> list[list[Node]]:
    """For each node, those whose tiles are no longer needed after it."""
    members, last = set(group.nodes), {}
    for position, node in enumerate(group.nodes):
        for each in (node, *node.reads):
            last[_holder(each, members)] = position
    last_uses: list[list[Node]] = [[] for _ in group.nodes]
    for node, position in last.items():
        if node not in kept:
            last_uses[position].append(node)
    return last_uses


def _most_alive(
    group: FusionGroup,
    last_uses: list[list[Node]],
    matrices: Mapping[Node, Matrix],
    overwriting: Collection[Node],
) -> int:
    """The most scratch tiles that the group needs at once."""
    alive: set[Node] = set()
    most = 0
    for node, dead in zip(group.nodes, last_uses, strict=True):
        for each in (node, *node.reads):
            is_resident = each in matrices and matrices[each].on_chip and each not in overwriting
            if not isinstance(each.op, ops.Bitcast) and not is_resident:
                alive.add(each)
        most = max(most, len(alive))
        alive.difference_update(dead)
    return most


def binary(dst: TileView, x: TileView, y: TileView, op: str, is_exact: bool) -> None:
    """`tensor_tensor`. Left to choose its engine, it would use a slow, exact one on integers."""
    on_vector_engine = dst.dtype.is_integer and not is_exact
    engine = nisa.vector_engine if on_vector_engine else nisa.unknown_engine
    nisa.tensor_tensor(
        dst=dst.operand, data1=x.operand, data2=y.operand, op=getattr(nl, op), engine=engine
    )


class _TileWork:
    """One tile of a fused group."""

    def __init__(
        self,
        group: FusionGroup,
        tile: Tile,
        matrices: Mapping[Node, Matrix],
        overwriting: Collection[Node],
        memory: Memory,
    ) -> None:
        assert group.shape2d is not None
        self.shape2d, self.tile, self.memory = group.shape2d, tile, memory
        self.matrices, self.overwriting = matrices, overwriting
        self.views: dict[Node, TileView] = {}
        self.scratch: dict[Node, Scratch] = {}

    def forget(self, node: Node) -> None:
        if node in self.scratch:
            self.scratch.pop(node).close()

    def _scratch_for(self, node: Node) -> Scratch:
        return self.scratch.setdefault(node, Scratch(self.memory))

    def _view(self, node: Node) -> TileView:
        if node not in self.views:
            tile = self.tile.within(node.shape2d, self.shape2d)
            self.views[node] = transfers.read(self.matrices[node], tile, self._scratch_for(node))
        return self.views[node]

    def _broadcast(self, node: Node) -> TileView:
        return self._view(node).broadcast_to(self.tile)

    def compute(self, node: Node) -> None:
        if isinstance(node.op, ops.Reduction):
            self._reduce(node, node.op)
            return
        matrix = None if node in self.overwriting else self.matrices.get(node)
        if isinstance(node.op, ops.Bitcast):
            view = self._broadcast(node.operands[0]).typed(node.dtype)
        else:
            if matrix is not None and matrix.on_chip:
                view, matrix = matrix.view(self.tile), None
            else:
                view = self._scratch_for(node).tile(self.tile, node.dtype)
            self._compute_into(view, node)
        self.views[node] = view
        if matrix is not None:
            transfers.write(matrix, self.tile, view)

    def _compute_into(self, dst: TileView, node: Node) -> None:
        match node.op, node.operands:
            case ops.Fill(value), _:
                nisa.memset(dst=dst.operand, value=value)
            case ops.Iota(row_step, column_step), _:
                self._iota(dst, row_step, column_step)
            case ops.Copy(), [x]:
                copy_tile(dst, self._broadcast(x))
            case ops.ByCore(), choices:
                copy_tile(dst, self._broadcast(choices[nl.program_id(0)]))
            case ops.Binary(operator, is_exact), [x, y]:
                self._binary(dst, x, y, operator, is_exact)
            case ops.WithScalars(stages), [x]:
                arguments: dict[str, object] = {}
                for i, stage in enumerate(stages):
                    arguments[f"op{i}"] = getattr(nl, stage.operator)
                    arguments[f"operand{i}"] = stage.constant.value
                    arguments[f"reverse{i}"] = stage.is_reversed
                nisa.tensor_scalar(dst=dst.operand, data=self._broadcast(x).operand, **arguments)
            case ops.Unary("reciprocal"), [x]:
                nisa.reciprocal(dst=dst.operand, data=self._broadcast(x).operand)
            case ops.Unary("flush"), [x]:
                self._flush(dst, self._broadcast(x))
            case ops.Unary(operator), [x]:
                data = self._broadcast(x).operand
                nisa.activation(dst=dst.operand, op=getattr(nl, operator), data=data)
            case ops.Select(), [predicate, on_true, on_false]:
                self._select(dst, predicate, on_true, on_false)
            case ops.Window() as window, _:
                with Scratch(self.memory) as scratch:
                    operands = [self.matrices[each] for each in node.operands]
                    HbmView.of(window, operands, scratch).load(self.tile, dst)
            case ops.StridedCopy() as op, _:
                self._strided_copy(dst, node.operands, op)
            case _:
                raise NotImplementedError(f"no instructions are defined for {node}")

    def _flush(self, dst: TileView, x: TileView) -> None:
        """`(abs(x) >= SMALLEST_NORMAL) * x`, which keeps NaN and the sign of a zero."""
        nisa.activation(dst=dst.operand, op=nl.abs, data=x.operand)
        nisa.scalar_tensor_tensor(
            dst=dst.operand,
            data=dst.operand,
            op0=nl.greater_equal,
            operand0=SMALLEST_NORMAL,
            op1=nl.multiply,
            operand1=x.operand,
        )

    def _iota(self, dst: TileView, row_step: int, column_step: int) -> None:
        tile, block_step = self.tile, block_height(self.shape2d[0]) * row_step
        nisa.iota(
            dst=dst.operand,
            pattern=[[block_step, tile.blocks], [column_step, tile.width]],
            offset=tile.block * block_step + tile.left * column_step,
            channel_multiplier=row_step,
        )

    def _binary(self, dst: TileView, x: Node, y: Node, op: str, is_exact: bool) -> None:
        # One float32 for each partition costs half as much as a whole second tile.
        for data, scalar, reverse in ((x, y, False), (y, x, True)) if op != "power" else ():
            is_per_row = scalar.dtype is float32 and self._view(scalar).elements == 1
            if is_per_row and dst.elements > 1:
                nisa.tensor_scalar(
                    dst=dst.operand,
                    data=self._broadcast(data).operand,
                    op0=getattr(nl, op),
                    operand0=self._view(scalar).operand,
                    reverse0=reverse,
                )
                return
        binary(dst, self._broadcast(x), self._broadcast(y), op, is_exact)

    def _select(self, dst: TileView, predicate: Node, on_true: Node, on_false: Node) -> None:
        reverse = on_true.is_immediate and not on_false.is_immediate
        base, chosen = (on_true, on_false) if reverse else (on_false, on_true)
        if base.is_immediate:
            nisa.memset(dst=dst.operand, value=base.value)
        else:
            copy_tile(dst, self._broadcast(base))
        nisa.tensor_copy_predicated(
            dst=dst.operand,
            src=chosen.value if chosen.is_immediate else self._broadcast(chosen).operand,
            predicate=self._broadcast(predicate).operand,
            reverse_pred=reverse,
        )

    def _strided_copy(self, dst: TileView, parts: Sequence[Node], op: ops.StridedCopy) -> None:
        tile, edge = self.tile, 0
        for part, (offset, dims) in zip(parts, op.columns, strict=True):
            left, right = max(edge, tile.left), min(edge + length(dims), tile.left + tile.width)
            if left < right:
                own = tile._replace(left=left - edge, width=right - left)
                place = dst.columns(left - tile.left, own.width)
                transfers.read_columns(self.matrices[part], offset, dims, own, place, self.memory)
            edge += length(dims)

    def _reduce(self, node: Node, op: ops.Reduction) -> None:
        data, tile = self._broadcast(node.operands[0]), self.tile
        if isinstance(node.op, ops.ReduceBlocks) or node.columns == 1:
            dim = int(isinstance(node.op, ops.ReduceColumns))
            is_first = not (tile.left if dim else tile.block)
            self._fold(node, op, data, dim, tile.within(node.shape2d, self.shape2d), is_first)
            return
        run = self.shape2d[1] // node.columns
        by_run = (node.columns, 1), (run, 0)
        for piece in split_pattern(by_run, tile.left, tile.left + tile.width, 2):
            count = min(run, length(piece.dims))
            part = tile._replace(left=piece.offset, width=length(piece.dims) // count)
            blocks, (_, stride) = data.dims
            dims = blocks, (part.width, count * stride), (count, stride)
            runs = data.strided((piece.start - tile.left) * stride, dims)
            self._fold(node, op, runs, 2, part, piece.start % run == 0)

    def _fold(
        self, node: Node, op: ops.Reduction, data: TileView, dim: int, tile: Tile, is_first: bool
    ) -> None:
        """Reduces one dimension of `data`, and folds that into what the earlier tiles left."""
        matrix = self.matrices[node]
        with Scratch(self.memory) as scratch:
            if op.is_exact:
                partial = self._halved(data, dim, op.operator, scratch)
            elif data.dims[dim][0] == 1 and (data.dtype is node.dtype or not is_first):
                partial = data
            else:
                is_final = is_first and matrix.on_chip
                partial = matrix.view(tile) if is_final else scratch.tile(tile, node.dtype)
                kept = [each for i, each in enumerate(data.dims) if i != dim and each[0] > 1]
                dims = (*kept, data.dims[dim])
                operand = data.shaped(dims)
                nisa.tensor_reduce(
                    dst=partial.operand, op=getattr(nl, op.operator), data=operand, axis=len(dims)
                )
                if is_final:
                    return
            if not is_first:
                total = transfers.read(matrix, tile, scratch)
                binary(total, total, partial, op.operator, op.is_exact)
                if matrix.on_chip:
                    return
                partial = total
            transfers.write(matrix, tile, partial)

    def _halved(self, data: TileView, dim: int, op: str, scratch: Scratch) -> TileView:
        """Reduces integers exactly, by halving. `tensor_reduce` would round them to float32."""
        count = data.dims[dim][0]
        if count == 1:
            return data
        work = scratch.tile(self.tile, data.dtype)
        if len(data.dims) > 2:
            work = work.strided(0, (work.dims[0], (data.dims[1][0], count), (count, 1)))
        copy_tile(work, data)
        while count > 1:
            half = count // 2
            count -= half
            front = work.part(dim, 0, half)
            binary(front, front, work.part(dim, count, half), op, True)
        return work.part(dim, 0, 1)
