"""The bytes that XLA moves between ranks for a collective, and the answers to rank queries."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nki.backends.cpu.memory_plan import aligned
from jax_nki.backends.world import World, ring_order
from jax_nki.ir.transfers import CollectivePattern, RankQuery, Route


class Payload(NamedTuple):
    """One transfer, as XLA sees it."""

    route: Route
    sent: int

    @property
    def received(self) -> int:
        gathers = self.route.pattern is CollectivePattern.GATHER
        return self.sent * len(self.route.groups[0]) if gathers else self.sent


class Exchange(NamedTuple):
    """The transfers of one collective. Their payloads lie side by side in an outbox or an inbox.

    Attributes:
      receive: If set, this is a call of the host instead, and no other rank takes part. The
        function is given the outbox, which then comes back as the inbox.
    """

    payloads: tuple[Payload, ...]
    receive: Callable[[jax.Array], None] | None = None

    @property
    def outbox_offsets(self) -> list[int]:
        """Where each payload starts, and then where the last one ends."""
        return _offsets(payload.sent for payload in self.payloads)

    @property
    def inbox_offsets(self) -> list[int]:
        return _offsets(payload.received for payload in self.payloads)

    def move(
        self, inbox_bytes: int, world: World, ring_seed: int | None, outbox: jax.Array
    ) -> jax.Array:
        """This rank's inbox. Every rank of the world must call it."""
        ends = [*self.inbox_offsets[1:-1], inbox_bytes]
        parts = []
        for payload, at, start, end in zip(
            self.payloads, self.outbox_offsets, self.inbox_offsets, ends, strict=False
        ):
            arrival = outbox[at : at + payload.sent]
            if self.receive is None:
                arrival = _deliver(arrival, payload.route, world, ring_seed)
            else:  # It is typed like the inboxes that other ranks fill.
                arrival += (0 * own_rank(world)).astype(np.uint8)
            parts.append(lax.pad(arrival, np.uint8(0), [(0, end - start - payload.received, 0)]))
        return jnp.concatenate(parts)

    def participants(self, world: World) -> list[int]:
        """A label for each rank, shared by the ranks that must arrive together."""
        labels = np.arange(count_ranks(world))
        for groups in {payload.route.groups for payload in self.payloads if self.receive is None}:
            for group in world.manual_groups(groups):
                joined = labels[list(group)]
                labels[np.isin(labels, joined)] = joined.min()
        return list(labels.tolist())


def answers(query: RankQuery, world: World, ring_seed: int | None) -> list[int]:
    """Returns what a rank query gives on each rank."""
    if query.groups is None:
        return list(world.groups(world.manual)[0])
    by_rank = {}
    for group in world.manual_groups(query.groups):
        order = ring_order(len(group), query.channel, ring_seed)
        for place, member in enumerate(order):
            by_rank[group[member]] = order[(place - query.hops) % len(order)]
    return [by_rank[rank] for rank in range(count_ranks(world))]


def count_ranks(world: World) -> int:
    """How many ranks there are along the manual axes."""
    return len(world.groups(world.manual)[0])


def own_rank(world: World) -> jax.Array:
    return lax.axis_index(world.manual) if world.manual else jnp.int32(0)


def _offsets(sizes: Iterable[int]) -> list[int]:
    *others, last = sizes
    return [0, *itertools.accumulate([*map(aligned, others), last])]


def _deliver(payload: jax.Array, route: Route, world: World, ring_seed: int | None) -> jax.Array:
    if count_ranks(world) == 1:
        return payload
    axes, groups = world.manual, world.manual_groups(route.groups)
    if route.pattern is CollectivePattern.GATHER:
        return lax.all_gather(payload, axes, axis_index_groups=groups, tiled=True)
    if route.pattern is CollectivePattern.SCATTER:
        return lax.all_to_all(payload, axes, 0, 0, axis_index_groups=groups, tiled=True)
    if route.pattern is CollectivePattern.PAIRS:
        return lax.ppermute(payload, axes, groups)
    hops: list[tuple[int, int]] = []
    for group in groups:
        ranks = [group[member] for member in ring_order(len(group), route.channel, ring_seed)]
        hops += itertools.pairwise([*ranks, ranks[0]])
    return lax.ppermute(payload, axes, hops)
