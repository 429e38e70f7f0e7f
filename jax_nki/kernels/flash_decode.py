"""Attention of single queries over tiles of a KV cache, with an online softmax.

A *stream* is up to 128 queries that share a KV head. A position is *live* if the stream attends to
it. The work list assigns tiles of live positions to the cores, many for each trip of one dynamic
loop. Each core keeps a running maximum and running sums for every stream, which the caller merges.

Each partition gathers a *run* of adjacent positions, long enough for DMA's full rate. A run with no
live position is given a row outside the cache, which DMA skips. That only saves the transfer, since
positions that are not live are masked whatever they hold.
"""

from __future__ import annotations

from collections.abc import Callable

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.dtypes import DType, Tensor, itemsize, matmul_dtype
from .lib.hbm import Pointer, full, indexed_rows, load_row
from .lib.matmul import Blocks, matmul, matmul_tiles
from .lib.panels import panel_tiles
from .lib.portable import dma_copy
from .lib.ranges import BANK_COLUMNS, PARTITIONS, ceil_div, split

_DEPTH_CHUNK = 2048
_RESIDENT_BYTES = 80 << 10

# These are finite because trn1 transposes by multiplying. A masked score is far below the initial
# maximum, so its weight is zero even in a tile with no live position.
_INITIAL_MAX, _MASKED_SCORE = -1e38, -2e38


class _StreamTable:
    """A tensor `[rows, streams, columns]` in SBUF or HBM, indexed by stream at run time."""

    def __init__(self, storage: Tensor) -> None:
        self.storage = storage
        self._copy = nisa.tensor_copy if storage.buffer == nl.sbuf else dma_copy

    def _entry(self, stream: Tensor, start: int, size: int) -> Tensor:
        rows, streams, columns = self.storage.shape
        entry = Pointer(self.storage, start, streams * columns, stream, dim=1)
        return entry.window(range(rows), range(size))

    def read(self, tile: Tensor, stream: Tensor, start: int = 0) -> Tensor:
        self._copy(dst=tile, src=self._entry(stream, start, tile.shape[1]))
        return tile

    def write(self, tile: Tensor, stream: Tensor, start: int = 0) -> None:
        self._copy(dst=self._entry(stream, start, tile.shape[1]), src=tile)


class _TileAddresses:
    """Which rows of the cache each of one trip's tiles reads, and which of those are live.

    Attributes:
      masks: `int32[run, tile, position in the run]`: -1 where it is live, and otherwise 0.
      k_rows, v_rows: `int32[run, tile]`: the run's first row, or one past the cache's last.
    """

    def __init__(self, entry: Tensor, run: int, k: Tensor, v: Tensor) -> None:
        runs, slots = entry.shape[0], entry.shape[1] // 4
        k_first, v_first, *bounds = chip.column_tiles(entry, slots)
        shape, integers = (runs, slots, run), chip.sbuf(nl.int32)
        positions, begun, ended, self.masks = (integers(shape) for _ in range(4))
        nisa.iota(dst=positions, pattern=[[0, slots], [1, run]], channel_multiplier=run)
        for passed, bound in zip((begun, ended), bounds, strict=True):
            bound = bound.reshape((runs, slots, 1)).broadcast(2, run)
            # The positions are small, so rounding a bound to float32 changes no comparison.
            nisa.tensor_tensor(passed, bound, positions, nl.less_equal, engine=nisa.engine.vector)
        nisa.tensor_tensor(dst=self.masks, data1=ended, data2=begun, op=nl.subtract)

        is_needed = integers((runs, slots))
        nisa.tensor_reduce(dst=is_needed, op=nl.minimum, data=self.masks, axis=2)
        rows = []
        for first, cache in (k_first, k), (v_first, v):
            inside = integers(first.shape)
            chosen = chip.partition_iota(first.shape, cache.shape[0], step=0)
            nisa.tensor_tensor(dst=inside, data1=first, data2=positions[:, :, 0], op=nl.add)
            nisa.tensor_copy_predicated(dst=chosen, src=inside, predicate=is_needed.view(nl.uint32))
            rows.append(chosen)
        self.k_rows, self.v_rows = rows


class _OnlineSoftmax:
    """The three steps that add one tile to a stream, and the buffers that a trip's tiles share.

    Scores and weights are `[run, position in the run, query]`. The buffers fill all of PSUM.
    """

    def __init__(self, runs: int, run: int, queries: int, depth: int, dtype: DType) -> None:
        self._shape, self._depth = (runs, run, queries), depth
        width = min(depth, _DEPTH_CHUNK)
        tiles, rows = ceil_div(width, PARTITIONS), min(width, PARTITIONS)
        copies = 4 if run * width * itemsize(dtype) <= 4096 else 2
        operands, floats, banks = chip.sbuf(dtype), chip.sbuf(nl.float32), chip.psum(nl.float32)

        self._ones = floats((runs, 1))
        nisa.memset(dst=self._ones, value=1.0)
        self._cache_tiles = chip.rotating(3 * copies, (runs, run * width), operands)
        self._key_tiles = chip.rotating(2, (rows, tiles * run, runs), operands)
        self._query_tiles = chip.rotating(copies, (rows, tiles * queries), operands)
        self._score_tiles = chip.rotating(4, self._shape, floats)
        self._weight_tiles = chip.rotating(4, self._shape, operands)
        self._by_run_tiles = chip.rotating(8, (runs, queries), floats)
        self._by_query_tiles = chip.rotating(4, (queries, runs), floats)
        self._total_tiles = chip.rotating(2, (queries, min(depth + 1, BANK_COLUMNS)), floats)
        self._transpose_banks = chip.rotating(2, chip.TRANSPOSE_BANK, chip.psum(dtype))
        self._score_banks = chip.rotating(2, self._shape, banks)
        self._by_query_bank, self._by_run_bank = banks((queries, runs)), banks((runs, queries))
        self._product_banks = chip.rotating(2, (queries, BANK_COLUMNS), banks)

    def _load(self, cache: Tensor, rows: Tensor, depth: range, mask: Tensor | None) -> list[Tensor]:
        """Loads a tile `[run, depth]` for each position in a run, with zeros where `mask` is 0."""
        runs, run, _ = self._shape
        src = indexed_rows(cache, rows, range(depth.start, depth.start + run * len(depth)))
        tile = self._cache_tiles((runs, run * len(depth)))
        dma_copy(dst=tile, src=src, oob_mode=nisa.oob_mode.skip)
        positions = chip.column_tiles(tile, len(depth))
        if mask is not None:
            for i, position in enumerate(positions):
                chip.mask_rows(position, mask[:, i : i + 1])
        return positions

    def scores(
        self, q: _StreamTable, stream: Tensor, k: Tensor, rows: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        """The scaled and masked scores of one tile."""
        runs, run, count = self._shape
        partitions = min(self._depth, PARTITIONS)
        # Later chips transpose bit for bit, so a NaN in a masked key stays in its own score.
        key_mask = mask if nisa.get_nc_version() == nisa.nc_version.gen2 else None

        def keys(depth: range, _: range) -> list[Tensor]:
            loaded = zip(*map(chip.column_tiles, self._load(k, rows, depth, key_mask)), strict=True)
            tiles = [tile for at_one_depth in loaded for tile in at_one_depth]
            panel = self._key_tiles((partitions, len(tiles), runs))
            chip.transpose(panel, tiles, self._transpose_banks, chip.copy_on_scalar_engine)
            by_depth = panel.reshape((partitions, len(tiles) // run, run * runs))
            return panel_tiles(by_depth, len(depth))

        def queries(depth: range, _: range) -> list[Tensor]:
            tiles = ceil_div(len(depth), PARTITIONS)
            panel = self._query_tiles((partitions, tiles * count))
            q.read(panel, stream, depth.start // PARTITIONS * count)
            return panel_tiles(panel.reshape((partitions, tiles, count)), len(depth))

        # The product has a tile for each position in a run, and these share one bank.
        products = self._score_banks(self._shape)
        parts = (products[:, position, :] for position in range(run))
        extent = range(run * runs), range(self._depth), range(count)
        blocks = Blocks(run * runs, _DEPTH_CHUNK, count, in_psum=True, tile_rows=runs)
        matmul(keys, queries, None, extent, blocks, banks=lambda _: next(parts))
        scores = self._score_tiles(self._shape)
        nisa.activation(dst=scores, op=nl.copy, data=products, scale=scale)
        live = mask.view(nl.uint32).reshape((runs, run, 1)).broadcast(2, count)
        nisa.tensor_copy_predicated(scores, _MASKED_SCORE, predicate=live, reverse_pred=True)
        return scores

    def _reduce_runs(self, op: Callable[..., Tensor], tile: Tensor) -> Tensor:
        """Reduces each run of scores or weights to `[run, query]`."""
        runs, run, count = self._shape
        by_query = tile.ap([[run * count, runs], [1, count], [count, run]])
        reduced = self._by_run_tiles((runs, count))
        nisa.tensor_reduce(dst=reduced, op=op, data=by_query, axis=2)
        return reduced

    def weights(
        self, maxima: _StreamTable, stream: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Updates the running maxima. Returns the weights, and the earlier sums' decay."""
        runs, run, count = self._shape
        old, tile_max, decay = (chip.sbuf(nl.float32)((count, 1)) for _ in range(3))
        by_query, by_run = self._by_query_bank, self._by_run_bank
        nisa.nc_transpose(dst=by_query, data=self._reduce_runs(nl.maximum, scores))
        nisa.tensor_reduce(dst=tile_max, op=nl.maximum, data=by_query, axis=1)

        # The new maximum is written out once for each run, and transposed back to meet the scores.
        repeated = self._by_query_tiles((count, runs))
        maxima.read(old, stream)
        nisa.tensor_scalar(repeated, tile_max.broadcast(1, runs), op0=nl.maximum, operand0=old)
        maxima.write(repeated[:, :1], stream)
        nisa.activation(dst=decay, op=nl.exp, data=repeated[:, :1], bias=old, scale=-1.0)
        nisa.nc_transpose(dst=by_run, data=repeated)
        shift = by_run.reshape((runs, 1, count)).broadcast(1, run)
        nisa.tensor_tensor(dst=scores, data1=scores, data2=shift, op=nl.subtract)
        weights = self._weight_tiles(self._shape)
        nisa.activation(dst=weights, op=nl.exp, data=scores)
        return weights, decay

    def accumulate(
        self,
        totals: _StreamTable,
        stream: Tensor,
        weights: Tensor,
        decay: Tensor,
        v: Tensor,
        rows: Tensor,
        mask: Tensor,
    ) -> None:
        """Decays a stream's totals, and adds a tile's weighted values and its total weight."""
        _, run, count = self._shape
        by_position = [weights[:, i, :] for i in range(run)]
        for columns in split(self._depth + 1, BANK_COLUMNS):  # The last column sums the weights.
            added = self._product_banks((count, len(columns)))
            if width := min(len(columns), self._depth - columns.start):
                if not (first := columns.start % _DEPTH_CHUNK):
                    chunk = range(columns.start, self._depth)[:_DEPTH_CHUNK]
                    loaded = self._load(v, rows, chunk, mask)
                values = [tile[:, first : first + width] for tile in loaded]
                matmul_tiles(added[:, :width], by_position, values)
            if width < len(columns):
                matmul_tiles(added[:, width:], [self._reduce_runs(nl.add, weights)], [self._ones])
            total = totals.read(self._total_tiles(added.shape), stream, columns.start)
            nisa.scalar_tensor_tensor(
                dst=total, data=total, op0=nl.multiply, operand0=decay, op1=nl.add, operand1=added
            )
            totals.write(total, stream, columns.start)


@nki.jit
def flash_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stream_ids: Tensor,
    addresses: Tensor,
    count: Tensor,
    runs: int,
    run: int,
    scale: float,
) -> Tensor:
    """Runs `count` trips of the work list, with `slots` tiles for each core in a trip.

    Args:
      q: `[min(depth, 128), streams, blocks * queries]`: the queries, transposed in blocks of 128
        along their depth, in the dtype that `matmul_dtype` gives.
      k, v: `[positions of all KV heads of all sequences, depth]`.
      stream_ids: `int32[trips, cores, slots]`: each tile's stream.
      addresses: `int32[trips, cores, 4 * slots]`: the first rows in `k`; those in `v`; where in
        the tiles the live positions begin; and where they end, which is no earlier.
      count: `int32[1, 1]`.
      runs: The runs in a tile: 128 at most.
      run: The positions in a run. More than one need `run * queries <= 512` and `depth <= 2048`.
      scale: What multiplies the scores.

    Returns:
      The largest scores, `float32[cores, queries, streams, 1]`, and the sums of the weighted values
      followed by the sum of the weights, `float32[cores, queries, streams, depth + 1]`.
    """
    core, depth, dtype = nl.program_id(0), k.shape[1], matmul_dtype(q, k, v)
    _, streams, q_columns = q.shape
    queries = q_columns // ceil_div(depth, PARTITIONS)
    is_resident = streams * (4 * (depth + 2) + itemsize(dtype) * q_columns) <= _RESIDENT_BYTES
    q_table = _StreamTable(nl.load(q) if is_resident else q)
    maxima = _StreamTable(full((queries, streams, 1), _INITIAL_MAX, 1, is_resident))
    totals = _StreamTable(full((queries, streams, depth + 1), 0.0, depth + 1, is_resident))

    def attend(index: nisa.NkiScalar) -> None:
        softmax = _OnlineSoftmax(runs, run, queries, depth, dtype)
        own = load_row(stream_ids, index, core, 1)
        at = _TileAddresses(load_row(addresses, index, core, runs), run, k, v)
        for slot in range(own.shape[1]):
            stream, k_rows, v_rows = (x[:, slot : slot + 1] for x in (own, at.k_rows, at.v_rows))
            mask = at.masks[:, slot, :]
            scores = softmax.scores(q_table, stream, k, k_rows, mask, scale)
            weights, decay = softmax.weights(maxima, stream, scores)
            softmax.accumulate(totals, stream, weights, decay, v, v_rows, mask)

    nl.fori_loop(0, nisa.scalar_load(chip.load(count)), attend)

    results = []
    for table in (maxima, totals):
        out = nl.ndarray((nl.num_programs(), *table.storage.shape), nl.float32, nl.shared_hbm)
        dma_copy(dst=out[core], src=table.storage)
        results.append(out)
    return tuple(results)
