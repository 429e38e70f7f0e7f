"""NKI's enumerations, under AWS's names."""

import enum


class NkiEnum(enum.Enum):
    """Equals the member of the same name in AWS's package, which a kernel may have kept."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, enum.Enum) and type(other).__name__ == type(self).__name__:
            return other._name_ == self._name_
        return NotImplemented

    __hash__ = enum.Enum.__hash__


class MemoryRegion(NkiEnum):
    """Where a tensor lives."""

    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


SBUF, PSUM, PRIVATE_HBM, SHARED_HBM = MemoryRegion
ON_CHIP = (SBUF, PSUM)
HBM = (SHARED_HBM, PRIVATE_HBM)


class InputRegion(enum.Enum):
    """The `buffer` of a kernel's input, which is in shared HBM.

    AWS's library compares it with `nl.shared_hbm`, and its tutorials with `nl.hbm`. It equals both.
    """

    shared_hbm = "shared_hbm"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, enum.Enum) and other._name_ in ("shared_hbm", "private_hbm")

    __hash__ = enum.Enum.__hash__


RegionLike = MemoryRegion | InputRegion


class engine(NkiEnum):
    """The unit that runs an instruction."""

    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(NkiEnum):
    """What an instruction does to its engine's accumulators."""

    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(NkiEnum):
    """What generates a DMA's descriptors."""

    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(NkiEnum):
    """Whether a DMA faults on a run-time index that is out of range, or skips it."""

    error = 0
    skip = 1


class matmul_perf_mode(NkiEnum):
    """Whether a matmul contracts two fp8 rows a partition."""

    none = "none"
    double_row = "double_row"


class dma_engine(NkiEnum):
    """What carries data between the two cores."""

    dma = 1
    gpsimd_dma = 2


class nc_version(enum.IntEnum):
    """The NeuronCore's generation."""

    gen2 = 2
    gen3 = 3
    gen4 = 4
