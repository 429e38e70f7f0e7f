"""Random bodies, simulated, against `lax`. A warning from the kernel checks fails too."""

import functools

import jax
import pytest
from codegen.bodies import random_program
from codegen_support import assert_same, exactly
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
