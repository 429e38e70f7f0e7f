"""A tiled matmul that loads both operands afresh for every `nc_matmul`."""

from collections.abc import Iterator

import numpy as np

import jax_nki
import nki.isa as nisa
import nki.language as nl
from benchmarks.timing import Comparison


def tiled_matmul(lhs_t, rhs):
    (k, m), n = lhs_t.shape, rhs.shape[1]
    out = nl.ndarray((m, n), rhs.dtype, nl.shared_hbm)
    for row in range(0, m, 128):
        for column in range(0, n, 512):
            total = nl.ndarray((128, 512), nl.float32, nl.psum)
            for depth in range(0, k, 128):
                stationary = nl.load(lhs_t[depth : depth + 128, row : row + 128])
                moving = nl.load(rhs[depth : depth + 128, column : column + 512])
                nisa.nc_matmul(total, stationary, moving)
            nl.store(out[row : row + 128, column : column + 512], nl.copy(total, out.dtype))
    return out


def comparisons() -> Iterator[Comparison]:
    operands = tuple(np.random.default_rng(0).standard_normal((2, 2048, 2048), np.float32))
    kernel = jax_nki.kernel(tiled_matmul)
    yield Comparison("matmul, float32, 2048^3", kernel, lambda a, b: a.T @ b, operands, 1.5, 1e-3)
