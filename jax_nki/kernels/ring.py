"""The ring's buffers and hops, and the schedules for gathering and for reducing around it.

AWS's runtime chooses the order of the ranks on each channel. So a kernel never assumes who its
neighbours are, and asks `Ring.source` whose data it holds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import DType, Shape, Tensor
from .lib.hbm import Pointer, combine, copy, nki_operator
from .lib.portable import core_barrier

Groups = tuple[tuple[int, ...], ...]
# Takes a count of hops, a channel and a spare buffer, which it may fill. Returns this rank's
# contribution to the chunk that belongs to the rank `source(hops, channel)`.
Contribution = Callable[[int, int, Tensor], Pointer]


def channel_spans(size: int, channels: int) -> list[range]:
    """Cuts `range(size)` into even parts, one for each channel that has something to carry."""
    count = min(channels, size)
    cuts = [size * channel // count for channel in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


class Ring:
    """One kernel's use of the ring. A list of buffers has one for each channel, from 0."""

    def __init__(self, groups: Groups) -> None:
        self.size = len(groups[0])
        self._group = ncc.ReplicaGroup(groups)
        self._two_cores = nl.num_programs(0) > 1
        self._names = itertools.count()

    def buffer(self, shape: Shape, dtype: DType, in_sbuf: bool = False) -> Tensor:
        """A tensor that collectives may use. In HBM at LNC2, the two cores share it."""
        space = nl.sbuf if in_sbuf else nl.shared_hbm if self._two_cores else nl.private_hbm
        return nl.ndarray(shape, dtype=dtype, buffer=space, name=f"ring_{next(self._names)}")

    def buffers(self, sizes: Sequence[int], dtype: DType) -> list[Tensor]:
        return [self.buffer((1, size), dtype) for size in sizes]

    def buffers_like(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        return [self.buffer(each.shape, each.dtype, each.buffer == nl.sbuf) for each in buffers]

    def source(self, hops: int, channel: int = 0) -> nisa.NkiScalar:
        """The index of the rank whose data is here after `hops` hops, as a `scalar_offset`."""
        return ncc.collective_permute_implicit_current_processing_rank_id(
            iteration_id=hops, replica_group=self._group, channel_id=channel
        )

    def barrier(self, *buffers: Tensor) -> None:
        """Waits until the other core has finished with those of `buffers` that it shares."""
        for buffer in buffers:
            if self._two_cores and buffer.buffer == nl.shared_hbm:
                core_barrier(buffer)

    def hop(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
        self.barrier(*sent, *received)
        ncc.collective_permute_implicit(
            srcs_by_channel=_by_channel(sent),
            dsts_by_channel=_by_channel(received),
            replica_group=self._group,
            channel_ids=list(range(len(sent))),
        )

    def reducing_hop(
        self, first: Sequence[Tensor], second: Sequence[Tensor], received: Sequence[Tensor], op: str
    ) -> None:
        """Sends `op(first, second)`. Only float32 is known to be reduced exactly."""
        self.barrier(*first, *second, *received)
        ncc.collective_permute_implicit_reduce(
            srcs0_by_channel=_by_channel(first),
            srcs1_by_channel=_by_channel(second),
            dsts_by_channel=_by_channel(received),
            replica_group=self._group,
            op=nki_operator(op),
            channel_ids=list(range(len(first))),
        )

    def circulate(self, here: Sequence[Tensor]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yields each count of hops from 0, and the buffers that then hold `source(hops)`'s data.

        The next hop has always been issued, so whatever the caller does with them overlaps it.
        """
        spare: Sequence[Tensor] = self.buffers_like(here)
        for hops in range(self.size):
            if hops + 1 < self.size:
                self.hop(here, spare)
            yield hops, here
            here, spare = spare, here

    def reduce(
        self, sizes: Sequence[int], contribution: Contribution, carried: DType, op: str
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """Yields for each channel this rank's contribution to its own chunk, and all the others'.

        A chunk starts at its owner's successor, and each rank on the way to the owner reduces its
        contribution into it. Partial results travel in the dtype `carried`. The ring itself
        reduces only float32, so other dtypes are reduced by an engine between plain hops.
        """
        own, next_own, received, spare = (self.buffers(sizes, carried) for _ in range(4))
        for hops in range(1, self.size):
            reduces_on_chip = hops > 1 and carried != nl.float32
            for channel, (buffer, size) in enumerate(zip(own, sizes, strict=True)):
                part = contribution(hops, channel, buffer)
                if reduces_on_chip:
                    combine(Pointer(buffer), part, Pointer(received[channel]), size, op)
                elif part.tensor is not buffer:
                    copy(Pointer(buffer), part, size)
            if hops == 1 or reduces_on_chip:
                self.hop(own, spare)
            else:
                self.reducing_hop(own, received, spare, op)
            own, next_own, received, spare = next_own, own, spare, received
        for channel, buffer in enumerate(own):
            part = contribution(0, channel, buffer)
            if part.tensor is buffer:
                self.barrier(buffer)
            yield part, Pointer(received[channel])


def _by_channel(buffers: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[buffer] for buffer in buffers]
