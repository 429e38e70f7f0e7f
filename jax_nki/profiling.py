"""`profile`: what the kernels in a function really did, counted by the executor as it ran."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_nki.backends import cpu
from jax_nki.faults import check_faults, wait_for_devices
from jax_nki.ir import cost, liveness
from jax_nki.ir.enums import SBUF
from jax_nki.ir.printer import print_program
from jax_nki.ir.program import Program
from jax_nki.modes import current_mode


class KernelReport:
    """One kernel that ran."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def name(self) -> str:
        return self._program.name

    @functools.cached_property
    def source(self) -> str:
        """The kernel as it was recorded, as a stand-alone NKI module."""
        return print_program(self._program)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


@dataclasses.dataclass(frozen=True)
class Report:
    """What `profile` saw. The counters are those of the busiest device, over both its cores.

    Attributes:
      result: What the function returned.
      kernels: Each distinct kernel that ran, with its `name` and `source`.
      instructions: The size of those kernels' programs.
      executed: Instructions run, counting every trip of a loop and every lane of a `vmap`.
      hbm_bytes: Bytes that DMA read from HBM, plus those it wrote there.
      ring_bytes: Bytes sent to other ranks.
      macs: Multiply-adds on the tensor engine, transposes aside.
      sbuf_bytes: The most that one SBUF partition held at once.
      estimated_seconds: An estimate of the kernels' time on the chip, from AWS's published rates.
    """

    result: Any = dataclasses.field(repr=False)
    kernels: tuple[KernelReport, ...]
    instructions: int
    executed: int
    hbm_bytes: int
    ring_bytes: int
    macs: int
    sbuf_bytes: int
    estimated_seconds: float


def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fun(*args, **kwargs)` simulated, on CPU, and reports what its kernels did.

    The executor counts as it runs, so a kernel that XLA removed from a jitted `fun` is not in the
    report, and a loop counts for the trips that it took. Kernels that other threads run meanwhile
    are counted too.

    Raises:
      RuntimeError: A kernel faulted.
    """
    wait_for_devices()
    with cpu.recorded_runs() as runs, dataclasses.replace(current_mode(), simulate=True).restored():
        result = fun(*args, **kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
            raise TypeError(
                "profile runs its function, so it cannot be traced; call it outside jit"
            )
        jax.block_until_ready(result)
        check_faults()
    totals: dict[int, cost.Totals] = collections.defaultdict(cost.Totals)
    for run in runs:
        cost.add_run(totals[run.device], run.executed(), run.program.target.chip)
        totals[run.device].hbm_bytes -= run.skipped_hbm_bytes
    busiest = max(
        totals, key=lambda d: (totals[d].estimated_seconds, totals[d].executed), default=0
    )
    programs = {id(run.program): run.program for run in runs}
    on_busiest = {id(run.program): run.program for run in runs if run.device == busiest}.values()
    return Report(
        result,
        tuple(map(KernelReport, programs.values())),
        instructions=sum(program.size for program in on_busiest),
        sbuf_bytes=max((liveness.peak(each, SBUF).nbytes for each in on_busiest), default=0),
        **dataclasses.asdict(totals[busiest]),
    )
