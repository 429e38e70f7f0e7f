"""The rules for an operand made by `NkiTensor.indirect`, which gathers or scatters columns."""

from __future__ import annotations

from collections.abc import Collection

from jax_nki.ir import dtypes, enums
from jax_nki.ir.enums import PSUM, engine
from jax_nki.ir.findings import Findings, invalid, needs_generation, unsupported
from jax_nki.ir.values import View


def indirection_rules(
    name: str, view: View, allowed: Collection[str], unit: enums.engine
) -> Findings:
    """`allowed` names the instruction's operands that may be indirect, and `unit` runs it."""
    assert view.index is not None and isinstance(view.index.source, View)
    index = view.index.source
    yield needs_generation(4, "tensor indirection")
    if name not in allowed:
        yield invalid(f"{name} cannot be an .indirect() view; use one in nisa.tensor_copy")
    group = 32 if unit is engine.tensor else 16
    # A last group that is not whole still needs all of its indices.
    held = min(index.rows % group or group, group)
    if view.columns > (group * index.columns if held == group else held):
        yield invalid(
            f"{name} has {view.columns} columns, but its index is {index}, and each {group} "
            f"partitions need an offset for every column; pass num_elem, or a larger index"
        )
    if index.first_partition % 32:
        yield unsupported(
            f"the index of {name} starts at partition {index.first_partition}; "
            "start it at a multiple of 32"
        )
    if name == "dst" and unit is engine.scalar and view.space is PSUM:
        yield unsupported("the scalar engine cannot scatter into psum; put dst in sbuf")
    if unit is engine.tensor and name != "dst" and view.dtype in (dtypes.float32, dtypes.tfloat32):
        yield unsupported(
            f"{name} is {view.dtype}, but only narrower floats can be indirect; cast it"
        )
