"""Keeps an inlined kernel's operands and results in SBUF, though it was written to use HBM.

That is possible for a tensor that the kernel only loads, or only stores, in tiles whose rows lie in
the partitions where a matrix in SBUF has them. Each such DMA then becomes a copy on an engine.
"""

import collections
import math
from collections.abc import Callable, Mapping

import numpy as np

from jax_nki.codegen.graph.shapes import AccessPattern, Shape, Shape2D, block_height
from jax_nki.ir.enums import SHARED_HBM, engine
from jax_nki.ir.instructions.dma import dma_copy
from jax_nki.ir.instructions.elementwise import tensor_copy
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block, Instruction, walk
from jax_nki.ir.values import Tensor, View

_Place = tuple[int, AccessPattern]  # An offset within each partition, and a pattern from there.
Locate = Callable[[int, int, AccessPattern], View]  # From the rows and a place, to a view of SBUF.


def as_matrix(shape: Shape) -> Shape2D:
    """The matrix that holds a forwarded tensor."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (shape[0], 1)


def _place(view: View, shape2d: Shape2D) -> _Place | None:
    """Where a view of a tensor lies in SBUF, if it starts in the first partition."""
    columns, height = shape2d[1], block_height(shape2d[0])
    block, left = divmod(view.offset, height * columns)
    dims, right = [], left
    for count, stride in zip(view.shape[1:], view.strides[1:], strict=True):
        blocks, within = divmod(stride, height * columns)
        dims.append((count, blocks * columns + within))
        right += (count - 1) * within
    is_aligned = view.rows == 1 or (view.strides[0] == columns and view.rows <= height)
    is_plain = view.index is None and view.dtype is view.tensor.dtype and min(view.strides) >= 0
    return (
        (block * columns + left, tuple(dims))
        if is_aligned and is_plain and right < columns
        else None
    )


def _moves_whole_rows(call: Instruction, role: str, tensor: Tensor, shape: Shape) -> bool:
    """Whether `call` only copies between a tile, and `tensor` as its "src" or its "dst"."""
    if call.spec is not dma_copy or len(call.accesses) > 2:
        return False
    view, tile = call.view(role), call.view("dst" if role == "src" else "src")
    is_alike = tile.tensor.on_chip and (tile.rows, tile.dtype) == (view.rows, view.dtype)
    is_placed = view.tensor is tensor and _place(view, as_matrix(shape)) is not None
    return is_alike and is_placed and tile.index is None and tile.first_partition == 0


def _users(block: Block) -> Mapping[int, list[Instruction]]:
    users = collections.defaultdict(list)
    for call in (each for each in walk(block) if isinstance(each, Instruction)):
        for view, _ in call.accesses:
            users[view.tensor.id].append(call)
    return users


def can_forward_input(program: Program, position: int) -> bool:
    tensor = program.inputs[position]
    calls = (call for core in program.cores for call in _users(core)[tensor.id])
    is_returned = any(view.tensor is tensor for view in program.outputs)
    return not is_returned and all(_moves_whole_rows(x, "src", tensor, tensor.shape) for x in calls)


def can_forward_output(program: Program, position: int) -> bool:
    """Each core must store all of it, outside any loop or branch, since each keeps its own copy."""
    output = program.outputs[position]
    tensor, others = output.tensor, [*program.inputs, *(view.tensor for view in program.outputs)]
    if sum(each is tensor for each in others) > 1 or output.dtype is not tensor.dtype:
        return False
    for core in program.cores:
        is_stored, outermost = np.zeros(output.size, bool), set(map(id, core))
        for call in _users(core)[tensor.id]:
            if id(call) not in outermost or not _moves_whole_rows(
                call, "dst", tensor, output.shape
            ):
                return False
            view = call.view("dst")
            np.lib.stride_tricks.as_strided(is_stored[view.offset :], view.shape, view.strides)[
                :
            ] = True
        if not is_stored.all():
            return False
    return True


def shares_memory(program: Program, forwarded: Mapping[int, object]) -> bool:
    """Whether the cores write to any tensor that they share, besides these outputs."""
    kept = {program.outputs[position].tensor.id for position in forwarded}
    lives = (life for core in program.lifetimes for life in core.values())
    return any(
        x.tensor.space is SHARED_HBM and x.tensor.id in program.written - kept for x in lives
    )


def forward(block: Block, tensors: Mapping[int, tuple[Shape2D, Locate]], start: int = 0) -> None:
    """Removes these tensors, by their ids, from the statements of `block` from `start` on."""

    def copy(call: Instruction) -> Instruction:
        views = {role: call.view(role) for role in ("dst", "src")}
        for role, view in views.items():
            if view.tensor.id in tensors:
                shape2d, locate = tensors[view.tensor.id]
                place = _place(view, shape2d)
                assert place is not None, "the kernel has changed since it was first recorded"
                views[role] = locate(view.rows, *place)
        arguments = tensor_copy.bind((), {**views, "engine": engine.vector})
        return Instruction(call.location, tensor_copy, arguments)

    statements, block[start:] = block[start:], []
    for statement in statements:
        for inner in statement.blocks:
            forward(inner, tensors)
        if isinstance(statement, Instruction):
            is_moved = any(view.tensor.id in tensors for view, _ in statement.accesses)
            block.append(copy(statement) if is_moved else statement)
        elif not (isinstance(statement, Allocate) and statement.tensor.id in tensors):
            block.append(statement)
