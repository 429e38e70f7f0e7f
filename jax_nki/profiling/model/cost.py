"""How long one instruction would take on the chip, from AWS's published figures.

`docs/profiling.md` gives the source of each. None is fitted to a measurement.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_nki.ir.chips import PARTITIONS, SATURATING_BYTES, Chip, Target
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import dge_mode, engine
from jax_nki.ir.spec import Work
from jax_nki.ir.statements import Instruction
from jax_nki.ir.transfers import CollectivePattern, Transfer
from jax_nki.ir.values import View
from jax_nki.profiling.model import rates

ENGINES = ("Tensor", "Vector", "Scalar", "GpSimd", "DMA", "ring", "Sync", "loop")
TENSOR, VECTOR, SCALAR, GPSIMD, DMA, RING, SYNC, LOOP = ENGINES
TRIP_SECONDS = 7e-6
HOP_SECONDS = 1.5e-6
DMA_LATENCY_SECONDS = 1.3e-6
DESCRIPTOR_SECONDS = 0.6e-6
DMA_ENGINES = 16
LATENCY_CYCLES = 100

_NAMES = {engine[name.lower()]: name for name in (TENSOR, VECTOR, SCALAR, GPSIMD)}


class Timing(NamedTuple):
    """An instruction holds `engine` for `seconds`, from `latency` after its inputs are ready."""

    engine: str
    seconds: float
    latency: float


def timings(instruction: Instruction, work: Work, target: Target) -> tuple[Timing, ...]:
    """One for each engine that AWS's compiler could choose, the usual one first."""
    chip = target.chip
    if instruction.has(Effect.COLLECTIVE):
        return (_ring(instruction.transfers(), target),)
    if work.engine is engine.dma:
        views = [view for _, _, view in instruction.operands()]
        return (Timing(DMA, _dma_seconds(instruction, views, work, chip), DMA_LATENCY_SECONDS),)
    units = rates.engines(instruction, work.engine, chip)
    return tuple(_computing(instruction, work, unit, chip) for unit in units)


def _computing(instruction: Instruction, work: Work, unit: engine, chip: Chip) -> Timing:
    hertz: float = getattr(chip, f"{unit.name}_hertz", chip.scalar_hertz)
    seconds = rates.cycles(instruction, work.cycles, unit, chip) / hertz
    if unit not in _NAMES:
        return Timing(SYNC, seconds, 0.0)
    return Timing(_NAMES[unit], seconds, LATENCY_CYCLES / hertz)


def _dma_seconds(instruction: Instruction, views: Sequence[View], work: Work, chip: Chip) -> float:
    """The time of the DMA engine with the most to move. Each serves eight partitions."""
    tiles = [view for view in views if view.tensor.on_chip]
    if instruction.spec.name == "dma_transpose":
        efficiency = 0.5 if len(tiles) == len(views) else 0.9
        seconds = work.dma_bytes / (efficiency * chip.dma_bytes_per_second)
    else:
        pieces = max(map(_pieces, views))
        rows = min((view.rows for view in tiles), default=PARTITIONS)
        share = min(rows, PARTITIONS // DMA_ENGINES) / rows
        charged = max(work.dma_bytes * share, math.ceil(pieces * share) * SATURATING_BYTES)
        seconds = charged * DMA_ENGINES / chip.dma_bytes_per_second
    is_dynamic = any(view.index is not None for view in views)
    if is_dynamic or instruction.arguments.get("dge_mode") is dge_mode.hwdge:
        return max(seconds, DESCRIPTOR_SECONDS)
    return seconds


def _pieces(view: View) -> int:
    """How many contiguous runs a view is made of. None crosses partitions, or gathered rows."""
    skip = view.tensor.on_chip or view.has_index_per_row
    run = 1
    for count, stride in zip(view.shape[skip:][::-1], view.strides[::-1], strict=False):
        if count > 1 and stride != run:
            break
        run *= count
    return view.size // run


def _ring(transfers: Sequence[Transfer], target: Target) -> Timing:
    """Each channel has a link to itself, and all share the rank's DMA engines."""
    chip = target.chip
    channels = len({each.route.channel for each in transfers})
    rate = min(channels * chip.link_bytes_per_second, target.lnc * chip.dma_bytes_per_second)
    sent = sum(each.sent_bytes for each in transfers)
    return Timing(RING, max(map(_hops, transfers)) * HOP_SECONDS + sent / rate, 0.0)


def _hops(transfer: Transfer) -> int:
    pattern, others = transfer.route.pattern, len(transfer.route.groups[0]) - 1
    if pattern in (CollectivePattern.RING, CollectivePattern.PAIRS):
        return min(others, 1)
    return 2 * others if pattern is CollectivePattern.GATHER and transfer.fold else others
