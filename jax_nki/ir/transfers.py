"""A collective, as the movements of data between ranks that it consists of."""

import enum
from typing import NamedTuple

from jax_nki.ir.operators import Operator
from jax_nki.ir.values import Groups, View


class CollectivePattern(enum.Enum):
    RING = enum.auto()  # From the predecessor in the group, on one channel.
    PAIRS = enum.auto()  # From source to target; the "groups" are those pairs.
    GATHER = enum.auto()  # Every member's payload, in group order.
    SCATTER = enum.auto()  # This member's share of every member's payload, in group order.


class Route(NamedTuple):
    """Who sends to whom."""

    pattern: CollectivePattern
    groups: Groups
    channel: int = 0


class RankQuery(NamedTuple):
    """Asks whose data is here after `hops` hops of a ring, or with no `groups`, for this rank."""

    groups: Groups | None = None
    channel: int = 0
    hops: int = 0


class Counts(NamedTuple):
    """The run-time lengths and places of the segments that a `_v` collective moves."""

    metadata: View
    reports_received: bool
    places_received: bool


class Transfer(NamedTuple):
    """One payload sent and one received.

    The payload is the one source, or `combine` of the two. What arrives is written to `dst` in
    order, or with `fold`, what arrives from each member is reduced into it. With `counts`,
    each segment travels in a slot of fixed size, after its length.
    """

    route: Route
    sources: tuple[View, ...]
    dst: View
    combine: Operator | None = None
    fold: Operator | None = None
    counts: Counts | None = None

    @property
    def slot_bytes(self) -> int:
        """Room for a length and the longest segment that could be sent, in whole words."""
        return 8 + -(-min(self.sources[0].nbytes, self.dst.nbytes) // 8) * 8

    @property
    def payload_bytes(self) -> int:
        if self.counts is None:
            return self.sources[0].nbytes
        slots = len(self.route.groups[0]) if self.route.pattern is CollectivePattern.SCATTER else 1
        return slots * self.slot_bytes

    @property
    def sent_bytes(self) -> int:
        """What one rank sends, if the pattern is carried out on a ring; with `counts`, at most."""
        ranks, nbytes = len(self.route.groups[0]), self.sources[0].nbytes
        if self.route.pattern is CollectivePattern.SCATTER:
            return nbytes * (ranks - 1) // ranks
        if self.route.pattern is CollectivePattern.GATHER:
            # An all-reduce is a reduce-scatter and an all-gather of the shares.
            return nbytes * (ranks - 1) * (2 if self.fold else ranks) // ranks
        return nbytes if ranks > 1 else 0
