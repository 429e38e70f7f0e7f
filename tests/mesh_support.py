"""Helpers for the tests of explicit meshes."""

import contextlib
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType
from support import close

import jax_nki


def explicit(**sizes):
    """Sets a mesh of explicit axes over the first devices: `with explicit(d=2, t=4)`."""
    devices = jax.devices()[: math.prod(sizes.values())]
    types = (AxisType.Explicit,) * len(sizes)
    return jax.set_mesh(jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices))


def normal(*shape, spec=(), seed=0, dtype=np.float32):
    values = np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)
    return jax.device_put(values, jax.P(*spec))


@contextlib.contextmanager
def simulated(lnc=1):
    with jax_nki.target("trn2", lnc=lnc), jax_nki.simulate(ring_seed=3):
        yield


def assert_like(found, expected, tolerance=1e-5):
    """The values are close, and their types, which hold the shardings, are equal."""
    close(found, expected, tolerance)
    types = [[jax.typeof(x).str_short() for x in jax.tree.leaves(t)] for t in (found, expected)]
    assert types[0] == types[1]


def collectives(function, *args):
    """The kinds of collective in the program that XLA compiles."""
    text = jax.jit(function).lower(*args).compile().as_text()
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", text))
