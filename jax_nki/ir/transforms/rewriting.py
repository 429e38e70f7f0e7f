"""Copies of statements with other operands, and queries that several passes share."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax_nki.ir import views
from jax_nki.ir.effects import SYNCHRONIZES_CORES
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.statements import (
    Allocate,
    Block,
    ForLoop,
    IfElse,
    Instruction,
    Statement,
    WhileLoop,
    walk,
)
from jax_nki.ir.values import Register, Tensor, View

_LATE_IDS = 1 << 24  # Above those of any recording, which has far fewer statements.


def fresh_ids(program: Program) -> Iterator[int]:
    """Numbers that no tensor or register of `program` has."""
    made = (each.tensor.id for each in program.statements() if isinstance(each, Allocate))
    return itertools.count(max(made, default=0) + _LATE_IDS)


def calls(block: Iterable[Statement]) -> Iterator[Instruction]:
    return (each for each in walk(block) if type(each) is Instruction)


def written(call: Instruction) -> list[View]:
    return [view for view, access in call.accesses if access is not Access.READ]


def with_operands(
    call: Instruction, function: Callable[[View], View], **changes: Any
) -> Instruction:
    """The call, with `function` of each operand, and with any other arguments changed."""

    def mapped(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(mapped, value))
        return function(value) if type(value) is View else value

    arguments = {
        name: changes[name] if name in changes else mapped(value)
        for name, value in call.arguments.items()
    }
    return Instruction(call.location, call.spec, arguments, call.result)


def with_blocks(statement: Statement, blocks: Iterable[Block]) -> Statement:
    names = ("then", "otherwise") if isinstance(statement, IfElse) else ("body",)
    changes: dict[str, Any] = dict(zip(names, blocks, strict=True))
    return dataclasses.replace(statement, **changes)


def controls(statement: Statement) -> list[Register]:
    """The registers that a loop or a branch reads as it starts."""
    found: tuple[Register | int, ...] = ()
    match statement:
        case ForLoop():
            found = statement.lower, statement.upper
        case WhileLoop():
            found = (statement.initial,)
        case IfElse():
            found = (statement.condition,)
    return [each for each in found if isinstance(each, Register)]


def moved(view: View, tensors: dict[int, Tensor]) -> View:
    """The view, with each tensor that it involves replaced by its entry, if it has one."""
    view = views.with_sources(view, lambda x: moved(x, tensors) if isinstance(x, View) else x)
    tensor = tensors.get(view.tensor.id)
    if tensor is None:
        return view
    return View(tensor, view.dtype, view.offset, view.shape, view.strides, view.index, view.guards)


def renamed(block: Block, tensors: dict[int, Tensor]) -> Block:
    """The block, with these tensors replaced by others of the same layout."""
    result: Block = []
    for each in block if tensors else ():
        if isinstance(each, Instruction):
            if any(view.tensor.id in tensors for view, _ in each.accesses):
                each = with_operands(each, lambda view: moved(view, tensors))
        elif isinstance(each, Allocate):
            each = Allocate(each.location, tensors.get(each.tensor.id, each.tensor))
        else:
            each = with_blocks(each, (renamed(inner, tensors) for inner in each.blocks))
        result.append(each)
    return result if tensors else block


def meetings(block: Block) -> dict[int, tuple[bool, int]]:
    """Numbers the statements that both cores must reach, by their `id`, so that they pair up."""
    found, counts = {}, [itertools.count(), itertools.count()]
    for each in walk(block):
        is_loop = isinstance(each, ForLoop | WhileLoop)
        if is_loop or (type(each) is Instruction and each.has(SYNCHRONIZES_CORES)):
            found[id(each)] = is_loop, next(counts[is_loop])
    return found
