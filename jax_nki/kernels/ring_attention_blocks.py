"""What ring attention's kernels share: the keys' journey, the order of the work, and the masks.

Tokens are padded to whole tiles of 128. A rank's queries and keys are cut into *blocks*, and after
each hop every *pair* of a query block and a key block is visited. A rank's keys are sorted so that
each query attends to one run of them, which makes any mask two bounds for each query.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import Tensor
from .lib.hbm import Pointer, copy, load_entry
from .lib.ranges import BANK_COLUMNS, PARTITIONS, ceil_div, core_share, split
from .lib.sbuf import reserved, sbuf
from .ring import Ring

Panel = list[Tensor]
_Item = TypeVar("_Item")
_LOWEST_FLOAT32 = -3.4028234663852886e38  # What `range_select` fills with.


class Pair(NamedTuple):
    """A block of queries and one of keys. `number` is their column in the table of live pairs."""

    number: int
    queries: range
    keys: range


class Tiling(NamedTuple):
    """How the work is cut up. The blocks and the strip are whole tiles.

    Attributes:
      tokens: A rank's tokens, before padding.
      strip: How many queries are in SBUF together.
      is_triangular: Whether no query attends to a later key of its own rank.
    """

    tokens: int
    query_block: int
    key_block: int
    strip: int
    is_triangular: bool

    @property
    def padded(self) -> int:
        return ceil_div(self.tokens, PARTITIONS) * PARTITIONS

    def pairs(self, hops: int) -> list[Pair]:
        """The pairs to visit after `hops` hops, without those known to be wholly masked."""
        blocks = itertools.product(
            split(self.padded, self.query_block), split(self.padded, self.key_block)
        )
        pairs = [Pair(number, *each) for number, each in enumerate(blocks)]
        return [x for x in pairs if self.visible(hops, x.queries, x.keys)]

    def visible(self, hops: int, queries: range, keys: range) -> range:
        """Those of `keys` that are not known to be masked for all of `queries`."""
        is_cut = self.is_triangular and hops == 0
        return range(keys.start, min(keys.stop, queries.stop)) if is_cut else keys

    def hides_hop(self, pair: Pair) -> bool:
        """Whether a pair is never skipped, so that the next hop has some work to overlap.

        These join the last queries to the first keys, which a causal mask is likeliest to keep.
        """
        return pair.queries.stop == self.padded and 2 * pair.keys.start < self.padded


class Share(NamedTuple):
    """This core's work: some of the KV heads, or if those do not divide, part of every block.

    Attributes:
      group: How many query heads share a KV head.
    """

    kv_heads: range
    group: int
    splits_blocks: bool

    @classmethod
    def of(cls, heads: int, kv_heads: int) -> Share:
        splits_blocks = kv_heads % nl.num_programs(0) > 0
        own = range(kv_heads) if splits_blocks else core_share(kv_heads)
        return cls(own, heads // kv_heads, splits_blocks)

    @property
    def heads(self) -> range:
        return range(self.kv_heads.start * self.group, self.kv_heads.stop * self.group)

    def part(self, block: range) -> range:
        if not self.splits_blocks:
            return block
        tiles = core_share(len(block) // PARTITIONS)
        return block[tiles.start * PARTITIONS : tiles.stop * PARTITIONS]


def panel_columns(panel: Panel, columns: slice) -> Panel:
    return [tile[:, columns] for tile in panel]


def tiles_of(tokens: range) -> range:
    """The numbers of the tiles that hold these tokens."""
    return range(tokens.start // PARTITIONS, tokens.stop // PARTITIONS)


def head_matrix(start: Pointer, like: Tensor, head: int) -> Pointer:
    """Points to one matrix of a tensor that begins at `start`, and has the shape of `like`."""
    _, rows, columns = like.shape
    return start._replace(stride=columns).advanced(head * rows * columns)


def circulate(ring: Ring, tensors: Sequence[Tensor]) -> Iterator[list[Pointer]]:
    """Yields where `tensors` are after each count of hops, with the next hop already issued."""
    own = [Pointer(each) for each in tensors]
    if ring.size == 1:
        yield own
        return
    *offsets, size = itertools.accumulate((each.size for each in tensors), initial=0)
    message = ring.buffer((1, size), tensors[0].dtype)
    for start, offset in zip(own, offsets, strict=True):
        copy(Pointer(message, offset), start, start.tensor.size)
    for hops, (here,) in ring.circulate([message]):
        yield [Pointer(here, offset) for offset in offsets] if hops else own


def one_ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Yields each item once the next has been made, which pipelines their making and their use."""
    waiting = list(itertools.islice(items, 1))
    for item in items:
        yield waiting.pop()
        waiting.append(item)
    yield from waiting


class Mask:
    """Which keys each query attends to, of those that are here after some hops.

    Args:
      bounds: `float32[ranks, 128, tiles * 2]`: for each query, where its run of that rank's keys
        starts and stops. With None, it attends to them all.
      live: `int32[ranks, 1, pairs]`: 0 for a pair that is wholly masked. With None, no pair is
        skipped at run time.
    """

    def __init__(
        self, ring: Ring, hops: int, tiling: Tiling, bounds: Tensor | None, live: Tensor | None
    ) -> None:
        self.hops, self._tiling, self._is_given = hops, tiling, bounds is not None
        rank = ring.source(hops) if self._is_given and ring.size > 1 else None
        self._live = None if live is None else load_entry(live, rank)
        if bounds is None:
            self._bounds = sbuf(nl.float32)((PARTITIONS, 2))
            nisa.memset(dst=self._bounds[:, :1], value=0.0)
            nisa.memset(dst=self._bounds[:, 1:], value=float(tiling.tokens))
        else:
            self._bounds = load_entry(bounds, rank)
        if not _has_range_select():
            shape = PARTITIONS, min(BANK_COLUMNS, tiling.key_block)
            self._indices = reserved(2, shape, sbuf(nl.float32))
            self._predicates = reserved(2, shape, sbuf(nl.uint8))

    def is_first(self, pair: Pair) -> bool:
        """Whether this is the first visit to a block of queries, in the order of `pairs`."""
        return self.hops == 0 and pair.keys.start == 0

    def partition(self, pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
        """The pairs that are always visited, and those to visit afterwards with `if_live`."""
        certain = [
            pair
            for pair in pairs
            if self._live is None or self.is_first(pair) or self._tiling.hides_hop(pair)
        ]
        return certain, [pair for pair in pairs if pair not in certain]

    def if_live(self, pair: Pair, visit: Callable[[], None]) -> None:
        assert self._live is not None
        nl.if_else(nisa.scalar_load(self._live[:, pair.number : pair.number + 1]), visit)

    def keeps_all(self, keys: range) -> bool:
        return not self._is_given and keys.stop <= self._tiling.tokens

    def select(
        self,
        dst: Tensor,
        scores: Tensor,
        tile: int,
        keys: range,
        continues: bool = False,
        peak: Tensor | None = None,
    ) -> None:
        """Copies one tile of queries' scores for `keys`, with the lowest float32 where masked.

        The vector engine keeps each row's maximum. It `continues` from the last call's, and is
        written to `peak`.
        """
        at = 2 * tile if self._is_given else 0
        start, stop = self._bounds[:, at : at + 1], self._bounds[:, at + 1 : at + 2]
        command = nisa.reduce_cmd.reduce if continues else nisa.reduce_cmd.reset_reduce
        reduction = {"reduce_cmd": command, "reduce_res": peak, "reduce_op": nl.maximum}
        if _has_range_select():
            nisa.range_select(
                dst,
                scores,
                nl.greater_equal,
                nl.less,
                start,
                stop,
                range_start=keys.start,
                **reduction,
            )
            return
        indices, is_kept = self._indices(tuple(dst.shape)), self._predicates(tuple(dst.shape))
        nisa.iota(dst=indices, pattern=[[1, len(keys)]], offset=keys.start, channel_multiplier=0)
        nisa.tensor_scalar(is_kept, indices, nl.greater_equal, start)
        nisa.scalar_tensor_tensor(is_kept, indices, nl.less, stop, nl.multiply, is_kept)
        nisa.select_reduce(dst, is_kept, scores, _LOWEST_FLOAT32, **reduction)


def _has_range_select() -> bool:
    return bool(nisa.get_nc_version() != nisa.nc_version.gen2)
