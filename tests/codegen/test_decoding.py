"""Loops over a model's layers, which stream their weights and update a cache in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import exactly, whole_numbers
from jax import lax

import jax_nki

LAYERS, HEADS, DEPTH = 3, 4, 128
WRITES = {
    "slice": lambda cache, new, i: lax.dynamic_update_slice(cache, new[:, :, None], (0, 0, i, 0)),
    "index": lambda cache, new, i: cache.at[:, :, i].set(new),
    "each": lambda cache, new, i: cache.at[(at := jnp.arange(len(new))), :, i + at].set(new),
}


def decode(control, write, group, n, x, weights, caches):
    """Attention with a sign in place of the softmax, so that every sum is exact."""

    def layer(i, x, state):
        w, (k, v) = state
        q = jnp.sign(x @ w).reshape(len(x), HEADS, -1, DEPTH)
        k, v = write(k, q[:, :, 0], i), write(v, -q[:, :, -1], i)
        scores = jnp.sign(jnp.einsum("bkgh,bksh->bkgs", q[:, :, :group], k))
        mixed = jnp.sign(jnp.einsum("bkgs,bksh->bkgh", scores, v))
        return jnp.broadcast_to(mixed[:, :, -1:] * mixed[:, :, :1], q.shape).reshape(x.shape), (
            k,
            v,
        )

    def step(i, state):
        return lax.scan(functools.partial(layer, i), state[0], (weights, state[1]))

    return control.fori_loop(0, n, step, (x, caches))


@pytest.mark.parametrize(
    ("write", "batch", "group", "length", "lnc"),
    [
        ("slice", 1, 4, 2048, 2),
        ("slice", 3, 1, 1536, 2),
        ("index", 2, 2, 1000, 1),
        ("each", 4, 4, 1024, 2),
    ],
)
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_a_token_reads_its_weights_and_cache_once(
    write, batch, group, length, lnc, is_unrolled, monkeypatch
):
    if not is_unrolled:
        monkeypatch.setattr("jax_nki.codegen.tuning.UNROLLED_INSTRUCTIONS", 0)
    draw, width = (
        functools.partial(whole_numbers, np.random.default_rng(0), size=1),
        4 * HEADS * DEPTH,
    )
    x, weights = draw((batch, width), "bfloat16"), draw((LAYERS, width, width), "bfloat16")
    caches = tuple(draw((LAYERS, batch, HEADS, length, DEPTH), "bfloat16") for _ in "kv")
    run = jax.jit(functools.partial(decode, jax_nki, WRITES[write], group))
    monkeypatch.setattr("jax_nki.codegen.tuning.MOSTLY_STREAMED", 0)  # As a larger model's are.
    with jax_nki.target("trn2", lnc=lnc):
        short, long = (jax_nki.profile(run, n, x, weights, caches) for n in (1, 2))
    expected = exactly(functools.partial(decode, lax, WRITES[write], group), 2, x, weights, caches)
    jax.tree.map(np.testing.assert_array_equal, long.result, expected)
    needed = weights.nbytes + 2 * caches[0].nbytes
    assert needed <= long.hbm_bytes - short.hbm_bytes < 1.02 * needed
    seconds = long.busy_seconds["DMA"] - short.busy_seconds["DMA"]
    assert seconds < 1.25 * needed / (lnc * 368e9)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_row_keeps_its_old_value_for_those_who_read_it_later(reverse):
    stack = whole_numbers(np.random.default_rng(0), (3, 512, 512))

    def layer(total, rows):
        row, other = rows
        once = row.at[total.astype("int32") % 7].set(9.0)
        twice = lax.dynamic_update_slice(once, other[:2], (5, 0))
        return total + row.sum() - once.max(), (other.sum(0), twice, other, once)

    def run(control, n, stack):
        def step(_, state):
            total, (sums, twice, other, once) = lax.scan(
                layer, state[0], state[1:], reverse=reverse
            )
            return total + sums.sum() + once.sum(), other, twice

        return control.fori_loop(0, n, step, (0.0, stack, -stack))

    with jax_nki.simulate():
        found = jax.jit(functools.partial(run, jax_nki))(2, stack)
    jax.tree.map(np.testing.assert_array_equal, found, run(lax, 2, stack))
