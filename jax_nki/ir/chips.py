"""The Trainium generations, from AWS's architecture guides."""

import dataclasses
from typing import NamedTuple

CHIPS_PER_NODE = 16
PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
PSUM_BYTES = PSUM_BANKS * PSUM_BANK_BYTES
STATIONARY_COLUMNS = 128
MOVING_COLUMNS = 512
SATURATING_BYTES = 2048  # A shorter contiguous piece takes a DMA engine as long as this many.


@dataclasses.dataclass(frozen=True)
class Chip:
    """One generation. Sizes are per partition, and rates per NeuronCore."""

    name: str
    generation: int
    sbuf_bytes: int
    hbm_bytes: int  # Of the whole chip.
    cores_per_node: int
    tensor_hertz: float
    vector_hertz: float
    scalar_hertz: float
    gpsimd_hertz: float
    dma_bytes_per_second: float
    link_bytes_per_second: float  # One of the chip's four NeuronLinks.

    @property
    def usable_sbuf_bytes(self) -> int:
        """The bytes of a partition that a kernel can count on: all but about 16 KiB."""
        return self.sbuf_bytes - (16 << 10) - 8


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("trn1", 2, 192 << 10, 32 << 30, 32, 2.8e9, 1.12e9, 1.4e9, 1.4e9, 272e9, 96e9),
        Chip("trn2", 3, 224 << 10, 96 << 30, 128, 2.4e9, 0.96e9, 1.2e9, 1.2e9, 368e9, 256e9),
        Chip("trn3", 4, 256 << 10, 144 << 30, 128, 2.4e9, 1.2e9, 1.2e9, 1.2e9, 528e9, 512e9),
    )
}


NKI_VERSIONS = ("0.7", "0.8")


class Target(NamedTuple):
    """A chip, and how many of its cores make one device (the LNC degree).

    `nki_version` is the newest release of NKI whose features generated kernels may use.
    """

    chip: Chip
    lnc: int
    nki_version: str = NKI_VERSIONS[-1]

    @property
    def has_nki_08(self) -> bool:
        """Whether kernels may use what came with NKI 0.8, such as `nl.if_else` and `nki.lnc`."""
        return self.nki_version != "0.7"

    def ring_channels(self, group_size: int) -> int:
        """How many channels a ring of this many ranks may use."""
        ranks_per_node = self.chip.cores_per_node // self.lnc
        return 4 if group_size % ranks_per_node == 0 else 2

    def are_linked(self, a: int, b: int) -> bool:
        """Whether two ranks are known to be on one chip, or on chips that a link joins.

        A node's chips form a torus, but AWS does not say how they are numbered, so only those with
        consecutive numbers in a row of four count as neighbours. On trn3 a switch joins them all.
        """
        ranks_per_chip = self.chip.cores_per_node // CHIPS_PER_NODE // self.lnc
        first, second = sorted((a // ranks_per_chip, b // ranks_per_chip))
        if self.chip.generation >= 4:
            return first // CHIPS_PER_NODE == second // CHIPS_PER_NODE
        return first // 4 == second // 4 and second - first != 2

    def __str__(self) -> str:
        return f"{self.chip.name} at LNC{self.lnc}"


def partition_alignment(rows: int) -> int:
    """An engine's operand of this many partitions must start at a multiple of the result."""
    return 32 if rows <= 32 else 64 if rows <= 64 else PARTITIONS
