"""Attention of single queries over tiles of a KV cache, with an online softmax.

A *stream* is up to 128 queries that share a KV head. The work list deals tiles of the streams' live
positions to the cores, many for each trip of one dynamic loop. Each core keeps a softmax in
progress for every stream, and returns it unfinished.

Each partition gathers a *run* of adjacent positions, long enough for DMA's full rate. A run with
nothing live is given a row outside the cache, which DMA skips. That only saves the transfer: what
is not live is masked, whatever the skip left there.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .streaming import (
    BANK_COLUMNS,
    PARTITIONS,
    Span,
    Transposer,
    as_matrix,
    block_count,
    column_blocks,
    counting,
    fill_columns,
    itemsize,
    keep_rows,
    load_count,
    load_entry,
    matmul_dtype,
    rotating,
    spans,
)

_DEPTH_CHUNK = 2048
_RESIDENT_BYTES = 80 << 10

# Finite, because trn1 transposes by multiplying. A masked score lies far below the first peak, so
# that its weight is zero even in a tile with nothing live.
_FIRST_PEAK, _MASKED_SCORE = -1e38, -2e38


class _Table:
    """`[rows, streams, columns]`, in SBUF or HBM, indexed by a stream chosen at run time."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self._copy = nisa.tensor_copy if storage.buffer == nl.sbuf else nisa.dma_copy

    @classmethod
    def full(cls, shape: tuple[int, int, int], value: float, is_resident: bool) -> _Table:
        storage = nl.ndarray(shape, nl.float32, buffer=nl.sbuf if is_resident else nl.private_hbm)
        if is_resident:
            nisa.memset(dst=storage, value=value)
        else:
            fill_columns(as_matrix(storage), Span(0, shape[2]), value)
        return cls(storage)

    def _entry(self, stream: Any, start: int, size: int) -> Any:
        rows, streams, columns = self.storage.shape
        pattern = [[streams * columns, rows], [1, size]]
        return self.storage.ap(pattern, offset=start, scalar_offset=stream, indirect_dim=1)

    def read(self, tile: Any, stream: Any, start: int = 0) -> Any:
        self._copy(dst=tile, src=self._entry(stream, start, tile.shape[1]))
        return tile

    def write(self, tile: Any, stream: Any, start: int = 0) -> None:
        self._copy(dst=self._entry(stream, start, tile.shape[1]), src=tile)


class _Places:
    """Where one trip's tiles lie.

    Attributes:
      masks: `int32[run, tile, position in the run]`: -1 where it is live, and otherwise 0.
      k_rows, v_rows: `int32[run, tile]`: the run's first row, or one past the cache's last.
    """

    def __init__(self, entry: Any, run: int, k: Any, v: Any) -> None:
        runs, slots = entry.shape[0], entry.shape[1] // 4
        k_first, v_first, *bounds = (entry[:, span.slice] for span in spans(4 * slots, slots))
        shape = (runs, slots, run)
        positions, begun, ended, self.masks = (_integers(shape) for _ in range(4))
        nisa.iota(dst=positions, pattern=[[0, slots], [1, run]], channel_multiplier=run)
        for passed, bound in zip((begun, ended), bounds, strict=True):
            bound = bound.reshape((runs, slots, 1)).broadcast(2, run)
            nisa.tensor_tensor(dst=passed, data1=bound, data2=positions, op=nl.less_equal)
        nisa.tensor_tensor(dst=self.masks, data1=ended, data2=begun, op=nl.subtract)

        is_needed = _integers((runs, slots))
        nisa.tensor_reduce(dst=is_needed, op=nl.minimum, data=self.masks, axis=2)
        rows = []
        for first, cache in (k_first, k), (v_first, v):
            inside, chosen = _integers(first.shape), counting(first.shape, cache.shape[0], step=0)
            nisa.tensor_tensor(dst=inside, data1=first, data2=positions[:, :, 0], op=nl.add)
            nisa.tensor_copy_predicated(dst=chosen, src=inside, predicate=is_needed.view(nl.uint32))
            rows.append(chosen)
        self.k_rows, self.v_rows = rows


def _integers(shape: tuple[int, ...]) -> Any:
    return nl.ndarray(shape, nl.int32, buffer=nl.sbuf)


class _Trip:
    """The steps of the loop body, and the buffers that its tiles take turns with.

    Scores and weights are `[run, position in the run, query]`. The buffers fill all of PSUM.
    """

    def __init__(self, runs: int, run: int, queries: int, depth: int, dtype: Any) -> None:
        self._shape, self._depth = (runs, run, queries), depth
        width = min(depth, _DEPTH_CHUNK)
        self._chunks = spans(depth, width)
        blocks, rows = block_count(width), min(width, PARTITIONS)
        copies = 4 if run * width * itemsize(dtype) <= 4096 else 2

        self._ones = nl.ndarray((runs, 1), nl.float32, buffer=nl.sbuf)
        nisa.memset(dst=self._ones, value=1.0)
        self._transposer = Transposer(dtype, use_vector_engine=False)
        self._cache_tiles = rotating(3 * copies, (runs, run * width), dtype)
        self._key_tiles = rotating(2, (rows, run * blocks, runs), dtype)
        self._query_tiles = rotating(copies, (rows, blocks * queries), dtype)
        self._score_tiles = rotating(4, self._shape, nl.float32)
        self._weight_tiles = rotating(4, self._shape, dtype)
        self._by_run_tiles = rotating(8, (runs, queries), nl.float32)
        self._by_query_tiles = rotating(4, (queries, runs), nl.float32)
        self._total_tiles = rotating(2, (queries, min(depth + 1, BANK_COLUMNS)), nl.float32)
        self._score_banks = rotating(2, self._shape, nl.float32, nl.psum)
        self._by_query_banks = rotating(1, (queries, runs), nl.float32, nl.psum)
        self._by_run_banks = rotating(1, (runs, queries), nl.float32, nl.psum)
        self._product_banks = rotating(2, (queries, BANK_COLUMNS), nl.float32, nl.psum)

    def _load(self, cache: Any, rows: Any, chunk: Span, mask: Any) -> list[Any]:
        """A `[run, depth]` for each position in a run; zero where there is a mask of 0."""
        runs, run, _ = self._shape
        tile = next(self._cache_tiles)[:, : run * chunk.size]
        pattern = [[self._depth, runs], [1, run * chunk.size]]
        nisa.dma_copy(
            dst=tile,
            src=cache.ap(pattern, offset=chunk.start, vector_offset=rows),
            oob_mode=nisa.oob_mode.skip,
        )
        positions = [tile[:, span.slice] for span in spans(tile.shape[1], chunk.size)]
        for i, position in enumerate(positions if mask is not None else ()):
            keep_rows(position, mask[:, i : i + 1])
        return positions

    def scores(self, q: _Table, stream: Any, k: Any, rows: Any, mask: Any, scale: float) -> Any:
        """The scaled and masked scores of one tile."""
        runs, run, count = self._shape
        # Later chips transpose bit for bit, so NaN in a dead key stays in its own score.
        key_mask = mask if nisa.get_nc_version() == nisa.nc_version.gen2 else None
        products = next(self._score_banks)
        for chunk in self._chunks:
            blocks = spans(chunk.size, PARTITIONS)
            queries = next(self._query_tiles)[:, : len(blocks) * count]
            q.read(queries, stream, chunk.start // PARTITIONS * count)
            queries = queries.reshape((queries.shape[0], len(blocks), count))
            keys, loaded = next(self._key_tiles), self._load(k, rows, chunk, key_mask)
            self._transposer.transpose(keys, [x for each in loaded for x in column_blocks(each)])
            for position in range(run):
                for i, block in enumerate(blocks):
                    nisa.nc_matmul(
                        dst=products[:, position, :],
                        stationary=keys[: block.size, position * len(blocks) + i, :],
                        moving=queries[: block.size, i, :],
                        accumulate=chunk.start > 0 or i > 0,
                    )
        scores = next(self._score_tiles)
        nisa.activation(dst=scores, op=nl.copy, data=products, scale=scale)
        live = mask.view(nl.uint32).reshape((runs, run, 1)).broadcast(2, count)
        nisa.tensor_copy_predicated(
            dst=scores, src=_MASKED_SCORE, predicate=live, reverse_pred=True
        )
        return scores

    def _over_positions(self, op: Any, tile: Any) -> Any:
        """Reduces each run of scores or weights to `[run, query]`."""
        runs, run, count = self._shape
        by_query = tile.ap([[run * count, runs], [1, count], [count, run]])
        reduced = next(self._by_run_tiles)
        nisa.tensor_reduce(dst=reduced, op=op, data=by_query, axis=2)
        return reduced

    def weigh(self, peaks: _Table, stream: Any, scores: Any) -> tuple[Any, Any]:
        """Raises the stream's peaks. Returns the tile's weights, and the decay of earlier ones."""
        runs, run, count = self._shape
        old, peak, decay = (nl.ndarray((count, 1), nl.float32, buffer=nl.sbuf) for _ in range(3))
        by_query, by_run = next(self._by_query_banks), next(self._by_run_banks)
        nisa.nc_transpose(dst=by_query, data=self._over_positions(nl.maximum, scores))
        nisa.tensor_reduce(dst=peak, op=nl.maximum, data=by_query, axis=1)

        # The new peak is written out once for each run, and transposed back to meet the scores.
        repeated = next(self._by_query_tiles)
        peaks.read(old, stream)
        nisa.tensor_scalar(repeated, peak.broadcast(1, runs), op0=nl.maximum, operand0=old)
        peaks.write(repeated[:, :1], stream)
        nisa.activation(dst=decay, op=nl.exp, data=repeated[:, :1], bias=old, scale=-1.0)
        nisa.nc_transpose(dst=by_run, data=repeated)
        shift = by_run.reshape((runs, 1, count)).broadcast(1, run)
        nisa.tensor_tensor(dst=scores, data1=scores, data2=shift, op=nl.subtract)
        weights = next(self._weight_tiles)
        nisa.activation(dst=weights, op=nl.exp, data=scores)
        return weights, decay

    def absorb(
        self, totals: _Table, stream: Any, weights: Any, decay: Any, v: Any, rows: Any, mask: Any
    ) -> None:
        """Decays a stream's totals, and adds a tile's weighted values, then its weights."""
        for piece in spans(self._depth + 1, BANK_COLUMNS):
            added = next(self._product_banks)[:, : piece.size]
            if width := min(piece.size, self._depth - piece.start):
                chunk, first = divmod(piece.start, _DEPTH_CHUNK)
                if not first:
                    loaded = self._load(v, rows, self._chunks[chunk], mask)
                for i, values in enumerate(loaded):
                    moving = values[:, first : first + width]
                    nisa.nc_matmul(added[:, :width], weights[:, i, :], moving, accumulate=i > 0)
            if width < piece.size:
                sums = self._over_positions(nl.add, weights)
                nisa.nc_matmul(added[:, width:], sums, self._ones, accumulate=False)
            total = totals.read(next(self._total_tiles)[:, : piece.size], stream, piece.start)
            nisa.scalar_tensor_tensor(
                dst=total, data=total, op0=nl.multiply, operand0=decay, op1=nl.add, operand1=added
            )
            totals.write(total, stream, piece.start)


@nki.jit
def flash_decode(
    q: Any, k: Any, v: Any, owners: Any, places: Any, count: Any, runs: int, run: int, scale: float
) -> Any:
    """Runs `count` trips of the work list, with `slots` tiles for each core in a trip.

    Args:
      q: `[min(depth, 128), streams, blocks * queries]`: the queries, transposed in blocks of 128
        along their depth, in the dtype that `matmul_dtype` gives.
      k, v: `[positions of all KV heads of all sequences, depth]`.
      owners: `int32[trips, cores, slots]`: each tile's stream.
      places: `int32[trips, cores, 4 * slots]`: the tiles' first rows in `k`; those in `v`; where in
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
    queries = q_columns // block_count(depth)
    is_resident = streams * (4 * (depth + 2) + itemsize(dtype) * q_columns) <= _RESIDENT_BYTES
    q_table = _Table(nl.load(q) if is_resident else q)
    peaks = _Table.full((queries, streams, 1), _FIRST_PEAK, is_resident)
    totals = _Table.full((queries, streams, depth + 1), 0.0, is_resident)

    def attend(index: Any) -> None:
        trip = _Trip(runs, run, queries, depth, dtype)
        own = load_entry(owners, index, row=core)
        at = _Places(load_entry(places, index, row=core, partitions=runs), run, k, v)
        for slot in range(own.shape[1]):
            stream, k_rows, v_rows = (x[:, slot : slot + 1] for x in (own, at.k_rows, at.v_rows))
            mask = at.masks[:, slot, :]
            scores = trip.scores(q_table, stream, k, k_rows, mask, scale)
            weights, decay = trip.weigh(peaks, stream, scores)
            trip.absorb(totals, stream, weights, decay, v, v_rows, mask)

    nl.fori_loop(0, load_count(count), attend)

    results = []
    for table in (peaks, totals):
        out = nl.ndarray((nl.num_programs(), *table.storage.shape), nl.float32, nl.shared_hbm)
        nisa.dma_copy(dst=out[core], src=table.storage)
        results.append(out)
    return tuple(results)
