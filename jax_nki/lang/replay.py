"""Checks a program that was derived from another, and records it again inside a third."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax_nki.ir import views
from jax_nki.ir.checks import check_program
from jax_nki.ir.findings import Severity, Topic
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block, Instruction
from jax_nki.ir.values import Register, Tensor, View
from jax_nki.lang.recorder import Check, Recorder, current
from jax_nki.lang.tensor import NkiTensor


def checked(program: Program, check: Check) -> Program:
    """Holds a program to the chip's rules, without repeating the hazards of single calls."""
    recorder = Recorder(program.name, program.target, check)
    recorder.needs_nki_08 = program.needs_nki_08
    recorder.accepted = {Topic.NESTED_LOOPS, Topic.RING_IN_LOOP}  # Its source has them too.
    for call in program.instructions():
        for finding in call.spec.check(call.arguments, program.target):
            if finding.severity not in (Severity.HAZARD, Severity.DOUBTFUL):
                recorder.report(finding.at(call.location), f"{call.spec.name}: ")
    for finding in check_program(program):
        recorder.report(finding)
    return program


def replay(program: Program, inputs: Sequence[NkiTensor]) -> list[NkiTensor]:
    """Appends the current core's statements to the current recording, and returns the outputs."""
    recorder = current()
    recorder.needs_nki_08 |= program.needs_nki_08
    bases = {own.id: given._ir for own, given in zip(program.inputs, inputs, strict=True)}
    tensors: dict[int, Tensor] = {key: view.tensor for key, view in bases.items()}
    registers: dict[int, Register] = {}

    def renamed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(renamed, value))
        if type(value) is Register:
            if value.id not in registers:
                registers[value.id] = recorder.new_register(value.dtype, value.kind)
            return registers[value.id]
        if type(value) is not View:
            return value
        base = bases.get(value.tensor.id)
        start = base.offset * base.dtype.itemsize // value.dtype.itemsize if base else 0
        view = views.with_sources(value, renamed)
        return dataclasses.replace(
            view, tensor=tensors[value.tensor.id], offset=start + value.offset
        )

    def append(block: Block) -> None:
        for each in block:
            recorder.location = each.location
            if isinstance(each, Allocate):
                x = each.tensor
                tensors[x.id] = recorder.allocate(
                    x.shape, x.dtype, x.space, x.name, None, x.constant
                )
            elif isinstance(each, Instruction):
                arguments = {name: renamed(value) for name, value in each.arguments.items()}
                if "name" in arguments:  # It would have to be unique.
                    arguments["name"] = None
                recorder.append(
                    Instruction(each.location, each.spec, arguments, renamed(each.result))
                )
            else:
                fields = {x.name: getattr(each, x.name) for x in dataclasses.fields(each)}
                changes: dict[str, Any] = {
                    k: [] if type(v) is list else renamed(v) for k, v in fields.items()
                }
                copy = dataclasses.replace(each, **changes)
                recorder.append(copy)
                for old, new in zip(each.blocks, copy.blocks, strict=True):
                    opened = recorder.open(copy, new)
                    append(old)
                    recorder.close(opened)

    location = recorder.location
    append(program.cores[recorder.core])
    recorder.location = location
    return [NkiTensor._of(renamed(view)) for view in program.outputs]
