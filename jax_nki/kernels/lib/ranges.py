"""The chip's tile sizes, and how a range of indices is cut into tiles or divided between cores."""

from __future__ import annotations

import nki.language as nl

PARTITIONS = 128
PSUM_BANKS = 8
BANK_COLUMNS = 512  # The float32 columns in one bank of PSUM, and so in one `nc_matmul`'s result.


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def split(span: range | int, size: int) -> list[range]:
    """Cuts `span`, or `range(span)`, into ranges of `size`. The last may be shorter."""
    whole = span if isinstance(span, range) else range(span)
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def as_slice(span: range, origin: int = 0) -> slice:
    """The slice that selects `span` from a tensor whose first element has the index `origin`."""
    return slice(span.start - origin, span.stop - origin)


def core_share(total: int, unit: int = 1, core: int | None = None) -> range:
    """The part of `range(total)` that this core, or `core`, works on. It may be empty.

    The cut is at a multiple of `unit`, unless that would leave the second core idle.
    """
    core = nl.program_id(0) if core is None else core
    unit = unit if total > unit else 1
    size = ceil_div(total, nl.num_programs(0) * unit) * unit
    return range(total)[core * size : (core + 1) * size]
