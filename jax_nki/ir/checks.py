"""Checks that need a whole program, rather than one instruction."""

from __future__ import annotations

from collections.abc import Iterator

from jax_nki.ir.enums import PRIVATE_HBM, SHARED_HBM
from jax_nki.ir.errors import Location
from jax_nki.ir.findings import Finding, forbidden, hazard
from jax_nki.ir.program import Allocate, Program

Located = Iterator[tuple[Finding, Location]]


def check_program(program: Program) -> Located:
    yield from _buffer_roles(program)


def _buffer_roles(program: Program) -> Located:
    """Rules on which calls may touch the kernel's inputs and outputs, and on where those live."""
    outputs = {view.tensor.id for view in program.outputs}
    boundary = outputs | {tensor.id for tensor in program.inputs}
    for statement in program.statements():
        if isinstance(statement, Allocate):
            tensor = statement.tensor
            if tensor.id in outputs and tensor.space is PRIVATE_HBM:
                message = f"the output {tensor} should be allocated in nl.shared_hbm"
                yield hazard(message), statement.location
    for each in program.instructions():
        spec = each.spec
        if spec.transfers is None and spec.name not in ("scalar_load", "scalar_store"):
            continue
        for name, _, view in spec.operands(each.arguments):
            if view.tensor.id in boundary:
                message = (
                    f"{spec.name}: {name} is an input or output of the kernel; "
                    "go through a tensor of your own with nisa.dma_copy"
                )
                yield forbidden(message), each.location
            elif spec.transfers and view.space is SHARED_HBM and program.target.lnc == 1:
                message = (
                    f"{spec.name}: {name} is in shared_hbm, which NKI 0.7 and later may refuse "
                    "at LNC1; allocate it in nl.private_hbm"
                )
                yield hazard(message), each.location
