"""An instruction's description alone tells the threading, the checks and the model its effects."""

import dataclasses

import pytest
from recording import recorded, warnings_of

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends.cpu import tasks
from jax_nki.ir.effects import Effect
from jax_nki.ir.instructions import cores, elementwise
from jax_nki.lang.calls import recording
from jax_nki.profiling.model.basic_blocks import basic_blocks
from jax_nki.profiling.model.scheduler import schedule


def renamed(spec, effects):
    """An instruction that nothing has heard of, with the signature of `spec`."""
    new = dataclasses.replace(spec, effects=effects)
    new.name = "brand_new"
    return recording(new)


@pytest.mark.parametrize(
    ("effects", "tasks_are_parallel", "lanes_are_parallel"),
    [
        (Effect.NONE, True, True),
        (Effect.RESETS_ACCUMULATORS, True, True),
        (Effect.READS_ACCUMULATORS, False, True),
        (Effect.CORE_EXCHANGE, False, True),
        (Effect.HIDDEN_STATE, False, False),
        (Effect.PRINT, False, False),
    ],
)
def test_a_new_stateful_instruction_keeps_its_order(
    effects, tasks_are_parallel, lanes_are_parallel
):
    fill = renamed(elementwise.memset, effects)

    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for i in range(x.shape[0]):
            tile = nl.ndarray(x.shape[1:], x.dtype)
            fill(tile, i)
            nl.store(out[i], tile)
        return out

    program = recorded(kernel, (8, 128, 2048))
    assert bool(tasks.find(program.cores[0], set()).regions) == tasks_are_parallel
    assert tasks.has_independent_lanes(program) == lanes_are_parallel


@pytest.mark.parametrize("effects", [Effect.NONE, Effect.BARRIER])
def test_a_new_barrier_fences_two_loops(effects):
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.fori_loop(0, 2, lambda _: nl.store(out, nl.load(x)))
        renamed(cores.core_barrier, effects)(out, (0, 1))
        nl.fori_loop(0, 2, lambda _: nl.store(x, nl.load(out)))
        return out

    warned = any("may not have landed" in each for each in warnings_of(kernel, (4, 4), lnc=2))
    assert warned == (effects is Effect.NONE)


@pytest.mark.parametrize("effects", [Effect.NONE, Effect.BARRIER])
def test_the_timing_model_makes_a_core_wait_at_a_new_barrier(effects):
    def kernel(x):
        if nl.program_id(0) == 0:
            nl.store(x, nl.load(x))
        renamed(cores.core_barrier, effects)(x, (0, 1))

    program = recorded(kernel, (128, 4096), lnc=2)
    blocks = [basic_blocks(*core)[0] for core in zip(program.cores, program.lifetimes, strict=True)]
    slots = schedule(dict(enumerate(blocks)), program.target).slots
    (second,) = (slot for slot in slots if slot.track[0] == 1)
    stored = max(slot.start + slot.seconds for slot in slots if slot.name == "dma_copy")
    assert (second.start >= stored) == (effects is Effect.BARRIER)


def test_effects_follow_the_arguments():
    def kernel(x):
        tile, total = nl.load(x), nl.ndarray((4, 1), nl.float32)
        product, bits = nl.ndarray((4, 4), nl.float32, nl.psum), nl.ndarray((4, 4), nl.uint32)
        for accumulate in (False, True, None):
            nisa.nc_matmul(product, tile, tile, accumulate=accumulate)
        nisa.activation(tile, nl.exp, tile)
        nisa.activation_reduce(tile, nl.exp, tile, nl.add, total)
        nisa.activation(tile, nl.exp, tile, reduce_res=total)
        nisa.dma_copy(tile, x, oob_mode=nisa.oob_mode.skip)
        nisa.rng(bits)
        nl.device_print("tile", tile)
        ncc.all_reduce([tile], [nl.empty_like(tile)], ncc.ReplicaGroup([[0, 1]]), nl.add)

    assert [each.effects.name for each in recorded(kernel, (4, 4)).instructions()] == [
        *("NONE", "NONE", "ADDS_TO_PSUM", "AUTO_ACCUMULATE"),
        *("NONE", "RESETS_ACCUMULATORS", "READS_ACCUMULATORS"),
        *("SKIPS_OUT_OF_BOUNDS", "HIDDEN_STATE", "PRINT", "COLLECTIVE"),
    ]
