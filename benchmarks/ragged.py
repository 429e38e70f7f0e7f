"""The ragged ops' references, against the dense JAX that one would write without them."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_nki
from benchmarks.timing import Comparison


def masked_dense_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array
) -> jax.Array:
    batch, kv_heads, length, depth = k.shape
    grouped = q.reshape(batch, kv_heads, -1, depth)
    scores = jnp.einsum("bhgd,bhsd->bhgs", grouped, k, preferred_element_type=jnp.float32)
    is_live = jnp.arange(length)[None, :] < lengths[:, None]
    weights = jax.nn.softmax(scores * depth**-0.5, where=is_live[:, None, None, :])
    return jnp.einsum("bhgs,bhsd->bhgd", weights.astype(v.dtype), v).reshape(q.shape)


def comparisons() -> Iterator[Comparison]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    q, k, v = normal(16, 32, 128), normal(16, 8, 8192, 128), normal(16, 8, 8192, 128)
    lengths = np.linspace(512, 1536, 16).round().astype(np.int32)
    for dtype, tolerance in ((jnp.float32, 1e-5), (jnp.bfloat16, 4e-3)):
        yield Comparison(
            f"decode_attention, 1/8 full, {jnp.dtype(dtype)}",
            jax_nki.decode_attention,
            masked_dense_attention,
            (*(x.astype(dtype) for x in (q, k, v)), lengths),
            goal=0.5,
            tolerance=tolerance,
        )
    sizes = rng.multinomial(4096, rng.dirichlet(np.ones(16))).astype(np.int32)
    yield Comparison(
        "ragged_dot, 16 experts, float32",
        jax_nki.ragged_dot,
        jax.lax.ragged_dot,
        (normal(4096, 1024), normal(16, 1024, 512) / 32, sizes),
        goal=1,
        tolerance=1e-4,
    )
