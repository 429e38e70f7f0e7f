"""A tiled matmul that loads both operands afresh for every `nc_matmul`."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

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


def pallas_matmul(lhs_t, rhs):
    def body(stationary, moving, total):
        earlier = jnp.where(pl.program_id(2) > 0, total[...], 0)
        total[...] = earlier + _product(stationary[...], moving[...])

    (k, m), n = lhs_t.shape, rhs.shape[1]
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((m, n), jnp.float32),
        grid=(m // 128, n // 512, k // 128),
        in_specs=[
            pl.BlockSpec((128, 128), lambda i, j, depth: (depth, i)),
            pl.BlockSpec((128, 512), lambda i, j, depth: (depth, j)),
        ],
        out_specs=pl.BlockSpec((128, 512), lambda i, j, depth: (i, j)),
        interpret=True,
    )(lhs_t, rhs).astype(rhs.dtype)


def _product(lhs_t, rhs):
    # In bfloat16, XLA is fastest when it is asked for a float32 result.
    return jnp.matmul(lhs_t.T, rhs, preferred_element_type=jnp.float32)


def plain_matmul(lhs_t, rhs):
    return _product(lhs_t, rhs).astype(rhs.dtype)


def comparisons() -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    operands = random.standard_normal((2, 2048, 2048), np.float32)
    # The results stay below 256, where bfloat16's last place is worth 1.
    for dtype, tolerance in (jnp.float32, 1e-3), (jnp.bfloat16, 1):
        yield Comparison(
            f"matmul, {jnp.dtype(dtype)}, 2048^3",
            jax_nki.kernel(tiled_matmul),
            plain_matmul,
            tuple(operands.astype(dtype)),
            1.25,
            tolerance,
            pallas_matmul,
        )
    yield Comparison(
        "compiling a matmul, float32, 4096^3",
        lambda *operands: jax_nki.kernel(lambda a, b: tiled_matmul(a, b))(*operands),
        plain_matmul,
        tuple(random.standard_normal((2, 4096, 4096), np.float32)),
        3,
        1e-3,
        compiling=1,
    )
