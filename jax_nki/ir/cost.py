"""Adds up what a run of a program did, and estimates how long the chip would take."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

from jax_nki.ir.chips import Chip
from jax_nki.ir.enums import SHARED_HBM, engine
from jax_nki.ir.program import Instruction
from jax_nki.ir.spec import Work
from jax_nki.ir.transfers import Transfer


@dataclasses.dataclass
class Totals:
    executed: int = 0
    hbm_bytes: int = 0
    ring_bytes: int = 0
    macs: int = 0
    estimated_seconds: float = 0.0


def seconds(work: Work, chip: Chip) -> float:
    if work.engine is engine.dma:
        return work.dma_bytes / chip.dma_bytes_per_second
    hertz: float = getattr(chip, f"{work.engine.name}_hertz", chip.scalar_hertz)
    return work.cycles / hertz


def add_run(totals: Totals, executed: Iterable[tuple[int, Instruction, int]], chip: Chip) -> None:
    """Adds one kernel call, given as `(core, instruction, times)` in order of core.

    The estimate is the time of the busiest engine, as if all the others kept up with it.
    """
    busy: dict[object, float] = collections.defaultdict(float)
    sent_by_first_core: list[Transfer] = []
    for core, instruction, times in executed:
        spec, arguments = instruction.spec, instruction.arguments
        totals.executed += times
        if spec.transfers is None:
            work = spec.cost(arguments)
            totals.hbm_bytes += times * work.hbm_bytes
            totals.macs += times * work.macs
            busy[core, work.engine] += times * seconds(work, chip)
            continue
        for transfer in spec.transfers(arguments):
            if transfer.dst.space is SHARED_HBM:  # Both cores ask for it, and it happens once.
                if core == 0:
                    sent_by_first_core.append(transfer)
                elif transfer in sent_by_first_core:
                    continue
            totals.ring_bytes += times * transfer.sent_bytes
            busy["ring"] += times * transfer.sent_bytes / chip.dma_bytes_per_second
    totals.estimated_seconds += max(busy.values(), default=0.0)
