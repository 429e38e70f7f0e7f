"""A streaming add, which does little but move tiles."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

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


def comparisons() -> Iterator[Comparison]:
    operands = tuple(np.random.default_rng(0).normal(size=(2, 2048, 4096)).astype(jnp.bfloat16))
    yield Comparison("add, bfloat16, 2048x4096", jax_nki.kernel(tiled_add), jnp.add, operands, 5)
