"""What `profile` returns, and the counting behind it."""

import collections
import dataclasses
import functools
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_nki.backends.cpu import Run
from jax_nki.ir.enums import SBUF
from jax_nki.ir.printer import print_program
from jax_nki.ir.program import Program
from jax_nki.ir.spec import Work
from jax_nki.profiling import display, trace
from jax_nki.profiling.model import cost
from jax_nki.profiling.timeline import Line, Timeline


class KernelReport:
    """One kernel that ran."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def name(self) -> str:
        return self._program.name

    @functools.cached_property
    def source(self) -> str:
        """The kernel as a stand-alone NKI module, with source files and lines in comments."""
        return print_program(self._program, locations=True)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """What `profile` saw on the busiest device, over both its cores.

    The counters are exact. Times are estimates from AWS's published rates, worked out when first
    asked for. A report prints as a table, and draws its timeline in a notebook.

    Attributes:
      result: What the function returned.
      kernels: Each distinct kernel that ran, on any device, with its `name` and `source`.
      instructions: The size of the device's kernels.
      executed: Instructions run, counting every trip of a loop and every lane of a `vmap`.
      hbm_bytes: Bytes that DMA read from HBM, plus those it wrote there.
      ring_bytes: Bytes sent to other ranks.
      macs: Multiply-adds on the tensor engine, transposes aside.
      sbuf_bytes: The most that one SBUF partition held at once.
    """

    result: Any = dataclasses.field(repr=False)
    kernels: tuple[KernelReport, ...]
    instructions: int
    executed: int
    hbm_bytes: int
    ring_bytes: int
    macs: int
    sbuf_bytes: int
    _timeline: Timeline = dataclasses.field(repr=False)

    @property
    def estimated_seconds(self) -> float:
        """An estimate of the kernels' time on the chip. Plain JAX between them is not counted."""
        return self._timeline.seconds

    @property
    def busy_seconds(self) -> dict[str, float]:
        """For how much of that time each engine works, on the core where it works most.

        The keys are `"Tensor"`, `"Vector"`, `"Scalar"`, `"GpSimd"`, `"DMA"`, `"ring"`, `"Sync"`
        (registers) and `"loop"` (the cost of each trip of a dynamic loop).
        """
        return self._timeline.busy_by_engine

    @property
    def bound(self) -> str | None:
        """The busiest engine; `"latency"` if each is idle most of the time; None if nothing ran."""
        return self._timeline.bound

    @property
    def lines(self) -> tuple[Line, ...]:
        """Source lines, costliest first, with `file`, `line`, `engine`, `executed`, `seconds`."""
        return self._timeline.lines

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the estimated timeline in Chrome's JSON trace format, which Perfetto opens."""
        text = json.dumps(trace.chrome_trace(self._timeline))
        pathlib.Path(path).write_text(text, encoding="utf-8")

    def _counter_lines(self) -> list[str]:
        return [
            f"{self.executed:,} instructions run, of {self.instructions:,}; "
            f"{self.macs:,} multiply-adds",
            f"{self.hbm_bytes:,} bytes to and from HBM; {self.ring_bytes:,} sent to other ranks; "
            f"{self.sbuf_bytes:,} a partition of SBUF",
        ]

    def __str__(self) -> str:
        return display.text(self._timeline, self._counter_lines())

    def _repr_html_(self) -> str:
        return display.html(self._timeline, self._counter_lines())


@dataclasses.dataclass(order=True)
class _Counters:
    """The counters of one device. The busiest device has the greatest `engine_seconds`."""

    engine_seconds: float = 0.0
    executed: int = 0
    hbm_bytes: int = 0
    ring_bytes: int = 0
    macs: int = 0


def _count(runs: Sequence[Run]) -> dict[int, _Counters]:
    """Returns the counters of each device that ran anything."""
    devices = {run.device: _Counters() for run in runs}
    alike: dict[tuple[int, int], list[Run]] = collections.defaultdict(list)
    for run in runs:
        devices[run.device].hbm_bytes -= run.skipped_hbm_bytes
        devices[run.device].ring_bytes += run.sent_bytes
        alike[id(run.program), run.device].append(run)
    costs: dict[int, tuple[Work, float]] = {}
    for group in alike.values():  # The calls of one program are counted together, for speed.
        run = dataclasses.replace(group[0], ranges=np.concatenate([x.ranges for x in group]))
        counters = devices[run.device]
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


def report_of(result: Any, runs: Sequence[Run]) -> Report:
    devices = _count(runs)
    busiest = max(sorted(devices), key=devices.__getitem__, default=0)
    counters, own = devices.get(busiest, _Counters()), [x for x in runs if x.device == busiest]
    programs = {id(run.program): run.program for run in own}.values()
    return Report(
        result,
        tuple(map(KernelReport, {id(run.program): run.program for run in runs}.values())),
        instructions=sum(program.size for program in programs),
        executed=counters.executed,
        hbm_bytes=counters.hbm_bytes,
        ring_bytes=counters.ring_bytes,
        macs=counters.macs,
        sbuf_bytes=max((each.peak(SBUF).nbytes for each in programs), default=0),
        _timeline=Timeline(own),
    )
