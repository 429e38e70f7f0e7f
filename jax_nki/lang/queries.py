"""What a kernel can ask about the chip and the core that it is being recorded for."""

from jax_nki.ir import chips
from jax_nki.ir.enums import nc_version
from jax_nki.ir.instructions.reductions import BN_STATS_COLUMNS
from jax_nki.lang.recorder import current, is_recording


def _chip() -> chips.Chip:
    # Kernel libraries read these sizes at import, before any target is known.
    return current().target.chip if is_recording() else chips.CHIPS["trn2"]


class TileSize:
    """The limits on tiles. `fmax` counts float32 elements in one partition."""

    pmax = chips.PARTITIONS
    psum_fmax = psum_bank_fmax = chips.PSUM_BANK_BYTES // 4
    psum_bank_fmax_bytes = chips.PSUM_BANK_BYTES
    psum_num_banks = chips.PSUM_BANKS
    gemm_stationary_fmax = chips.STATIONARY_COLUMNS
    gemm_moving_fmax = chips.MOVING_COLUMNS
    bn_stats_fmax = BN_STATS_COLUMNS
    psum_min_align = 4
    sbuf_min_align = 4

    @property
    def sbuf_size_bytes(self) -> int:
        return _chip().sbuf_bytes * chips.PARTITIONS

    @property
    def sbuf_fmax_bytes(self) -> int:
        """The bytes of a partition that a kernel can count on: all but about 16 KiB."""
        return _chip().usable_sbuf_bytes

    total_available_sbuf_size = sbuf_fmax_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4


def get_nc_version() -> nc_version:
    """The generation of the target's cores."""
    return nc_version(_chip().generation)


def get_nc_sub_version() -> int:
    """The silicon revision within the generation. Every target here is a first revision."""
    return 0


def program_id(axis: int = 0) -> int:
    """Which of the device's cores this is. The kernel is recorded once for each."""
    return current().core if axis == 0 else 0


def num_programs(axes: int | None = 0) -> int:
    """How many cores the device has: its LNC degree."""
    return current().target.lnc if axes in (0, None) else 1


def program_ndim() -> int:
    """The number of axes in the launch grid: 1 at LNC2, and otherwise 0."""
    return int(current().target.lnc > 1)
