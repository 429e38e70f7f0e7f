"""Records the nodes that cannot be fused, each of which is a group of its own."""

from collections.abc import Mapping, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.emit import transfers
from jax_nki.codegen.emit.matmul import matmul
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Tile, row_blocks, tiles_of
from jax_nki.codegen.emit.transfers import copy_tile, read, writing
from jax_nki.codegen.emit.transposes import transpose
from jax_nki.codegen.graph import Node, ops
from jax_nki.ir.dtypes import float32
from jax_nki.kernels.lib.integers import EXACT
from jax_nki.kernels.lib.portable import dma_copy
from jax_nki.kernels.lib.ranges import split
from jax_nki.lang.nki import collectives as ncc
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.tensor import NkiTensor


def emit_node(node: Node, matrices: Mapping[Node, Matrix], memory: Memory) -> None:
    if isinstance(node.op, ops.Matmul):
        matmul(node, node.op, matrices, memory)
        return
    operands = [matrices[each] for each in node.operands]
    if isinstance(node.op, ops.HostCall):
        _call_host(node.op, operands)
        return
    dst = matrices[node]
    match node.op, operands:
        case ops.ConcatFlat(runs), _:
            _concat_flat(dst, operands, runs)
        case ops.Transpose(batch), [x]:
            transpose(dst, x, batch, memory)
        case ops.ReduceRows(operator), [x]:
            _reduce_rows(dst, x, operator, memory)
        case ops.Reblock(), [x]:
            transfers.reblock(dst, x, memory)
        case ops.Exchange(), [x]:
            transfers.exchange(dst, x, memory)
        case ops.Largest(positions), [x]:
            _largest(dst, x, positions, memory)
        case ops.Scan() as op, [x]:
            _scan(dst, x, op, memory)
        case ops.Take(), [x, indices]:
            _take(dst, x, indices, memory)
        case ops.GatherRows(), [table, numbers]:
            _gather_rows(dst, table, numbers, memory)
        case ops.ScatterRows(), [_, rows, numbers]:
            _scatter_rows(dst, rows, numbers, memory)
        case ops.UpdateWindow(window), [_, update, *shift]:
            with Scratch(memory) as scratch:
                _store(transfers.HbmView.of(window, [dst, *shift], scratch), update, memory)
        case ops.OwnPart(window), [part]:
            with Scratch(memory) as scratch:
                _store(transfers.HbmView.of(window, [dst], scratch), part, memory)
        case ops.RankEntry(), [table]:
            _rank_entry(dst, table, memory)
        case _:
            raise NotImplementedError(f"no instructions are defined for {node}")


def _concat_flat(dst: Matrix, parts: list[Matrix], runs: Sequence[tuple[int, int]]) -> None:
    position = 0
    for part, (start, count) in zip(parts, runs, strict=True):
        if count == part.size == dst.size:
            transfers.copy_matrix(dst, part)
        else:
            transfers.copy_run(dst, position, part, start, count)
        position += count


def _store(dst: transfers.HbmView, src: Matrix, memory: Memory) -> None:
    if not src.on_chip and dst.copy_from_hbm(src):
        return
    for tile in tiles_of(src.shape2d, src.size if src.on_chip else tuning.TILE_ELEMENTS):
        with memory.streaming(src), Scratch(memory) as scratch:
            dst.store(tile, read(src, tile, scratch))


def _call_host(op: ops.HostCall, values: list[Matrix]) -> None:
    """Both cores write the same payload, and the executor makes one call for the two."""
    payload = nl.ndarray((1, op.nbytes), nl.uint8, nl.shared_hbm)
    for value, offset in zip(values, op.offsets, strict=True):
        place = Matrix(payload, False, value.shape2d, value.dtype, offset // value.dtype.itemsize)
        transfers.copy_matrix(place, value)
    nl.device_print(op.callback, payload)


def _reduce_rows(dst: Matrix, src: Matrix, operator: str, memory: Memory) -> None:
    (square,), (column,) = tiles_of(src.shape2d, src.size), row_blocks(dst.shape2d[0])
    with Scratch(memory) as scratch, writing(dst, column, memory) as result:
        transposed = nl.ndarray(src.shape2d[::-1], float32, nl.psum)
        data = read(src, square, scratch).operand
        nisa.nc_transpose(dst=transposed, data=data, engine=nisa.tensor_engine)
        nisa.tensor_reduce(dst=result.operand, op=getattr(nl, operator), data=transposed, axis=1)


def _scan(dst: Matrix, src: Matrix, op: ops.Scan, memory: Memory) -> None:
    """Running totals along the rows. What passes between tiles is the last total, in float32."""
    elements = memory.tile_elements(3, src.shape2d[1])
    for rows in row_blocks(src.shape2d[0]):
        with Scratch(memory) as outer:
            last = outer.tile(rows, float32)
            for columns in split(src.shape2d[1], elements):
                tile = rows._replace(left=columns.start, width=len(columns))
                with Scratch(memory) as scratch, writing(dst, tile, memory) as result:
                    # The instruction applies two operators, so the first multiplies by one.
                    nisa.memset(dst=(ones := scratch.tile(tile, float32)).operand, value=1.0)
                    nisa.tensor_tensor_scan(
                        dst=result.operand,
                        data0=ones.operand,
                        data1=read(src, tile, scratch).operand,
                        initial=last.operand if tile.left else op.identity,
                        op0=nl.multiply,
                        op1=getattr(nl, op.operator),
                    )
                    if columns.stop < src.shape2d[1]:
                        copy_tile(last, result.columns(tile.width - 1, 1))


def _largest(dst: Matrix, src: Matrix, positions: bool, memory: Memory) -> None:
    """Finds eight at a time, and then strikes them out of a copy of the row."""
    width, count = src.shape2d[1], dst.shape2d[1]
    for rows in row_blocks(src.shape2d[0]):
        whole = rows._replace(width=width)
        with Scratch(memory) as scratch, writing(dst, rows._replace(width=count), memory) as result:
            left = read(src, whole, scratch).operand
            values = scratch.tile(rows._replace(width=count), float32) if positions else result
            struck = scratch.tile(whole, float32).operand if count > 8 else left
            for at in range(0, count, 8):
                nisa.max8(dst=(found := values.columns(at, 8).operand), src=left)
                if positions:
                    nisa.nc_find_index8(dst=result.columns(at, 8).operand, data=left, vals=found)
                if at + 8 < count:
                    nisa.nc_match_replace8(dst=struck, data=left, vals=found, imm=-2.0 * EXACT)
                    left = struck


def _take(dst: Matrix, src: Matrix, indices: Matrix, memory: Memory) -> None:
    for rows in row_blocks(dst.shape2d[0]):
        with Scratch(memory) as outer:
            own = rows.within(src.shape2d, dst.shape2d)
            data = read(src, own._replace(width=src.shape2d[1]), outer)
            for columns in split(dst.shape2d[1], tuning.FIXED_TILE_ELEMENTS):
                tile = rows._replace(left=columns.start, width=len(columns))
                with Scratch(memory) as scratch, writing(dst, tile, memory) as result:
                    chosen = read(indices, tile.within(indices.shape2d, dst.shape2d), scratch)
                    nisa.nc_n_gather(dst=result.operand, data=data.operand, indices=chosen.operand)


def _rows_of(table: Matrix, width: int, numbers: Matrix, tile: Tile, scratch: Scratch) -> NkiTensor:
    """The rows of a table in HBM that one block of `numbers` names."""
    column = read(numbers, tile._replace(left=0, width=1), scratch)
    tensor = table.tensor.reshape((table.size // width, width))
    return tensor.ap(
        [(width, tile.height), (1, tile.width)],
        tile.left,
        vector_offset=column.operand,
        dtype=None if table.dtype is tensor.dtype else table.dtype,
    )


def _gather_rows(dst: Matrix, table: Matrix, numbers: Matrix, memory: Memory) -> None:
    for tile in tiles_of(dst.shape2d, tuning.TILE_ELEMENTS, 1):
        with Scratch(memory) as scratch, writing(dst, tile, memory) as result:
            rows = _rows_of(table, dst.shape2d[1], numbers, tile, scratch)
            dma_copy(dst=result.operand, src=rows)


def _scatter_rows(table: Matrix, rows: Matrix, numbers: Matrix, memory: Memory) -> None:
    for tile in tiles_of(rows.shape2d, tuning.TILE_ELEMENTS, 1):
        with Scratch(memory) as scratch:
            place = _rows_of(table, rows.shape2d[1], numbers, tile, scratch)
            dma_copy(dst=place, src=read(rows, tile, scratch).operand)


def _rank_entry(dst: Matrix, table: Matrix, memory: Memory) -> None:
    """AWS documents a rank only as an offset, so it picks the entry from a table."""
    entries = table.tensor.reshape((table.size, 1))
    with writing(dst, transfers.ONE_ELEMENT, memory) as result:
        entry = entries.ap([(1, 1), (1, 1)], scalar_offset=ncc.rank_id())
        dma_copy(dst=result.operand, src=entry)
