"""Adds up what the executor ran on each device."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jax_nki.backends.cpu import Run
from jax_nki.ir.spec import Work
from jax_nki.profiling.model import cost


@dataclasses.dataclass(order=True)
class Counters:
    """One device's. The busiest is the greatest: it has the most work for its engines in all."""

    engine_seconds: float = 0.0
    executed: int = 0
    hbm_bytes: int = 0
    ring_bytes: int = 0
    macs: int = 0


def merge_runs(runs: Iterable[Run]) -> list[Run]:
    """For each program and device, one run that did all that the given ones did."""
    alike: dict[tuple[int, int], list[Run]] = collections.defaultdict(list)
    for run in runs:
        alike[id(run.program), run.device].append(run)
    return [
        dataclasses.replace(
            group[0],
            ranges=np.concatenate([run.ranges for run in group]),
            skipped_hbm_bytes=sum(run.skipped_hbm_bytes for run in group),
            sent_bytes=sum(run.sent_bytes for run in group),
        )
        for group in alike.values()
    ]


def count(runs: Sequence[Run]) -> dict[int, Counters]:
    """The counters of each device that ran anything."""
    devices = {run.device: Counters() for run in runs}
    costs: dict[int, tuple[Work, float]] = {}
    for run in merge_runs(runs):
        counters = devices[run.device]
        counters.hbm_bytes -= run.skipped_hbm_bytes
        counters.ring_bytes += run.sent_bytes
        for _, each, times in run.executed():
            if id(each) not in costs:
                work, seconds = each.work(), 0.0
                if len(devices) > 1:  # Otherwise there is no busiest to find.
                    seconds = cost.timings(each, work, run.program.target)[0].seconds
                costs[id(each)] = work, seconds
            work, seconds = costs[id(each)]
            counters.engine_seconds += times * seconds
            counters.executed += times
            counters.hbm_bytes += times * work.hbm_bytes
            counters.macs += times * work.macs
    return devices
