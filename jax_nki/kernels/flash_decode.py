"""Attention of single queries over windows of a KV cache, with an online softmax.

A *stream* is up to 128 queries that share a KV head. A position is *live* if the stream attends to
it. Each partition gathers a *run* of adjacent positions, long enough for DMA's full rate. A *tile*
has one or two *slots*, one above the other, and in each trip a slot takes one window of a stream.

A slot works through consecutive windows, so its running maximum and sums need no run-time address.
After each window it stores them in the row of a table that stands for that slot and that stream.
The caller merges the rows. Tiles are taken in *batches*, with a row of softmax for each of their
queries, so that its instructions have whole tiles of work.

A run with no live position is given a row outside the cache, which DMA skips. That only saves the
transfer, since positions that are not live are masked whatever they hold.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.dtypes import DType, Tensor, itemsize, matmul_dtype
from .lib.hbm import Pointer, full, indexed_rows
from .lib.matmul import Blocks, matmul, matmul_tiles
from .lib.panels import panel_tiles
from .lib.portable import dma_copy
from .lib.ranges import BANK_COLUMNS, PARTITIONS, as_slice, ceil_div, split

ROWS_TO_A_RUN = 4  # The table is filled so many rows at a time, for DMA's sake.
_DEPTH_CHUNK = 2048
_CACHE_BYTES = 48 << 10  # Values that DMA loads ahead must outlast a batch's softmax.

# These are finite because trn1 transposes by multiplying. A masked score is far below the lowest
# maximum, so its weight is zero even in a window with no live position.
LOWEST_MAX, _HIGHEST_MAX, _MASKED_SCORE = -1e38, 3e38, -2e38


class Tiling(NamedTuple):
    """How the work is laid out.

    Attributes:
      runs: The runs in a tile: 128 at most.
      run: The positions in a run. More than one need a depth of 2048 at most.
      slots: The slots in a tile.
      queries: Those in a stream. `run * slots * queries` is 512 at most.
      batch: The tiles in a batch. `batch * queries` is 128 at most.
    """

    runs: int
    run: int
    slots: int
    queries: int
    batch: int

    @property
    def parts(self) -> list[slice]:
        """The partitions of each slot."""
        return list(map(as_slice, split(self.runs, self.runs // self.slots)))


class _Batch:
    """One batch's part of the work list, of which the first `tiles` tiles are used.

    Attributes:
      k_rows, v_rows: `int32[run, tile]`: the run's first row, or one past the cache's last.
      masks: `int32[run, tile, position in the run]`: -1 where it is live, and otherwise 0.
      table_rows, continues: `int32[tile * query, slot]`: where its sums go, and a mask that is 0 if
        they start afresh.
    """

    def __init__(self, entry: Tensor, tiling: Tiling, tiles: int) -> None:
        runs, run, slots, queries, batch = tiling
        self.tiles, self.rows = tiles, tiles * queries
        fields = (entry[:runs, nl.ds(i * batch, tiles)] for i in range(4))
        self.k_rows, self.v_rows, *bounds = fields
        by_query = entry[: self.rows, 4 * batch :]
        self.table_rows, self.continues = chip.column_tiles(by_query, slots)
        positions, begun, self.masks = (chip.sbuf(nl.int32)((runs, tiles, run)) for _ in range(3))
        nisa.iota(dst=positions, pattern=[[0, tiles], [1, run]], channel_multiplier=0)
        for passed, bound in zip((begun, self.masks), bounds, strict=True):
            bound = bound.expand_dim(2).broadcast(2, run)
            nisa.tensor_tensor(passed, bound, positions, nl.less_equal, engine=nisa.engine.vector)
        nisa.tensor_tensor(self.masks, self.masks, begun, nl.subtract)


class _OnlineSoftmax:
    """The steps that add a batch of windows to their slots, and the buffers that batches share.

    Scores and weights are `[run, tile, position in the run, query]`. The buffers fill all of PSUM.
    """

    def __init__(self, tiling: Tiling, depth: int, dtype: DType) -> None:
        self._tiling, self._depth = tiling, depth
        runs, run, slots, queries, batch = tiling
        width, depths = min(depth, _DEPTH_CHUNK), ceil_div(depth, PARTITIONS)
        self._height, rows = min(depth, PARTITIONS), batch * queries
        copies = min(max(_CACHE_BYTES // (run * width * itemsize(dtype)), 4), 24)
        operands, floats, banks = chip.sbuf(dtype), chip.sbuf(nl.float32), chip.psum(nl.float32)

        self._cache_tiles = chip.rotating(copies, (runs, run * width), operands)
        key_shape = self._height, ceil_div(width, PARTITIONS) * run, runs
        self._key_tiles = chip.rotating(3 if width <= PARTITIONS else 2, key_shape, operands)
        pairs = 2 if depth <= _DEPTH_CHUNK else 1
        self.query_tiles = chip.rotating(pairs, (self._height, depths * slots * rows), operands)
        self._score_tiles = chip.rotating(2, (runs, batch, run, queries), floats)
        self._weight_tiles = chip.rotating(2, (runs, batch, run, queries), operands)
        self._by_run_tiles = chip.rotating(2, (runs, rows), floats)
        self._by_query_tiles = chip.rotating(2, (rows, runs), floats)
        self._value_tiles = chip.rotating(pairs, (self._height, depths, slots, rows), floats)
        self._transpose_banks = chip.rotating(2, chip.TRANSPOSE_BANK, chip.psum(dtype))
        self._score_banks = chip.rotating(2, (runs, BANK_COLUMNS), banks)
        self._product_banks = chip.rotating(2, (self._height, BANK_COLUMNS), banks)
        self._square_banks = chip.rotating(2, (PARTITIONS, PARTITIONS), banks)
        self._copy = chip.alternating(chip.copy_on_scalar_engine, _copy_on_vector_engine)

    def _load(self, cache: Tensor, rows: Tensor, depth: range, mask: Tensor | None) -> list[Tensor]:
        """Loads a tile `[run, depth]` for each position in a run, with zeros where `mask` is 0."""
        runs, run, *_ = self._tiling
        src = indexed_rows(cache, rows, range(depth.start, depth.start + run * len(depth)))
        tile = self._cache_tiles((runs, run * len(depth)))
        dma_copy(dst=tile, src=src, oob_mode=nisa.oob_mode.skip)
        positions = chip.column_tiles(tile, len(depth))
        if mask is not None:
            for i, position in enumerate(positions):
                chip.mask_rows(position, mask[:, i : i + 1])
        return positions

    def _transposed(self, tile: Tensor) -> Tensor:
        nisa.nc_transpose(dst=(bank := self._square_banks(tuple(tile.shape[::-1]))), data=tile)
        return bank

    def _products(self, dst: Tensor, q: Tensor, k: Tensor, rows: Tensor, mask: Tensor) -> None:
        """Multiplies one tile of keys by the queries `[depth, block, query]` of all its slots."""
        runs, run, *_ = self._tiling
        # Later chips transpose bit for bit, so a NaN in a masked key stays in its own score.
        key_mask = mask if nisa.get_nc_version() == nisa.nc_version.gen2 else None

        def keys(depth: range, _: range) -> list[Tensor]:
            loaded = zip(*map(chip.column_tiles, self._load(k, rows, depth, key_mask)), strict=True)
            tiles = [tile for at_one_depth in loaded for tile in at_one_depth]
            panel = self._key_tiles((self._height, len(tiles), runs))
            chip.transpose(panel, tiles, self._transpose_banks, self._copy)
            by_depth = panel.reshape((self._height, len(tiles) // run, run * runs))
            return panel_tiles(by_depth, len(depth))

        def queries(depth: range, _: range) -> list[Tensor]:
            return panel_tiles(q[:, depth.start // PARTITIONS :, :], len(depth))

        parts = (dst[:, position, :] for position in range(run))
        extent = range(run * runs), range(self._depth), range(q.shape[2])
        blocks = Blocks(run * runs, _DEPTH_CHUNK, q.shape[2], in_psum=True, tile_rows=runs)
        matmul(keys, queries, None, extent, blocks, banks=lambda _: next(parts))

    def scores(self, at: _Batch, q: Tensor, k: Tensor, scale: float) -> Tensor:
        """The scaled and masked scores, given the queries as `[depth, tile, block, query]`."""
        runs, run, slots, queries, _ = self._tiling
        scores = self._score_tiles((runs, at.tiles, run, queries))
        for tiles in split(at.tiles, BANK_COLUMNS // (run * slots * queries)):
            shape = runs, len(tiles), run, slots * queries
            bank = self._score_banks((runs, len(tiles) * run * slots * queries)).reshape(shape)
            for i, tile in enumerate(tiles):
                rows, mask = at.k_rows[:, tile : tile + 1], at.masks[:, tile]
                self._products(bank[:, i], q[:, tile], k, rows, mask)
            for slot, part in enumerate(self._tiling.parts):  # Each keeps its own queries' scores.
                own = bank[part, :, :, nl.ds(slot * queries, queries)]
                nisa.activation(
                    dst=scores[part, as_slice(tiles)], op=nl.copy, data=own, scale=scale
                )
        live = at.masks.view(nl.uint32).expand_dim(3).broadcast(3, queries)
        nisa.tensor_copy_predicated(scores, _MASKED_SCORE, predicate=live, reverse_pred=True)
        return scores

    def _reduce(self, op: Callable[..., Tensor], tile: Tensor) -> Tensor:
        """Reduces each window of scores or weights, to `[tile * query, slot]`."""
        (runs, tiles, _, queries), slots = tile.shape, self._tiling.slots
        by_run = self._by_run_tiles((runs, tiles * queries))
        nisa.tensor_reduce(dst=by_run, op=op, data=tile.permute((0, 1, 3, 2)), axis=3)
        by_slot = self._transposed(by_run).reshape((tiles * queries, slots, runs // slots))
        reduced = chip.sbuf(nl.float32)((tiles * queries, slots))
        nisa.tensor_reduce(dst=reduced, op=op, data=by_slot, axis=2)
        return reduced

    def weights(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, with the maximum that they are relative to in each window, and their sum."""
        (runs, tiles, run, queries), slots = scores.shape, self._tiling.slots
        peak, is_number = (
            self._reduce(nl.maximum, scores),
            chip.sbuf(nl.uint8)((tiles * queries, slots)),
        )
        # On trn1, a maximum that was not finite would spread to the other streams.
        nisa.tensor_tensor(dst=is_number, data1=peak, data2=peak, op=nl.equal)
        nisa.tensor_copy_predicated(peak, 0.0, predicate=is_number, reverse_pred=True)
        nisa.tensor_scalar(
            peak, peak, nl.maximum, LOWEST_MAX, op1=nl.minimum, operand1=_HIGHEST_MAX
        )

        # The maximum is written out once for each run, and transposed back to meet the scores.
        repeated = self._by_query_tiles((tiles * queries, runs))
        nisa.tensor_copy(repeated, peak.expand_dim(2).broadcast(2, runs // slots))
        shift = self._transposed(repeated).reshape((runs, tiles, 1, queries)).broadcast(2, run)
        nisa.tensor_tensor(dst=scores, data1=scores, data2=shift, op=nl.subtract)
        weights = self._weight_tiles(tuple(scores.shape))
        nisa.activation(dst=weights, op=nl.exp, data=scores)
        return weights, peak, self._reduce(nl.add, weights)

    def values(self, at: _Batch, weights: Tensor, v: Tensor) -> Tensor:
        """Each window's weighted values, as `[depth, block, slot, tile * query]`."""
        _, run, slots, queries, _ = self._tiling
        sums = self._value_tiles((self._height, ceil_div(self._depth, PARTITIONS), slots, at.rows))
        for tile, chunk in itertools.product(range(at.tiles), split(self._depth, _DEPTH_CHUNK)):
            loaded = self._load(v, at.v_rows[:, tile : tile + 1], chunk, at.masks[:, tile])
            for block, depth in enumerate(split(len(chunk), PARTITIONS), chunk.start // PARTITIONS):
                bank = self._product_banks((len(depth), slots * queries))
                # Each slot has products of its own, so that a NaN stays in its stream.
                for part, dst in zip(
                    self._tiling.parts, chip.column_tiles(bank, queries), strict=True
                ):
                    values = [each[part, as_slice(depth)] for each in loaded]
                    matmul_tiles(dst, values, [weights[part, tile, i, :] for i in range(run)])
                place = sums[: len(depth), block, :, nl.ds(tile * queries, queries)]
                chip.copy_on_scalar_engine(place, bank.reshape((len(depth), slots, queries)))
        return sums

    def accumulate(
        self, state: Tensor, at: _Batch, peak: Tensor, total: Tensor, sums: Tensor
    ) -> None:
        """Adds the windows to `state[tile * query, slot]`, which is laid out like a table's row."""
        depth, shape = self._depth, tuple(peak.shape)
        old_peak, new_peak, decay, weight = (chip.sbuf(nl.float32)(shape) for _ in range(4))
        nisa.memset(dst=old_peak, value=LOWEST_MAX)
        nisa.tensor_copy_predicated(
            old_peak, state[:, :, -1], predicate=at.continues.view(nl.uint32)
        )
        nisa.tensor_tensor(dst=new_peak, data1=old_peak, data2=peak, op=nl.maximum)
        for factor, own in (decay, old_peak), (weight, peak):
            nisa.tensor_tensor(dst=factor, data1=own, data2=new_peak, op=nl.subtract)
            nisa.activation(dst=factor, op=nl.exp, data=factor)
        nisa.tensor_copy(dst=state[:, :, -1], src=new_peak)
        for slot in range(shape[1]):
            own, row = slice(slot, slot + 1), state[:, slot, :-1]
            chip.mask_rows(row, at.continues[:, own])
            nisa.tensor_scalar(dst=row, data=row, op0=nl.multiply, operand0=decay[:, own])
            for block, columns in enumerate([*split(depth, PARTITIONS), range(depth, depth + 1)]):
                is_total = columns.start == depth
                new = (
                    total[:, own]
                    if is_total
                    else self._transposed(sums[: len(columns), block, slot])
                )
                dst = row[:, as_slice(columns)]
                nisa.scalar_tensor_tensor(
                    dst=dst,
                    data=new,
                    op0=nl.multiply,
                    operand0=weight[:, own],
                    op1=nl.add,
                    operand1=dst,
                )


def _copy_on_vector_engine(dst: Tensor, src: Tensor) -> None:
    nisa.tensor_copy(dst=dst, src=src, engine=nisa.engine.vector)


@nki.jit
def flash_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    addresses: Tensor,
    bounds: Tensor,
    layout: tuple[int, ...],
    loops: tuple[int, ...],
    table_rows: int,
    scale: float,
) -> Tensor:
    """Runs the work list's trips.

    Args:
      q: `[trips, cores * batches, min(depth, 128), tiles * blocks * slots * queries]`: each slot's
        queries, transposed in blocks of 128 along their depth, in the dtype of `matmul_dtype`.
      k, v: `[positions of all KV heads of all sequences, depth]`.
      addresses: `int32[trips, cores, 128, batches * (4 * tiles + 2 * slots)]`. A batch has four
        fields with a row for each run: its first row in `k`, that in `v`, where in the run the live
        positions begin, and where they end, which is no earlier. Then it has two with a row for
        each query of each tile: its row of the table, and a mask that is 0 for a fresh start.
      bounds: `int32[1, loops + 1]`: each loop's first trip, and then the number of trips.
      layout: The fields of a `Tiling`.
      loops: The tiles that a trip of each loop takes. The first takes the most.
      table_rows: The rows in each core's table: a multiple of 128.
      scale: What multiplies the scores.

    Returns:
      `float32[cores, table_rows, depth + 2]`. A row has the sum of the weighted values, the sum of
      the weights, and the largest score, to which the weights are relative.
    """
    core, depth, tiling = nl.program_id(0), k.shape[1], Tiling(*layout)
    batches, fields = ceil_div(loops[0], tiling.batch), 4 * tiling.batch + 2 * tiling.slots
    state_shape = tiling.batch * tiling.queries, batches, tiling.slots, depth + 2
    states = full(state_shape, 0.0, depth + 2, in_sbuf=True)
    width = math.gcd(table_rows // PARTITIONS, ROWS_TO_A_RUN) * (depth + 2)
    table = full((table_rows, depth + 2), 0.0, width, in_sbuf=False)

    def entry(of: Tensor, index: nisa.NkiScalar, which: int, columns: int) -> Tensor:
        *_, rows, stride = of.shape
        return Pointer(of, which * rows * stride, stride, index).window(range(rows), range(columns))

    def attend(tiles: int, index: nisa.NkiScalar) -> None:
        softmax, spans = (
            _OnlineSoftmax(tiling, depth, matmul_dtype(q, k, v)),
            split(tiles, tiling.batch),
        )
        listed = chip.load(entry(addresses, index, core, len(spans) * fields))

        def weigh(i: int) -> tuple[_Batch, Tensor, Tensor, Tensor]:
            at = _Batch(listed[:, nl.ds(i * fields, fields)], tiling, len(spans[i]))
            columns = q.shape[3] // tiling.batch * at.tiles
            queries = chip.load(entry(q, index, core * batches + i, columns), softmax.query_tiles)
            queries = queries.reshape((q.shape[2], at.tiles, -1, tiling.slots * tiling.queries))
            return at, *softmax.weights(softmax.scores(at, queries, k, scale))

        # A batch's values are taken after the next one's keys, so DMA never waits for a softmax.
        weighed = [weigh(0)]
        for i in range(len(spans)):
            weighed += [weigh(i + 1)] if i + 1 < len(spans) else []
            at, weights, peak, total = weighed[i]
            state = states[: at.rows, i]
            softmax.accumulate(state, at, peak, total, softmax.values(at, weights, v))
            for slot in range(tiling.slots):
                rows = indexed_rows(table, at.table_rows[:, slot : slot + 1], range(depth + 2))
                dma_copy(dst=rows, src=state[:, slot], oob_mode=nisa.oob_mode.skip)

    limits = chip.load(bounds)
    for i, tiles in enumerate(loops):
        lower, upper = (nisa.scalar_load(limits[:, at : at + 1]) for at in (i, i + 1))
        nl.fori_loop(lower, upper, functools.partial(attend, tiles))

    out = nl.ndarray((nl.num_programs(), *table.shape), nl.float32, nl.shared_hbm)
    dma_copy(dst=out[core], src=table)
    return out
