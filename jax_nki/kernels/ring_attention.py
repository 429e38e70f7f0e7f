"""Kernels for ring attention's result, and for its tangent.

Queries stay where they are, one in each partition, and their sums wait in HBM between visits.
Query heads that share a KV head are adjacent. Tensors have one of two layouts:

- *by depth*, `[heads, depth, tokens]`;
- *by token*, `[heads, 128, tiles * columns]`, where token `128 * i + p` is in row `p`.

Values have a last column of ones, so the product that weighs them also sums the weights.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.dtypes import Tensor
from .lib.hbm import Pointer
from .lib.matmul import matmul_tiles
from .lib.panels import load_panel, panel_shape
from .lib.portable import dma_copy
from .lib.ranges import BANK_COLUMNS, PARTITIONS, as_slice, split
from .ring import Groups, Ring
from .ring_attention_blocks import (
    Mask,
    Pair,
    Share,
    Tiling,
    circulate,
    head_matrix,
    prefetched,
    tiles_of,
)

# The tensor engine transposes this share of the weights, and the scalar engine fetches them from
# PSUM. With DMA taking the rest, neither it nor the scalar engine outlasts the vector engine.
_ENGINE_SHARE = 5 / 16
_LEAST_TOTAL = 1e-30  # A query that attends to any key has weights that sum to about 1 or more.

Panel = list[Tensor]


def _by_token(start: Pointer, like: Tensor, head: int, tokens: range, columns: int) -> Tensor:
    """A window of one head of a tensor that is laid out by token."""
    tiles = tiles_of(tokens)
    span = range(tiles.start * columns, tiles.stop * columns)
    return head_matrix(start, like, head).window(range(PARTITIONS), span)


def _columns(panel: Panel, span: range, origin: int) -> Panel:
    return [tile[:, as_slice(span, origin)] for tile in panel]


class _Step(NamedTuple):
    """One tile of queries and a block of keys, in SBUF. Each list has an entry for each operand."""

    mask: Mask
    head: int
    tile: int
    span: range
    queries: list[Panel]
    keys: list[Panel]
    values: list[Tensor]


class _Sweep(abc.ABC):
    """Takes every query past every key. A subclass says what it sums, in rows of `columns`."""

    def __init__(
        self,
        queries: Sequence[Tensor],
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        tiling: Tiling,
        columns: int,
    ) -> None:
        self._queries, self._keys, self._values = queries, keys, values
        self._tiling, self._columns = tiling, columns
        (heads, self.depth, tokens), dtype = queries[0].shape, queries[0].dtype
        self._share, self._group = Share.of(keys[0].shape[0]), heads // keys[0].shape[0]
        shape = len(self._share.kv_heads) * self._group, PARTITIONS, tokens // PARTITIONS * columns
        self._waiting = nl.ndarray(shape, nl.float32, buffer=nl.private_hbm)

        operands, floats, banks = chip.sbuf(dtype), chip.sbuf(nl.float32), chip.psum(nl.float32)
        width, copies = tiling.key_block, 2 * len(queries)
        squares, strip_tiles = width // PARTITIONS, tiling.strip // PARTITIONS
        self._key_tiles = chip.reserved(copies, panel_shape(self.depth, width), operands)
        self._value_tiles = chip.reserved(
            copies, (PARTITIONS, squares * (self.depth + 1)), operands
        )
        self._query_tiles = chip.reserved(
            copies * 2, panel_shape(self.depth, tiling.strip), operands
        )
        self._sum_tiles = chip.reserved(5, (PARTITIONS, strip_tiles * columns), floats)
        self._score_tiles = chip.reserved(3, (PARTITIONS, width), floats)
        self.weight_tiles = chip.reserved(3, (PARTITIONS, width), operands)
        self._square_tiles = chip.reserved(3, (PARTITIONS, squares, PARTITIONS), operands)
        self._score_banks = chip.reserved(4, (PARTITIONS, BANK_COLUMNS), banks)
        self._product_banks = chip.reserved(2, (PARTITIONS, BANK_COLUMNS), banks)
        self._transpose_banks = chip.reserved(2, chip.TRANSPOSE_BANK, chip.psum(dtype))

    @abc.abstractmethod
    def absorb(self, new: Tensor, old: Tensor | None, step: _Step) -> None:
        """Sets `new` to a tile's sums: the `old` ones, if it has any yet, and this step's."""

    @abc.abstractmethod
    def finish(self, head: int, strip: range, sums: Tensor) -> None:
        """Stores the result, given the whole sums as `[128, tiles, columns]`."""

    def run(self, ring: Ring, bounds: Tensor | None, live: Tensor | None) -> None:
        for hops, here in enumerate(circulate(ring, [*self._keys, *self._values])):
            mask, pairs = Mask(ring, hops, self._tiling, bounds, live), self._tiling.pairs(hops)
            last_pairs = {x.queries: x for x in sorted(pairs, key=mask.may_skip)}
            finishing = [x for x in last_pairs.values() if hops == ring.size - 1]
            in_passing = [x for x in finishing if not mask.may_skip(x)]
            mask.visit(pairs, functools.partial(self._visit, mask, here, in_passing))
        for pair in filter(mask.may_skip, finishing):
            for head, strip in self._strips(self._share.kv_heads, pair):
                self.finish(head, strip, self._load_sums(head, strip))

    def _strips(self, kv_heads: range, pair: Pair) -> Iterator[tuple[int, range]]:
        heads = range(kv_heads.start * self._group, kv_heads.stop * self._group)
        return itertools.product(heads, split(self._share.part(pair.queries), self._tiling.strip))

    def _waiting_sums(self, head: int, strip: range) -> Tensor:
        own = head - self._share.kv_heads.start * self._group
        return _by_token(Pointer(self._waiting), self._waiting, own, strip, self._columns)

    def _load_sums(self, head: int, strip: range) -> Tensor:
        return _in_tiles(chip.load(self._waiting_sums(head, strip), self._sum_tiles), strip)

    def _load_keys(
        self, here: Sequence[Pointer], kv_head: int, span: range
    ) -> tuple[list[Panel], list[Tensor]]:
        keys = [
            load_panel(self._key_tiles, head_matrix(start, like, kv_head), self.depth, span)
            for start, like in zip(here, self._keys, strict=False)
        ]
        windows = (
            _by_token(start, like, kv_head, span, self.depth + 1)
            for start, like in zip(here[len(keys) :], self._values, strict=True)
        )
        return keys, [_in_tiles(chip.load(each, self._value_tiles), span) for each in windows]

    def _loads(self, here: Sequence[Pointer], pair: Pair, is_first: bool) -> Iterator[Any]:
        load_keys = functools.lru_cache(1)(functools.partial(self._load_keys, here))
        for head, strip in self._strips(self._share.kv_heads, pair):
            queries = [
                load_panel(self._query_tiles, head_matrix(Pointer(x), x, head), self.depth, strip)
                for x in self._queries
            ]
            keys, values = load_keys(head // self._group, pair.keys)
            old = None if is_first else self._load_sums(head, strip)
            yield head, strip, queries, keys, values, old

    def _visit(
        self, mask: Mask, here: Sequence[Pointer], finishing: Sequence[Pair], pair: Pair
    ) -> None:
        loads = self._loads(here, pair, is_first=mask.hops == 0 and pair.keys.start == 0)
        for head, strip, queries, keys, values, old in prefetched(loads):
            flat = self._sum_tiles((PARTITIONS, len(tiles_of(strip)) * self._columns))
            new = _in_tiles(flat, strip)
            for i, rows in enumerate(split(strip, PARTITIONS)):
                span = self._tiling.visible(mask.hops, rows, pair.keys) or pair.keys[:PARTITIONS]
                own = [_columns(panel, rows, strip.start) for panel in queries]
                step = _Step(mask, head, rows.start // PARTITIONS, span, own, keys, values)
                self.absorb(new[:, i], None if old is None else old[:, i], step)
            if pair in finishing:
                self.finish(head, strip, new)
            else:
                dma_copy(dst=self._waiting_sums(head, strip), src=flat)

    def products(self, queries: Panel, keys: Panel, span: range) -> Iterator[tuple[range, Tensor]]:
        """Yields parts of `span`, and the queries' products with those keys, in PSUM."""
        for part in split(span, BANK_COLUMNS):
            bank = self._score_banks((PARTITIONS, len(part)))
            matmul_tiles(bank, queries, _columns(keys, part, span.start))
            yield part, bank

    def scores(self, step: _Step, peak: Tensor | None) -> Tensor:
        """The masked scores, before scaling. Each row's maximum goes to `peak`."""
        span = step.span
        scores = self._score_tiles((PARTITIONS, len(span)))
        for part, bank in self.products(step.queries[0], step.keys[0], span):
            dst, is_last = scores[:, as_slice(part, span.start)], part.stop == span.stop
            continues = peak is not None and part.start > span.start
            step.mask.select(dst, bank, step.tile, part, continues, peak if is_last else None)
        return scores

    def weighted(self, *terms: tuple[Tensor, Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Yields some columns, and those of the sum of each `weights @ values`, in PSUM."""
        lhs, rhs = [], []
        for weights, values in terms:
            count = weights.shape[1] // PARTITIONS
            squares = self._square_tiles((PARTITIONS, count, PARTITIONS))
            on_engine = round(_ENGINE_SHARE * count)
            chip.transpose_squares(squares, weights, self._transpose_banks, on_engine)
            lhs += [squares[:, i] for i in range(count)]
            rhs += [values[:, i] for i in range(count)]
        for columns in split(self.depth + 1, BANK_COLUMNS):
            bank = self._product_banks((PARTITIONS, len(columns)))
            matmul_tiles(bank, lhs, _columns(rhs, columns, 0))
            yield as_slice(columns), bank


def _in_tiles(flat: Tensor, tokens: range) -> Tensor:
    count = len(tiles_of(tokens))
    return flat.reshape_dim(1, (count, flat.shape[1] // count))


class _Softmax(_Sweep):
    """The online softmax. A row has the weighted values, the weights' total, and their shift.

    A weight is `exp(scale * score + shift)`, where the shift cancels the largest score so far.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, scale: float) -> None:
        heads, depth, tokens = q.shape
        super().__init__([q], [k], [v], tiling, columns=depth + 2)
        self._scale = scale
        # Finite, and too small to cancel a masked score, so that such a score's weight is zero.
        self._highest_shift = 1e38 * min(scale, 1.0)
        tiles, strip_tiles = tokens // PARTITIONS, tiling.strip // PARTITIONS
        self.out = nl.ndarray((heads, PARTITIONS, tiles * depth), q.dtype, nl.shared_hbm)
        self.statistics = nl.ndarray((heads, PARTITIONS, tiles * 2), nl.float32, nl.shared_hbm)
        self._column_tiles = chip.reserved(8, (PARTITIONS, 1), chip.sbuf(nl.float32))
        self._strip_tiles = chip.reserved(4, (PARTITIONS, strip_tiles * 2), chip.sbuf(nl.float32))
        self._out_tiles = chip.reserved(2, (PARTITIONS, strip_tiles * depth), chip.sbuf(q.dtype))

    def absorb(self, new: Tensor, old: Tensor | None, step: _Step) -> None:
        peak, decay = (self._column_tiles((PARTITIONS, 1)) for _ in range(2))
        scores, shift = self.scores(step, peak), new[:, -1:]
        before = self._highest_shift if old is None else old[:, -1:]
        nisa.tensor_scalar(
            shift,
            peak,
            nl.multiply,
            -self._scale,
            op1=nl.minimum,
            operand1=before,
            engine=nisa.engine.vector,
        )
        weights = self.weight_tiles(tuple(scores.shape))
        nisa.activation(dst=weights, op=nl.exp, data=scores, scale=self._scale, bias=shift)
        if old is not None:
            nisa.activation(dst=decay, op=nl.exp, data=before, scale=-1.0, bias=shift)
        for columns, bank in self.weighted((weights, step.values[0])):
            if old is None:
                nisa.tensor_copy(dst=new[:, columns], src=bank)
            else:
                nisa.scalar_tensor_tensor(
                    new[:, columns], old[:, columns], nl.multiply, decay, nl.add, bank
                )

    def finish(self, head: int, strip: range, sums: Tensor) -> None:
        depth, tiles = self.depth, sums.shape[1]
        inverse, statistics = (self._strip_tiles((PARTITIONS, n * tiles)) for n in (1, 2))
        nisa.tensor_scalar(inverse, sums[:, :, depth], nl.maximum, _LEAST_TOTAL)
        nisa.reciprocal(dst=inverse, data=inverse)
        out = self._out_tiles((PARTITIONS, tiles * depth))
        for i, dst in enumerate(chip.column_tiles(out, depth)):
            nisa.tensor_scalar(dst, sums[:, i, :depth], nl.multiply, inverse[:, i : i + 1])
        nisa.tensor_copy(dst=_in_tiles(statistics, strip), src=sums[:, :, depth:])
        for result, tile, columns in (self.out, out, depth), (self.statistics, statistics, 2):
            dma_copy(dst=_by_token(Pointer(result), result, head, strip, columns), src=tile)


class _Tangent(_Sweep):
    """Sums the tangents of the weighted values, as if the softmax's divisor were constant."""

    def __init__(
        self, operands: Sequence[Sequence[Tensor]], shifts: Tensor, tiling: Tiling, scale: float
    ) -> None:
        queries, keys, values = operands
        heads, depth, tokens = queries[0].shape
        super().__init__(queries, keys, values, tiling, columns=depth + 1)
        self._scale, self._shifts = scale, chip.load(shifts)
        self._tiles = tokens // PARTITIONS
        shape = heads, PARTITIONS, self._tiles * (depth + 1)
        self.out = nl.ndarray(shape, nl.float32, nl.shared_hbm)

    def absorb(self, new: Tensor, old: Tensor | None, step: _Step) -> None:
        (q, dq), (k, dk), (v, dv) = step.queries, step.keys, step.values
        scores = self.scores(step, None)
        shift = self._shifts[:, nl.ds(step.head * self._tiles + step.tile, 1)]
        weights, tangents = (self.weight_tiles(tuple(scores.shape)) for _ in range(2))
        nisa.activation(dst=weights, op=nl.exp, data=scores, scale=self._scale, bias=shift)
        for part, bank in self.products(dq + q, k + dk, step.span):
            at = as_slice(part, step.span.start)
            nisa.scalar_tensor_tensor(
                tangents[:, at], bank, nl.multiply, self._scale, nl.multiply, weights[:, at]
            )
        for columns, bank in self.weighted((tangents, v), (weights, dv)):
            if old is None:
                nisa.tensor_copy(dst=new[:, columns], src=bank)
            else:
                nisa.tensor_tensor(new[:, columns], old[:, columns], bank, nl.add)

    def finish(self, head: int, strip: range, sums: Tensor) -> None:
        dma_copy(dst=_by_token(Pointer(self.out), self.out, head, strip, self.depth + 1), src=sums)


@nki.jit
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    live: Tensor | None,
    tiling: tuple[Any, ...],
    scale: float,
    groups: Groups,
) -> tuple[Tensor, Tensor]:
    """Attention of this rank's queries to every rank's keys, which travel while it computes.

    Args:
      q, k: By depth.
      v: By token, with a last column of ones.
      bounds, live: As for `Mask`.
      tiling: The fields of a `Tiling`.
      scale: What multiplies the scores. It is positive.
      groups: The replica groups.

    Returns:
      By token: the result, and in float32 each query's total of weights and their shift.
    """
    softmax = _Softmax(q, k, v, Tiling(*tiling), scale)
    softmax.run(Ring(groups), bounds, live)
    return softmax.out, softmax.statistics


@nki.jit
def ring_attention_tangent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    shifts: Tensor,
    bounds: Tensor | None,
    live: Tensor | None,
    tiling: tuple[Any, ...],
    scale: float,
    groups: Groups,
) -> Tensor:
    """The sums for the tangent of `ring_attention`, which has the same arguments as far as it can.

    Args:
      dq, dk, dv: The operands' tangents, laid out like them. The last column of `dv` is zeros.
      shifts: `float32[128, heads * tiles]`: the shift that makes each query's weights sum to 1.

    Returns:
      Float32 rows by token. The tangent is the row less its last column times the result.
    """
    tangent = _Tangent([(q, dq), (k, dk), (v, dv)], shifts, Tiling(*tiling), scale)
    tangent.run(Ring(groups), bounds, live)
    return tangent.out
