"""Random bodies, simulated, against `lax`. A warning from the kernel checks fails too."""

import functools

import jax
import pytest
from codegen.bodies import random_program
from codegen_support import assert_same, exactly, splitting_at_random
from jax import lax

import jax_nki

TARGETS = [("trn2", 1), ("trn2", 2), ("trn1", 1), ("trn3", 2), ("trn3", 1)]


def check_seed(seed, **size):
    program, arguments = random_program(seed, **size)
    chip, lnc = TARGETS[seed % len(TARGETS)]
    with jax_nki.simulate(), jax_nki.target(chip, lnc=lnc):
        *found, found_rounded = exactly(functools.partial(program, jax_nki), *arguments)
    *expected, expected_rounded = exactly(functools.partial(program, lax), *arguments)
    jax.tree.map(functools.partial(assert_same, ulps=0), found, expected)
    jax.tree.map(functools.partial(assert_same, scale=0.1), found_rounded, expected_rounded)


@pytest.mark.parametrize("seed", range(10))
def test_random_bodies(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", [seed for seed in range(10, 30) if TARGETS[seed % 5][1] == 2])
def test_random_bodies_on_two_cores(seed):
    with splitting_at_random(seed):
        check_seed(seed)
