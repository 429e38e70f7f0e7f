"""A long loop over one small tile, where the cost of dispatching an instruction shows."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import jax_nki
import nki.isa as nisa
import nki.language as nl
from benchmarks.timing import Comparison


def looped(x, trips):
    tile = nl.load(x)
    for _ in nl.dynamic_range(nisa.scalar_load(nl.load(trips))):
        nisa.tensor_scalar(tile, tile, nl.multiply, 0.5, op1=nl.add, operand1=1.0)
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(out, tile)
    return out


def plain_loop(x, trips):
    return lax.fori_loop(0, trips[0, 0], lambda _, x: x * 0.5 + 1, x)


def pallas_loop(x, trips):
    def body(x, trips, out):
        out[...] = plain_loop(x[...], trips[...])

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, trips)


def comparisons() -> Iterator[Comparison]:
    operands = np.random.default_rng(0).standard_normal((128, 64), np.float32), np.int32([[20_000]])
    name, kernel = "20,000 trips over a 128x64 tile", jax_nki.kernel(looped)
    yield Comparison(name, kernel, plain_loop, operands, 2, pallas=pallas_loop)
