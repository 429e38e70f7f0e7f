"""A tensor-parallel generate loop, written with `jit` and explicit shardings alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from mesh_support import explicit, normal, simulated

import jax_nki

LAYERS, BATCH, HEADS, DEPTH, WIDTH, VOCABULARY, LENGTH = 2, 2, 4, 8, 32, 64, 8


def weights():
    columns, rows = (None, None, "t"), (None, "t")
    shapes = dict.fromkeys(("q", "k", "v"), (columns, WIDTH, HEADS * DEPTH))
    shapes |= {
        "o": (rows, HEADS * DEPTH, WIDTH),
        "up": (columns, WIDTH, 64),
        "down": (rows, 64, WIDTH),
    }
    layers = {
        name: normal(LAYERS, m, n, spec=spec, seed=seed) * m**-0.5
        for seed, (name, (spec, m, n)) in enumerate(shapes.items())
    }
    return normal(VOCABULARY, WIDTH, spec=("t",)), layers, normal(WIDTH, VOCABULARY, spec=rows)


def masked_attention(q, k, v, lengths):
    scores = jnp.einsum("bhd,bhsd->bhs", q, k) * DEPTH**-0.5
    is_live = jnp.arange(LENGTH) < lengths[:, None, None]
    return jnp.einsum("bhs,bhsd->bhd", jax.nn.softmax(jnp.where(is_live, scores, -1e30)), v)


def generate(attend, temperature, w, first, count):
    embedding, layers, head = w

    def step(carry):
        i, tokens, caches, key = carry

        def layer(x, xs):
            p, caches = xs
            y = x * lax.rsqrt((x * x).mean(-1, keepdims=True))
            q, *new = ((y @ p[name]).reshape(BATCH, HEADS, 1, DEPTH) for name in "qkv")
            pairs = zip(caches, new, strict=True)
            caches = [lax.dynamic_update_slice_in_dim(old, row, i, 2) for old, row in pairs]
            mixed = attend(q[:, :, 0], *caches, jnp.full(BATCH, i + 1)).reshape(BATCH, -1)
            x += jnp.dot(mixed, p["o"], out_sharding=P("d"))
            return x + jnp.dot(jax.nn.silu(x @ p["up"]), p["down"], out_sharding=P("d")), caches

        x = embedding.at[tokens[:, i]].get(out_sharding=P("d"))
        x, caches = lax.scan(layer, x, (layers, caches))
        key, drawn = jax.random.split(key)
        logits = x @ head + temperature * jax.random.gumbel(drawn, (BATCH, VOCABULARY))
        token = logits.argmax(1)
        return i + 1, lax.dynamic_update_index_in_dim(tokens, token, i + 1, 1), caches, key

    empty = jnp.zeros((LAYERS, BATCH, HEADS, LENGTH, DEPTH), out_sharding=P(None, "d", "t"))
    start = 0, jnp.pad(first[:, None], ((0, 0), (0, LENGTH - 1))), [empty, empty], jax.random.key(0)
    return lax.while_loop(lambda c: (c[0] < count) & (c[1][:, c[0]] != 1).any(), step, start)[1]


@pytest.mark.usefixtures("numpy_promotion")
@pytest.mark.parametrize(
    ("attend", "temperature", "lnc"), [(masked_attention, 0, 1), (jax_nki.decode_attention, 5, 2)]
)
def test_the_tokens_are_those_of_plain_jax(attend, temperature, lnc):
    with explicit(d=2, t=4):
        args = weights(), jax.device_put(np.int32([5, 40]), P("d")), LENGTH - 1
        expected = jax.jit(lambda *xs: generate(masked_attention, temperature, *xs))(*args)
        with simulated(lnc):
            ours = jax_nki.on_chip(lambda *xs: generate(attend, temperature, *xs))
            report = jax_nki.profile(jax.jit(ours), *args)
    assert report.result.tolist() == expected.tolist() and len(set(np.ravel(expected))) > 4
    assert [each.name for each in report.kernels] == ["while_loop"]
    # Only activations travel: far less than one device's share of one matrix in each step.
    assert report.ring_bytes < (LENGTH - 1) * WIDTH * 64 * 4 // 4
