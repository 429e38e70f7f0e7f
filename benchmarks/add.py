"""A streaming add, which does little but move tiles."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import jax_nki
import nki.isa as nisa
import nki.language as nl
from benchmarks.timing import Comparison


def tiled_add(a, b):
    out = nl.ndarray(a.shape, a.dtype, nl.shared_hbm)
    for row in range(0, a.shape[0], 128):
        for column in range(0, a.shape[1], 512):
            window = slice(row, row + 128), slice(column, column + 512)
            total = nl.ndarray((128, 512), a.dtype, nl.sbuf)
            nisa.tensor_tensor(total, nl.load(a[window]), nl.load(b[window]), nl.add)
            nl.store(out[window], total)
    return out


def pallas_add(a, b):
    def body(a, b, out):
        out[...] = a[...] + b[...]

    tile = pl.BlockSpec((128, 512), lambda i, j: (i, j))
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(a.shape, a.dtype),
        grid=(a.shape[0] // 128, a.shape[1] // 512),
        in_specs=[tile, tile],
        out_specs=tile,
        interpret=True,
    )(a, b)


def comparisons() -> Iterator[Comparison]:
    operands = tuple(np.random.default_rng(0).normal(size=(2, 2048, 4096)).astype(jnp.bfloat16))
    kernel = jax_nki.kernel(tiled_add)
    yield Comparison("add, bfloat16, 2048x4096", kernel, jnp.add, operands, 2.5, pallas=pallas_add)
