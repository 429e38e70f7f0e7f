"""The steps that begin and end every derived program."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import Location
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block
from jax_nki.ir.transforms import dead_code, rewriting, spilling
from jax_nki.ir.values import Tensor, View


def emitters(program: Program, ids: Iterator[int]) -> list[Emitter]:
    start = next((each.location for each in program.statements()), Location(program.name, 0))
    return [Emitter(program.target, ids, start) for _ in program.cores]


def barrier(cores: Sequence[Emitter], tensor: Tensor) -> None:
    for e in cores if len(cores) > 1 else ():
        e.emit("core_barrier", tensor.whole(), (0, 1))


def clear(cores: Sequence[Emitter], tensor: Tensor) -> None:
    """Fills a tensor in shared HBM with zeros, before either core goes on."""
    cores[0].fill(tensor.whole())
    barrier(cores, tensor)


def finish(
    primal: Program,
    suffix: str,
    seeds: Sequence[Tensor],
    outputs: Sequence[View],
    blocks: Sequence[Block],
    cores: Sequence[Emitter],
) -> Program:
    """Makes a program of what the outputs need, which takes `seeds` after the primal's inputs."""
    inputs = (*primal.inputs, *seeds)
    blocks = dead_code.without_dead_code(blocks, outputs)
    blocks = [spilling.fitted(block, e) for block, e in zip(blocks, cores, strict=True)]
    given = {each.id for each in inputs}
    used = [
        {
            view.tensor.id: view.tensor
            for call in rewriting.calls(block)
            for view, _ in call.accesses
        }
        | {view.tensor.id: view.tensor for view in outputs}
        for block in blocks
    ]
    # Both cores must allocate what they share, in one order.
    shared = {key: x for each in used for key, x in each.items() if x.space is SHARED_HBM}
    finished = []
    for block, tensors, e in zip(blocks, used, cores, strict=True):
        at = block[0].location if block else e.location
        in_hbm = sorted((key, x) for key, x in (tensors | shared).items() if not x.on_chip)
        allocations: Block = [Allocate(at, x) for key, x in in_hbm if key not in given]
        finished.append(allocations + _without_hbm_allocations(block))
    return dataclasses.replace(
        primal,
        name=f"{primal.name}_{suffix}",
        inputs=inputs,
        outputs=tuple(outputs),
        cores=tuple(finished),
        rewritten=True,
        needs_nki_08=dict(primal.needs_nki_08),
    )


def _without_hbm_allocations(block: Block) -> Block:
    return [
        rewriting.with_blocks(x, map(_without_hbm_allocations, x.blocks)) if x.blocks else x
        for x in block
        if not isinstance(x, Allocate) or x.tensor.on_chip
    ]
