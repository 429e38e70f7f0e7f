"""Takes every query of a rank past every key of the ring, for kernels that sum a row for a query.

Queries stay where they are, one in each partition, and their sums wait in HBM between visits.
Query heads that share a KV head are adjacent. Tensors have one of two layouts:

- *by depth*, `[heads, depth, tokens]`;
- *by token*, `[heads, 128, tiles * columns]`, where token `128 * i + p` is in row `p`.

Values have one more column than their depth. With ones there, the product that weighs them also
sums the weights.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.dtypes import Tensor
from .lib.hbm import Pointer
from .lib.matmul import matmul_tiles
from .lib.panels import load_panel, panel_shape
from .lib.portable import dma_copy
from .lib.ranges import BANK_COLUMNS, PARTITIONS, as_slice, split
from .ring import Ring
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


def token_window(start: Pointer, like: Tensor, head: int, tokens: range, columns: int) -> Tensor:
    """Some tokens of one head of a tensor that is laid out by token."""
    tiles = tiles_of(tokens)
    span = range(tiles.start * columns, tiles.stop * columns)
    return head_matrix(start, like, head).window(range(PARTITIONS), span)


def in_tiles(flat: Tensor, tokens: range) -> Tensor:
    """Views a `token_window` in SBUF as `[128, tiles, columns]`."""
    count = len(tiles_of(tokens))
    return flat.reshape_dim(1, (count, flat.shape[1] // count))


class Step(NamedTuple):
    """One tile of queries and a `span` of keys, in SBUF.

    Attributes:
      queries, keys: A panel of each operand.
      old, new: The tile's sums before this step, if it has any, and where to put those after it.
    """

    mask: Mask
    head: int
    tile: int
    span: range
    queries: list[Panel]
    keys: list[Panel]
    old: Tensor | None
    new: Tensor


class _Strip(NamedTuple):
    """A strip of one head's queries, with their sums so far and a block of keys, in SBUF."""

    head: int
    tokens: range
    queries: list[Panel]
    keys: list[Panel]
    values: list[Tensor]
    sums: Tensor | None


class Sweep(abc.ABC):
    """A subclass says how to weigh each of `values`. A query's row of sums has `columns`."""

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
        (heads, depth, tokens), dtype = queries[0].shape, queries[0].dtype
        self.depth, self._share = depth, Share.of(heads, keys[0].shape[0])
        shape = len(self._share.heads), PARTITIONS, tokens // PARTITIONS * columns
        self._waiting = nl.ndarray(shape, nl.float32, buffer=nl.private_hbm)

        operands, floats, banks = chip.sbuf(dtype), chip.sbuf(nl.float32), chip.psum(nl.float32)
        width, strip, count = tiling.key_block, tiling.strip, len(values)
        squares = width // PARTITIONS
        self._key_tiles = chip.reserved(2 * count, panel_shape(depth, width), operands)
        self._value_tiles = chip.reserved(2 * count, (PARTITIONS, squares * (depth + 1)), operands)
        self._query_tiles = chip.reserved(3 * count, panel_shape(depth, strip), operands)
        self._sum_tiles = chip.reserved(5, (PARTITIONS, strip // PARTITIONS * columns), floats)
        self._score_tiles = chip.reserved(3, (PARTITIONS, width), floats)
        self.weight_tiles = chip.reserved(3 * count, (PARTITIONS, width), operands)
        self._square_tiles = chip.reserved(3 * count, (PARTITIONS, squares, PARTITIONS), operands)
        # Enough scores wait in PSUM to keep the vector engine busy while values are multiplied.
        self._score_banks = chip.reserved(5, (PARTITIONS, BANK_COLUMNS), banks)
        self._product_banks = chip.reserved(1, (PARTITIONS, BANK_COLUMNS), banks)
        self._transpose_banks = chip.reserved(2, chip.TRANSPOSE_BANK, chip.psum(dtype))

    @abc.abstractmethod
    def weigh(self, step: Step) -> tuple[Sequence[Tensor], Tensor | float]:
        """Returns the weights for each of the values, and what multiplies the old sums."""

    @abc.abstractmethod
    def finish(self, head: int, strip: range, sums: Tensor) -> None:
        """Stores the result, given the whole sums as `[128, tiles, columns]`."""

    def run(self, ring: Ring, bounds: Tensor | None, live: Tensor | None) -> None:
        for hops, here in enumerate(circulate(ring, [*self._keys, *self._values])):
            mask, pairs = Mask(ring, hops, self._tiling, bounds, live), self._tiling.pairs(hops)
            certain, skippable = mask.partition(pairs)
            last_visits = {pair.queries: pair for pair in certain + skippable}.values()
            finishing = [pair for pair in last_visits if hops == ring.size - 1]
            for pair in certain:
                self._visit(mask, here, pair, finishes=pair in finishing)
            for pair in skippable:
                mask.if_live(pair, functools.partial(self._visit, mask, here, pair))
        for pair in finishing:
            for head, strip in self._strips(pair) if pair in skippable else ():
                self.finish(head, strip, self._load_sums(head, strip))

    def _strips(self, pair: Pair) -> list[tuple[int, range]]:
        strips = split(self._share.part(pair.queries), self._tiling.strip)
        return [(head, strip) for head in self._share.heads for strip in strips]

    def _waiting_sums(self, head: int, strip: range) -> Tensor:
        own = head - self._share.heads.start
        return token_window(Pointer(self._waiting), self._waiting, own, strip, self._columns)

    def _load_sums(self, head: int, strip: range) -> Tensor:
        return in_tiles(chip.load(self._waiting_sums(head, strip), self._sum_tiles), strip)

    def _load_keys(
        self, here: Sequence[Pointer], span: range, kv_head: int
    ) -> tuple[list[Panel], list[Tensor]]:
        keys = [
            load_panel(self._key_tiles, head_matrix(start, like, kv_head), self.depth, span)
            for start, like in zip(here, self._keys, strict=False)
        ]
        windows = (
            token_window(start, like, kv_head, span, self.depth + 1)
            for start, like in zip(here[len(keys) :], self._values, strict=True)
        )
        return keys, [in_tiles(chip.load(each, self._value_tiles), span) for each in windows]

    def _load_strips(self, mask: Mask, here: Sequence[Pointer], pair: Pair) -> Iterator[_Strip]:
        load_keys = functools.lru_cache(1)(functools.partial(self._load_keys, here, pair.keys))
        for head, strip in self._strips(pair):
            queries = [
                load_panel(self._query_tiles, head_matrix(Pointer(x), x, head), self.depth, strip)
                for x in self._queries
            ]
            keys, values = load_keys(head // self._share.group)
            sums = None if mask.is_first(pair) else self._load_sums(head, strip)
            yield _Strip(head, strip, queries, keys, values, sums)

    def _visit(
        self, mask: Mask, here: Sequence[Pointer], pair: Pair, finishes: bool = False
    ) -> None:
        for strip in one_ahead(self._load_strips(mask, here, pair)):
            flat = self._sum_tiles((PARTITIONS, len(tiles_of(strip.tokens)) * self._columns))
            sums = in_tiles(flat, strip.tokens)
            for step in self._steps(mask, pair, strip, sums):
                weights, decay = self.weigh(step)
                self._add_values(step, [*map(self._transposed, weights)], strip.values, decay)
            if finishes:
                self.finish(strip.head, strip.tokens, sums)
            else:
                dma_copy(dst=self._waiting_sums(strip.head, strip.tokens), src=flat)

    def _steps(self, mask: Mask, pair: Pair, strip: _Strip, sums: Tensor) -> Iterator[Step]:
        for i, rows in enumerate(split(strip.tokens, PARTITIONS)):
            span = self._tiling.visible(mask.hops, rows, pair.keys) or pair.keys[:PARTITIONS]
            queries = [panel_columns(x, as_slice(rows, strip.tokens.start)) for x in strip.queries]
            old, tile = None if strip.sums is None else strip.sums[:, i], tiles_of(rows).start
            yield Step(mask, strip.head, tile, span, queries, strip.keys, old, sums[:, i])

    def products(self, queries: Panel, keys: Panel, span: range) -> Iterator[tuple[range, Tensor]]:
        """Yields parts of `span`, and the queries' products with those keys, in PSUM."""
        for part in split(span, BANK_COLUMNS):
            bank = self._score_banks((PARTITIONS, len(part)))
            matmul_tiles(bank, queries, panel_columns(keys, as_slice(part, span.start)))
            yield part, bank

    def scores(self, step: Step, peak: Tensor | None = None) -> Tensor:
        """The masked scores, before scaling. Each row's maximum goes to `peak`."""
        span = step.span
        scores = self._score_tiles((PARTITIONS, len(span)))
        for part, bank in self.products(step.queries[0], step.keys[0], span):
            dst, is_last = scores[:, as_slice(part, span.start)], part.stop == span.stop
            continues = peak is not None and part.start > span.start
            step.mask.select(dst, bank, step.tile, part, continues, peak if is_last else None)
        return scores

    def _transposed(self, weights: Tensor) -> Tensor:
        count = weights.shape[1] // PARTITIONS
        squares = self._square_tiles((PARTITIONS, count, PARTITIONS))
        # DMA is the slower way, and has the loads too. Leaving this many to the tensor and scalar
        # engines makes DMA and the scalar engine about as busy as the vector engine.
        chip.transpose_squares(squares, weights, self._transpose_banks, on_engine=count // 4 + 2)
        return squares

    def _add_values(
        self, step: Step, squares: Sequence[Tensor], values: Sequence[Tensor], decay: Tensor | float
    ) -> None:
        tiles = range(squares[0].shape[1])
        lhs, rhs = ([x[:, i] for x in each for i in tiles] for each in (squares, values))
        for columns in map(as_slice, split(self.depth + 1, BANK_COLUMNS)):
            bank = self._product_banks((PARTITIONS, columns.stop - columns.start))
            matmul_tiles(bank, lhs, panel_columns(rhs, columns))
            if step.old is None:
                nisa.tensor_copy(dst=step.new[:, columns], src=bank)
            else:
                new, old = step.new[:, columns], step.old[:, columns]
                nisa.scalar_tensor_tensor(new, old, nl.multiply, decay, nl.add, bank)
