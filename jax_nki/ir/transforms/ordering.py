"""Keeps the two cores from racing on the cotangents that they share.

Both may read one element, and so both add to its cotangent; or both may write it, and only one may
take its cotangent. A kernel without races means the same if core 0 runs first between each two
meetings, so wherever their cotangents overlap, the backward sweep lets core 1 go first.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.linearization import OWN_RULE
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import KernelError
from jax_nki.ir.program import Program
from jax_nki.ir.regions import Areas, region
from jax_nki.ir.statements import Block, Instruction, Statement, walk
from jax_nki.ir.transforms import rewriting
from jax_nki.ir.values import Register, Tensor, View


def ordered(
    blocks: Sequence[Block], contested: dict[int, Tensor], cores: Sequence[Emitter], name: str
) -> list[Block]:
    """The cores' blocks, with barriers around their uses of the `contested` tensors."""
    results: list[Block] = [[], []]
    for first, second in itertools.zip_longest(*map(_stretches, blocks)):
        if first is None or second is None or type(first[1]) is not type(second[1]):
            at = next(each[1] for each in (first, second) if each and each[1])
            raise KernelError(
                "the cores share a tensor that has a gradient, but only one has this loop or "
                f"exchange; give both the same ones, or {OWN_RULE}",
                name,
                at.location,
            )
        for result, block in zip(
            results, _in_turn([first[0], second[0]], contested, cores), strict=True
        ):
            result += block
        ends = [each for _, each in (first, second) if each is not None]
        pairs = zip(*(each.blocks for each in ends), strict=True)
        inner = [ordered(pair, contested, cores, name) for pair in pairs]
        for core, end in enumerate(ends):
            results[core].append(
                rewriting.with_blocks(end, [x[core] for x in inner]) if inner else end
            )
    return results


def _stretches(block: Block) -> list[tuple[Block, Statement | None]]:
    """Cuts a block at each statement where the cores meet."""
    meetings = rewriting.meetings(block)
    found: list[tuple[Block, Statement | None]] = []
    stretch: Block = []
    for each in block:
        if any(id(inner) in meetings for inner in walk([each])):
            found.append((stretch, each))
            stretch = []
        else:
            stretch.append(each)
    return [*found, (stretch, None)]


def _in_turn(
    blocks: Sequence[Block], contested: dict[int, Tensor], cores: Sequence[Emitter]
) -> Sequence[Block]:
    touched, places = [Areas(), Areas()], [list[int](), list[int]()]
    for block, areas, positions in zip(blocks, touched, places, strict=True):
        for i, each in enumerate(block):
            for view in (view for call in rewriting.calls([each]) for view, _ in call.accesses):
                if view.tensor.id in contested:
                    areas[view.tensor.id] += region(view)
                    positions.append(i)
    tensors = [tensor for key, tensor in contested.items() if any(key in each for each in touched)]

    def barriers(core: int) -> Block:
        with cores[core].apart() as block:
            for tensor in tensors:
                cores[core].emit("core_barrier", tensor.whole(), (0, 1))
        return block

    if any(touched[0][each.id].meets(touched[1][each.id]) for each in tensors):
        cuts = places[0][0], places[1][-1] + 1
        blocks = [
            x[:cut] + barriers(i) + x[cut:]
            for i, (x, cut) in enumerate(zip(blocks, cuts, strict=True))
        ]
    return [block + barriers(core) for core, block in enumerate(blocks)]


def is_shared_collective(call: Statement) -> bool:
    if not isinstance(call, Instruction) or not call.has(Effect.COLLECTIVE):
        return False
    return all(view.space is SHARED_HBM for view, _ in call.accesses)


def are_cores_alike(program: Program) -> bool:
    """Whether each core does all of the work by itself, as when a kernel ignores `program_id`."""
    twins: dict[int, int] = {}

    def match(a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if type(a) is Tensor and a.space is SHARED_HBM:
            return a is b
        if type(a) in (Tensor, Register):
            return twins.setdefault(a.id, b.id) == b.id and a.dtype is b.dtype
        if type(a) is Instruction:
            is_alone = not (a.has(Effect.CORE_EXCHANGE) or is_shared_collective(a))
            pairs = ([*x.arguments.values(), x.result] for x in (a, b))
            return is_alone and a.spec is b.spec and match(*pairs)
        if type(a) is View or hasattr(a, "__dataclass_fields__"):
            return all(match(getattr(a, x), getattr(b, x)) for x in a.__dataclass_fields__)
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(match, a, b))
        return bool(a is b or a == b)

    return len(program.cores) > 1 and match(*program.cores)
