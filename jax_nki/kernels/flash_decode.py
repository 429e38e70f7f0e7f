"""Attention of single queries over tiles of a KV cache, with an online softmax.

A *stream* is up to 128 queries that share a length, with the few adjacent KV heads that they use.
The work list deals tiles of the streams' live positions to the cores, several for each trip of one
dynamic loop. Each core keeps a softmax in progress for every stream, and returns it unfinished.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .streaming import (
    PARTITIONS,
    Span,
    Transposer,
    as_matrix,
    block_count,
    column_blocks,
    copy_on_scalar_engine,
    fill_columns,
    itemsize,
    keep_rows,
    load_count,
    load_entry,
    matmul_dtype,
    rotating,
    spans,
)

# The most elements of a position that are on chip at once, over all of a stream's KV heads.
POSITION_ELEMENTS = 2048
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


class _Softmaxes:
    """For each query: the largest score so far, the sum of the weights, and the weighted values."""

    def __init__(self, queries: int, streams: int, depth: int, is_resident: bool) -> None:
        self.peaks = _Table.full((queries, streams, 1), _FIRST_PEAK, is_resident)
        self.sums = _Table.full((queries, streams, 1), 0.0, is_resident)
        self.values = _Table.full((queries, streams, depth), 0.0, is_resident)

    def weigh(self, stream: Any, scores: Any, weights: Any) -> Any:
        """Turns `scores[query, position]` into weights. Returns the decay of the earlier ones."""
        old, peak, shift, decay, added, total = (
            nl.ndarray((scores.shape[0], 1), nl.float32, buffer=nl.sbuf) for _ in range(6)
        )
        nisa.tensor_reduce(dst=peak, op=nl.maximum, data=scores, axis=1)
        nisa.tensor_tensor(dst=peak, data1=peak, data2=self.peaks.read(old, stream), op=nl.maximum)
        self.peaks.write(peak, stream)
        nisa.tensor_scalar(dst=shift, data=peak, op0=nl.multiply, operand0=-1.0)
        nisa.activation(dst=decay, op=nl.exp, data=old, bias=shift)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=scores,
            bias=shift,
            reduce_op=nl.add,
            reduce_res=added,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        _decay_and_add(self.sums.read(total, stream), decay, added)
        self.sums.write(total, stream)
        return decay


def _decay_and_add(total: Any, decay: Any, added: Any) -> None:
    nisa.scalar_tensor_tensor(
        dst=total, data=total, op0=nl.multiply, operand0=decay, op1=nl.add, operand1=added
    )


class _Trip:
    """The loop body's buffers, which its tiles take turns with. They fill 7 banks of PSUM."""

    def __init__(self, cache_shape: tuple[int, ...], heads: int, queries: int, dtype: Any) -> None:
        _, self._length, self._depth = cache_shape
        self._heads, self._queries = heads, queries
        self._groups = spans(queries, queries // heads)
        self._height = height = min(self._length, PARTITIONS)
        width = min(self._depth, POSITION_ELEMENTS)
        self._chunks = spans(self._depth, width)
        blocks, rows = block_count(width), min(width, PARTITIONS)

        self._transposer = Transposer(dtype, use_vector_engine=False)
        self._cache_tiles = rotating(4, (height, heads * width), dtype)
        self._key_tiles = rotating(2, (rows, heads * blocks, height), dtype)
        self._query_tiles = rotating(2, (rows, blocks * queries), dtype)
        self._score_tiles = rotating(2, (height, queries), nl.float32)
        self._weight_tiles = rotating(2, (queries, height), dtype)
        self._turned_weight_tiles = rotating(2, (height, 1, queries), dtype)
        self._product_tiles = rotating(2, (rows, queries), nl.float32)
        self._value_tiles = rotating(2, (queries, width), nl.float32)
        self._score_banks = rotating(1, (height, queries), nl.float32, nl.psum)
        self._turned_score_banks = rotating(2, (queries, height), nl.float32, nl.psum)
        self._product_banks = rotating(1, (rows, queries), nl.float32, nl.psum)
        self._turned_product_banks = rotating(1, (queries, rows), nl.float32, nl.psum)

    def _load(self, cache: Any, row: Any, chunk: Span, mask: Any) -> list[Any]:
        """One tile of each KV head, as `[position, depth]`; zero where there is a mask of 0."""
        heads, depth = self._heads, self._depth
        tile = next(self._cache_tiles)[:, : heads * chunk.size]
        pattern = [[depth, self._height], [self._length * depth, heads], [1, chunk.size]]
        nisa.dma_copy(
            dst=tile.reshape((self._height, heads, chunk.size)),
            src=as_matrix(cache).ap(pattern, offset=chunk.start, scalar_offset=row),
        )
        if mask is not None:
            keep_rows(tile, mask)
        return [tile[:, span.slice] for span in spans(tile.shape[1], chunk.size)]

    def scores(self, q: _Table, stream: Any, k: Any, row: Any, mask: Any, scale: float) -> Any:
        """The scaled and masked scores of one tile, as `[query, position]` in PSUM."""
        # Later chips transpose bit for bit, so NaN in a dead key stays in its own score.
        key_mask = mask if nisa.get_nc_version() == nisa.nc_version.gen2 else None
        products = next(self._score_banks)
        for chunk in self._chunks:
            blocks = spans(chunk.size, PARTITIONS)
            queries = next(self._query_tiles)[:, : len(blocks) * self._queries]
            q.read(queries, stream, chunk.start // PARTITIONS * self._queries)
            queries = queries.reshape((queries.shape[0], len(blocks), self._queries))
            keys, heads = next(self._key_tiles), self._load(k, row, chunk, key_mask)
            self._transposer.transpose(keys, [each for h in heads for each in column_blocks(h)])
            for head, group in enumerate(self._groups):
                for i, block in enumerate(blocks):
                    nisa.nc_matmul(
                        dst=products[:, group.slice],
                        stationary=keys[: block.size, head * len(blocks) + i, :],
                        moving=queries[: block.size, i, group.slice],
                        accumulate=chunk.start > 0 or i > 0,
                    )
        scores, turned = next(self._score_tiles), next(self._turned_score_banks)
        nisa.activation(dst=scores, op=nl.copy, data=products, scale=scale)
        live = mask.view(nl.uint32)[: self._height, :].broadcast(1, self._queries)
        nisa.tensor_copy_predicated(
            dst=scores, src=_MASKED_SCORE, predicate=live, reverse_pred=True
        )
        nisa.nc_transpose(dst=turned, data=scores)
        return turned

    def absorb(
        self, state: _Softmaxes, stream: Any, scores: Any, v: Any, row: Any, mask: Any
    ) -> None:
        """Takes one tile's scores and values into its stream's softmax."""
        weights, by_position = next(self._weight_tiles), next(self._turned_weight_tiles)
        decay = state.weigh(stream, scores, weights)
        self._transposer.transpose(by_position, [weights])
        for chunk in self._chunks:
            heads = self._load(v, row, chunk, mask)
            total = state.values.read(next(self._value_tiles)[:, : chunk.size], stream, chunk.start)
            for block in spans(chunk.size, PARTITIONS):
                products = next(self._product_banks)[: block.size, :]
                for values, group in zip(heads, self._groups, strict=True):
                    nisa.nc_matmul(
                        dst=products[:, group.slice],
                        stationary=values[:, block.slice],
                        moving=by_position[:, 0, group.slice],
                        accumulate=False,
                    )
                staged = next(self._product_tiles)[: block.size, :]
                copy_on_scalar_engine(staged, products)
                turned = next(self._turned_product_banks)[:, : block.size]
                nisa.nc_transpose(dst=turned, data=staged)
                _decay_and_add(total[:, block.slice], decay, turned)
            state.values.write(total, stream, chunk.start)


def _live_masks(bounds: Any, positions: Any) -> Any:
    """`int32[position, tile]`: -1 from each tile's lower bound to its upper, and 0 outside."""
    shape = (PARTITIONS, bounds.shape[1] // 2)
    begun, ended, masks = (nl.ndarray(shape, nl.int32, buffer=nl.sbuf) for _ in range(3))
    nisa.tensor_scalar(dst=begun, data=bounds[:, : shape[1]], op0=nl.less_equal, operand0=positions)
    nisa.tensor_scalar(dst=ended, data=bounds[:, shape[1] :], op0=nl.less_equal, operand0=positions)
    nisa.tensor_tensor(dst=masks, data1=ended, data2=begun, op=nl.subtract)
    return masks


@nki.jit
def flash_decode(
    q: Any, k: Any, v: Any, places: Any, bounds: Any, count: Any, heads: int, scale: float
) -> Any:
    """Runs `count` trips of the work list, with `slots` tiles for each core in a trip.

    Args:
      q: `[min(depth, 128), streams, blocks * queries]`: the queries, transposed in blocks of 128
        along their depth, in the dtype that `matmul_dtype` gives. Each KV head has an equal share.
      k, v: `[KV heads of all sequences, length, depth]`. A tile is `min(length, 128)` positions.
      places: `int32[trips, cores, 3 * slots]`: each tile's stream, and its first row in `k` and in
        `v`, counted over their first two dimensions.
      bounds: `int32[trips, cores, 2 * slots]`: where each tile's live positions begin, and then
        where they end, which is no earlier.
      count: `int32[1, 1]`.
      heads: The KV heads in a stream. More than one must fit `POSITION_ELEMENTS`.
      scale: What multiplies the scores.

    Returns:
      The largest scores and the sums of the weights, `float32[cores, queries, streams, 1]`, and the
      sums of the weighted values, `float32[cores, queries, streams, depth]`.
    """
    core, depth, dtype = nl.program_id(0), k.shape[2], matmul_dtype(q, k, v)
    _, streams, q_columns = q.shape
    queries = q_columns // block_count(depth)
    is_resident = streams * (4 * (depth + 2) + itemsize(dtype) * q_columns) <= _RESIDENT_BYTES
    q_table = _Table(nl.load(q) if is_resident else q)
    state = _Softmaxes(queries, streams, depth, is_resident)
    positions = nl.ndarray((PARTITIONS, 1), nl.float32, buffer=nl.sbuf)
    nisa.iota(dst=positions, pattern=[[0, 1]], channel_multiplier=1)

    def attend(index: Any) -> None:
        trip = _Trip(k.shape, heads, queries, dtype)
        own_places = load_entry(places, index, row=core)
        masks = _live_masks(load_entry(bounds, index, row=core, partitions=PARTITIONS), positions)
        for slot in range(masks.shape[1]):
            stream, k_row, v_row = (own_places[:, i : i + 1] for i in range(3 * slot, 3 * slot + 3))
            mask = masks[:, slot : slot + 1]
            scores = trip.scores(q_table, stream, k, k_row, mask, scale)
            trip.absorb(state, stream, scores, v, v_row, mask)

    nl.fori_loop(0, load_count(count), attend)

    results = []
    for table in (state.peaks, state.sums, state.values):
        out = nl.ndarray((nl.num_programs(), *table.storage.shape), nl.float32, nl.shared_hbm)
        nisa.dma_copy(dst=out[core], src=table.storage)
        results.append(out)
    return tuple(results)
