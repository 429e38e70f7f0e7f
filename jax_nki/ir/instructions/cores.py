"""Instructions between the two cores of an LNC2 device."""

from __future__ import annotations

from typing import Annotated

from jax_nki.ir.chips import Target
from jax_nki.ir.enums import HBM, SBUF, engine
from jax_nki.ir.findings import Findings, hazard, meaningless
from jax_nki.ir.kinds import Access, Axes, Engine, Name, Operand
from jax_nki.ir.spec import Arguments, Work, instruction
from jax_nki.ir.values import View

Shared = Annotated[View, Operand(Access.READ, (*HBM, SBUF), dma=True)]


def _barrier_limits(arguments: Arguments, target: Target) -> Findings:
    if target.lnc == 1:
        yield hazard("it is documented only for LNC2; guard it with `if nl.num_programs() > 1`")
    elif sorted(arguments["cores"]) != [0, 1]:
        yield meaningless(f"cores is {arguments['cores']}; pass (0, 1)")


@instruction(engine.gpsimd, limits=_barrier_limits, work=lambda _: Work(engine.gpsimd))
def core_barrier(
    data: Shared, cores: Axes, engine: Engine = engine.gpsimd, name: Name | None = None
) -> Findings:
    """Waits until the other core has reached its own barrier, and its writes have landed."""
    yield from ()
