"""The kernel for ring attention's three gradients.

Keys and values go round the ring again, and the weights are recomputed. A rank's gradients for the
visitors follow them a hop behind, and the ring adds them up on the way to their owner. So the pass
takes `2 (ranks - 1)` hops. Every tensor but the statistics is `[heads, depth, tokens]`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.dtypes import Tensor
from .lib.hbm import Pointer, combine, copy
from .lib.matmul import matmul_tiles
from .lib.panels import load_panel, panel_shape, panel_tiles, store_panel
from .lib.ranges import BANK_COLUMNS, PARTITIONS, as_slice, split
from .ring import Groups, Ring
from .ring_attention_blocks import (
    Mask,
    Pair,
    Panel,
    Share,
    Tiling,
    circulate,
    head_matrix,
    one_ahead,
    panel_columns,
    tiles_of,
)


class _Sums:
    """A float32 gradient in HBM, shaped as `like`. A span counts as zeros until it is stored."""

    def __init__(self, start: Pointer, like: Tensor, allocate: chip.Allocator) -> None:
        self._start, self._like, self._allocate = start, like, allocate
        self._stored: set[tuple[int, range]] = set()

    def load(self, head: int, span: range) -> Panel:
        depth = self._like.shape[1]
        if (head, span) in self._stored:
            matrix = head_matrix(self._start, self._like, head)
            return load_panel(self._allocate, matrix, depth, span)
        nisa.memset(dst=(zeros := self._allocate(panel_shape(depth, len(span)))), value=0.0)
        return panel_tiles(zeros, depth)

    def store(self, head: int, span: range, panel: Panel) -> None:
        store_panel(head_matrix(self._start, self._like, head), panel, span)
        self._stored.add((head, span))

    def materialize(self, head: int, span: range) -> None:
        """Stores the zeros that a span counts as, in case nothing else does."""
        if span and (head, span) not in self._stored:
            self.store(head, span, self.load(head, span))


class _Keys(NamedTuple):
    """A span of one KV head in SBUF. `rows` is `k` as `[128, tiles, depth]`."""

    span: range
    k: Panel
    v: Panel
    rows: Tensor
    dk: Panel
    dv: Panel


class _Queries(NamedTuple):
    """A strip of one query head in SBUF, with the result's cotangent `do`."""

    head: int
    strip: range
    q: Panel
    do: Panel
    q_rows: Tensor
    do_rows: Tensor
    dq: Panel


class _Backward:
    """The steps that add one pair's terms to the gradients, and the buffers that pairs share."""

    def __init__(
        self, q: Tensor, k: Tensor, do: Tensor, statistics: Tensor, tiling: Tiling, scale: float
    ) -> None:
        self._q, self._k, self._do, self._tiling, self._scale = q, k, do, tiling, scale
        (heads, depth, _), kv_heads = q.shape, k.shape[0]
        self._depth, self.share = depth, Share.of(heads, kv_heads)
        self._statistics = chip.load(statistics).reshape((PARTITIONS, heads, -1, 2))

        operands, floats, banks = chip.sbuf(q.dtype), chip.sbuf(nl.float32), chip.psum(nl.float32)
        block, strip, width = tiling.key_block, tiling.strip, min(tiling.key_block, BANK_COLUMNS)
        self._key_tiles = chip.reserved(4, panel_shape(depth, block), operands)
        self._key_rows = chip.reserved(2, (PARTITIONS, block // PARTITIONS, depth), operands)
        self._key_sums = chip.reserved(4, panel_shape(depth, block), floats)
        self._query_tiles = chip.reserved(6, panel_shape(depth, strip), operands)
        self._query_rows = chip.reserved(6, (PARTITIONS, strip // PARTITIONS, depth), operands)
        self._query_sums = chip.reserved(3, panel_shape(depth, strip), floats)
        self._score_tiles = chip.reserved(3, (PARTITIONS, width), floats)
        self._weight_tiles = chip.reserved(4, (PARTITIONS, strip // PARTITIONS, width), operands)
        self._square_tiles = chip.reserved(2, (PARTITIONS, width // PARTITIONS, strip), operands)
        self._score_banks = chip.reserved(5, (PARTITIONS, BANK_COLUMNS), banks)
        self._product_banks = chip.reserved(2, (PARTITIONS, BANK_COLUMNS), banks)
        self._transpose_banks = chip.reserved(1, chip.TRANSPOSE_BANK, chip.psum(q.dtype))

    def query_sums(self, start: Pointer) -> _Sums:
        return _Sums(start, self._q, self._query_sums)

    def key_sums(self, buffer: Tensor) -> list[_Sums]:
        """The gradients of keys and of values, one after the other in `buffer`."""
        return [_Sums(Pointer(buffer, at), self._k, self._key_sums) for at in (0, self._k.size)]

    def strips(self, queries: range) -> list[tuple[int, range]]:
        """Each of this core's heads, with each strip of a block."""
        return list(itertools.product(self.share.heads, split(queries, self._tiling.strip)))

    def add_pairs(
        self,
        mask: Mask,
        pairs: Sequence[Pair],
        here: Sequence[Pointer],
        dq: _Sums,
        dkv: Sequence[_Sums],
    ) -> None:
        """Adds the terms of some pairs of this rank's queries and the keys and values `here`."""
        visit = functools.partial(self._visit, mask, here, dq, dkv)
        certain, skippable = mask.partition(pairs)
        for pair in certain:
            visit(pair)
        for pair in skippable:
            for head, strip in self.strips(pair.queries):
                dq.materialize(head, strip)
            for sums, kv_head in itertools.product(dkv, self.share.kv_heads):
                sums.materialize(kv_head, self.share.part(pair.keys))
        for pair in skippable:
            mask.if_live(pair, functools.partial(visit, pair))

    def _visit(
        self, mask: Mask, here: Sequence[Pointer], dq: _Sums, dkv: Sequence[_Sums], pair: Pair
    ) -> None:
        span, group = self.share.part(pair.keys), self.share.group

        @functools.lru_cache(1)
        def load_keys(kv_head: int) -> _Keys:
            k, v = (self._load(self._key_tiles, x, self._k, kv_head, span) for x in here)
            dk, dv = (sums.load(kv_head, span) for sums in dkv)
            return _Keys(span, k, v, self._rows(k, self._key_rows), dk, dv)

        def load_strip(head: int, strip: range) -> tuple[_Keys, _Queries]:
            sources = self._q, self._do
            q, do = (self._load(self._query_tiles, Pointer(x), x, head, strip) for x in sources)
            rows = self._rows(q, self._query_rows), self._rows(do, self._query_rows)
            return load_keys(head // group), _Queries(
                head, strip, q, do, *rows, dq.load(head, strip)
            )

        strips = self.strips(pair.queries) if span else []
        for keys, queries in one_ahead(itertools.starmap(load_strip, strips)):
            for part in split(span, BANK_COLUMNS):
                self._add_terms(mask, queries, keys, part)
            dq.store(queries.head, queries.strip, queries.dq)
            kv_head, member = divmod(queries.head, group)
            if member == group - 1 and queries.strip.stop == pair.queries.stop:
                for sums, panel in zip(dkv, (keys.dk, keys.dv), strict=True):
                    sums.store(kv_head, span, panel)

    def _load(
        self, allocate: chip.Allocator, start: Pointer, like: Tensor, head: int, span: range
    ) -> Panel:
        return load_panel(allocate, head_matrix(start, like, head), self._depth, span)

    def _rows(self, panel: Panel, allocate: chip.Allocator) -> Tensor:
        """A panel's tokens, one in each partition: `[128, tiles, depth]`."""
        rows = allocate((PARTITIONS, panel[0].shape[1] // PARTITIONS, self._depth))
        for tile, depth in zip(panel, split(self._depth, PARTITIONS), strict=True):
            dst, squares = rows[:, :, as_slice(depth)], chip.column_tiles(tile)
            chip.transpose(dst, squares, self._transpose_banks, chip.copy_on_scalar_engine)
        return rows

    def _product(self, lhs: Panel, rows: slice, rhs: Panel, columns: slice) -> Tensor:
        bank = self._score_banks((PARTITIONS, columns.stop - columns.start))
        matmul_tiles(bank, panel_columns(lhs, rows), panel_columns(rhs, columns))
        return bank

    def _add_terms(self, mask: Mask, queries: _Queries, keys: _Keys, part: range) -> None:
        """Adds the terms of a strip of queries and a bank's width of keys."""
        strip, columns = queries.strip, as_slice(part, keys.span.start)
        tiles = split(strip, PARTITIONS)
        seen = [i for i, x in enumerate(tiles) if self._tiling.visible(mask.hops, x, part)]
        if not seen:
            return
        shape = PARTITIONS, len(tiles), len(part)
        weights, score_cts = self._weight_tiles(shape), self._weight_tiles(shape)
        transposed = self._square_tiles((PARTITIONS, len(part) // PARTITIONS, len(strip)))
        for i in seen:
            rows, tile = as_slice(tiles[i], strip.start), tiles_of(strip)[i]
            shift, mean = chip.column_tiles(self._statistics[:, queries.head, tile], 1)
            scores = bank = self._product(queries.q, rows, keys.k, columns)
            if not mask.keeps_all(part):
                mask.select(scores := self._score_tiles(tuple(bank.shape)), bank, tile, part)
            nisa.activation(weights[:, i], nl.exp, scores, bias=shift, scale=self._scale)
            weight_cts = self._product(queries.do, rows, keys.v, columns)
            nisa.scalar_tensor_tensor(
                score_cts[:, i], weight_cts, nl.subtract, mean, nl.multiply, weights[:, i]
            )
            chip.transpose_squares(transposed[:, :, rows], score_cts[:, i], self._transpose_banks)

        for sums, lhs, rhs, scale in (
            (keys.dv, queries.do_rows, weights, 1.0),
            (keys.dk, queries.q_rows, score_cts, self._scale),
        ):
            self._accumulate(sums, columns, [(lhs[:, i], rhs[:, i]) for i in seen], scale)
        first = columns.start // PARTITIONS
        for rows in map(as_slice, split(range(seen[0] * PARTITIONS, len(strip)), BANK_COLUMNS)):
            squares = range(transposed.shape[1])
            factors = [(keys.rows[:, first + j], transposed[:, j, rows]) for j in squares]
            self._accumulate(queries.dq, rows, factors, self._scale)

    def _accumulate(
        self, sums: Panel, columns: slice, factors: Sequence[tuple[Tensor, Tensor]], scale: float
    ) -> None:
        """Adds `scale` times the sum of each `lhs.T @ rhs` to some columns of a panel."""
        lhs, rhs = zip(*factors, strict=True)
        for tile, depth in zip(sums, split(self._depth, PARTITIONS), strict=True):
            dst = tile[:, columns]
            bank = self._product_banks(tuple(dst.shape))
            matmul_tiles(bank, [each[:, as_slice(depth)] for each in lhs], rhs)
            nisa.scalar_tensor_tensor(dst, bank, nl.multiply, scale, nl.add, dst)


def _rounded_sum(like: Tensor, terms: Sequence[Pointer]) -> Tensor:
    """A result like `like`, that is the sum of one or two float32 terms."""
    out = nl.ndarray(like.shape, like.dtype, nl.shared_hbm)
    if len(terms) == 1:
        copy(Pointer(out), terms[0], like.size)
    else:
        combine(Pointer(out), terms[0], terms[1], like.size, "add")
    return out


@nki.jit
def ring_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    do: Tensor,
    statistics: Tensor,
    bounds: Tensor | None,
    live: Tensor | None,
    tiling: tuple[Any, ...],
    scale: float,
    groups: Groups,
) -> tuple[Tensor, Tensor, Tensor]:
    """The cotangents of `q`, `k` and `v`, given `do`, that of the result of `ring_attention`.

    Args:
      statistics: `float32[128, heads * tiles * 2]`. For each query, the shift that makes its
        weights sum to 1, and the product of its result and `do`.
      bounds, live, tiling, scale, groups: As for `ring_attention`.
    """
    ring, cut = Ring(groups), Tiling(*tiling)
    backward = _Backward(q, k, do, statistics, cut, scale)
    # Cores that split the keys both have terms for every query, so each sums its own.
    copies = nl.num_programs(0) if backward.share.splits_blocks else 1
    query_buffer = ring.buffer((copies, q.size), nl.float32)
    key_buffer = ring.buffer((1, 2 * k.size), nl.float32)
    dq = backward.query_sums(Pointer(query_buffer, nl.program_id(0) % copies * q.size))
    own_sums, visitors = backward.key_sums(key_buffer), circulate(ring, [k, v])

    # Some of this rank's own pairs overlap the first hop, and the rest overlap the last.
    own, own_mask = next(visitors), Mask(ring, 0, cut, bounds, live)
    early = [pair for pair in cut.pairs(0) if cut.hides_hop(pair)]
    late = [pair for pair in cut.pairs(0) if pair not in early]
    backward.add_pairs(own_mask, early, own, dq, own_sums)

    def contribution(hops: int, _: int, buffer: Tensor) -> Pointer:
        if hops == 0:
            backward.add_pairs(own_mask, late, own, dq, own_sums)
            return Pointer(key_buffer)
        mask = Mask(ring, hops, cut, bounds, live)
        backward.add_pairs(mask, cut.pairs(hops), next(visitors), dq, backward.key_sums(buffer))
        return Pointer(buffer)

    terms: Sequence[Pointer]
    if ring.size == 1:
        terms = [contribution(0, 0, key_buffer)]
    else:
        (terms,) = ring.reduce([2 * k.size], contribution, nl.float32, "add")
    for block in split(cut.padded, cut.query_block):  # A core may have had no keys.
        for head, strip in backward.strips(block):
            dq.materialize(head, strip)
    ring.barrier(query_buffer, key_buffer)
    return (
        _rounded_sum(q, [Pointer(query_buffer, i * q.size) for i in range(copies)]),
        _rounded_sum(k, terms),
        _rounded_sum(v, [term.advanced(k.size) for term in terms]),
    )
