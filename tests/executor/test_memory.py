"""Liveness, the arena that is planned from it, and the buffers that a kernel returns."""

import random

import jax
import numpy as np
import pytest
from on_chip import assert_same, computed, integers
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends.cpu.encoding import encode
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.lang.tracing import record


def recorded(body):
    return record(
        "test", lambda x: body(x) or [x], [((2, 100), nl.float32)], Target(CHIPS["trn2"], 1)
    )


def round_trip(x):
    nl.store(x, nl.load(x))


def in_turn(x):
    for _ in range(50):
        round_trip(x)


def in_a_loop(x):
    for _ in nl.dynamic_range(5):
        round_trip(x)
        round_trip(x)


def across_a_loop(x):
    tile = nl.load(x)
    for _ in nl.dynamic_range(5):
        nl.store(x, tile)
        round_trip(x)


def in_branches(x):
    nl.if_else(nisa.scalar_load(nl.zeros((1, 1), nl.int32)), *[lambda: round_trip(x)] * 2)


@pytest.mark.parametrize(
    "body, tiles", [(in_turn, 1), (in_a_loop, 2), (across_a_loop, 2), (in_branches, 1)]
)
def test_peak(body, tiles):
    program = recorded(body)
    found = program.peak(nl.sbuf)
    assert (found.nbytes, len(found.tiles)) == (400 * tiles, tiles)
    assert program.peak(nl.psum).nbytes == 0


def test_tiles_that_are_not_live_together_share_memory():
    assert encode(recorded(in_turn)).workspace_bytes == encode(recorded(round_trip)).workspace_bytes


@pytest.mark.parametrize("seed", range(3))
def test_reuse_never_changes_a_live_tile(seed):
    def sums(first, new):
        choices, live = random.Random(seed), [first]
        for _ in range(200):
            width = choices.choice([1, 20, 70, 300])
            live.append(new(width, choices.choice(live), choices.choice(live)))
            live = choices.sample(live, min(len(live), choices.randint(3, 12)))
        return live

    def new_tile(width, a, b):
        tile = nl.zeros((3, width), nl.float32)
        nisa.tensor_scalar(tile, tile, nl.add, a[:, -1:], op1=nl.add, operand1=b[:, :1])
        return tile

    x = integers(3, 1) + 5
    found = jax_nki.kernel(lambda x: [*map(returned, sums(nl.load(x), new_tile))])(x)
    expected = sums(x, lambda width, a, b: np.repeat(a[:, -1:] + b[:, :1], width, 1))
    for pair in zip(map(np.asarray, found), expected, strict=True):
        assert_same(*pair)


def test_reused_memory_is_fresh_again_even_if_a_branch_would_have_written_it():
    def body(dst, zero):
        nisa.tensor_copy(dst, nl.ones(dst.shape, dst.dtype))
        tile = nl.ndarray(dst.shape, dst.dtype)

        def clear():
            nisa.memset(tile, 0)

        nl.if_else(nisa.scalar_load(zero), clear, lambda: None)
        nisa.tensor_copy(dst, tile)

    assert computed(body, np.zeros((1, 1), np.int32)).item() == 4


@pytest.mark.filterwarnings("ignore:.*is never written")
def test_outputs_may_be_inputs_reinterpreted_repeated_or_untouched():
    @jax_nki.kernel
    def kernel(x, y):
        out = returned(nl.load(y))
        untouched = nl.ndarray((2,), nl.int32, nl.shared_hbm)
        return x, x.view(nl.uint8), out.reshape((6,)), out.view(nl.int32), untouched

    x, y = integers(2, 3), integers(4, 2, 3, seed=1)
    xs = np.stack([x] * 4)
    expected = [xs, xs.view("u1"), y.reshape(4, 6), y.view("i4"), np.full((4, 2), 4, "i4")]
    for pair in zip(map(np.asarray, jax.vmap(kernel, (None, 0))(x, y)), expected, strict=True):
        assert_same(*pair)
