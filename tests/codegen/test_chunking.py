"""Temporaries too large for SBUF, which are made a part at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import whole_numbers
from jax import lax
from support import close

import jax_nki
from jax_nki.codegen import tuning


def k_means(centres, points):
    distances = ((points[:, None] - centres[None]) ** 2).sum(-1)
    members = jax.nn.one_hot(distances.argmin(1), len(centres))
    return members.T @ points / (members.sum(0)[:, None] + 1)


def attention(q, k):
    return jax.nn.softmax(q @ k.T / 64) @ k


def attention_gradient(q, k):
    return jax.grad(lambda q: attention(q, k).sum())(q)


def kernel_product(v, x):
    return jnp.exp(-((x[:, None] - x[None]) ** 2)) @ v / len(v)


BODIES = {
    k_means: ((64, 64), (1024, 64)),
    attention: ((2048, 32), (2048, 32)),
    attention_gradient: ((2048, 32), (2048, 32)),
    kernel_product: ((3000,), (3000,)),
    (lambda x, y: (x[:, :, None] + y[None]).min(1)): ((160, 160), (160, 160)),
    (lambda x, y: x * jnp.abs(x[:, None] - y[None]).mean()): ((64, 64), (1000, 64)),
    (lambda x, y: (x.astype("int32") @ y.astype("int32")).astype(x.dtype)): 2 * [(160, 160)],
}


@pytest.mark.parametrize("body", BODIES)
def test_a_large_temporary_of_small_operands_needs_no_hbm(body):
    rng = np.random.default_rng(0)
    x, y = (whole_numbers(rng, shape, size=3) for shape in BODIES[body])
    run = jax.jit(lambda x, y, n: jax_nki.fori_loop(0, n, lambda _, x: body(x, y), x))
    short, long = (jax_nki.profile(run, x, y, trips) for trips in (1, 2))
    close(short.result, body(jnp.asarray(x), jnp.asarray(y)), 1e-5)
    assert short.hbm_bytes == long.hbm_bytes


def random_step(seed, a, b, c):
    """Grows outer products of three matrices, and uses them up. Every value is a small integer."""
    rng = np.random.default_rng(seed)
    pick = lambda items: items[rng.integers(len(items))]  # noqa: E731
    cubes = [a[:, :, None] - b[None], c[:, None] + b[None], a[:, :, None] * c[:, None]]
    flats = [jnp.clip(a @ b, -3, 3)]

    def centred(x):
        return x - x.max(pick([0, 1, 2, (0, 2), (0, 1, 2)]), keepdims=True)

    changes = [
        centred,
        jax.jit(jnp.abs),
        lambda x: jnp.where(x > 0, pick(cubes), -x),
        lambda x: jnp.minimum(x, pick(flats)[:, None]),
        lambda x: x.transpose(2, 0, 1).transpose(1, 2, 0) + pick(cubes),
        lambda x: jnp.flip(x, pick([0, 1, 2])),
        lambda x: x + x.argmin(1)[:, None].astype(x.dtype) % 3,
        lambda x: lax.fori_loop(0, 2, lambda _, y: y - x, x),
    ]
    uses = [
        lambda x: x.sum(pick([0, 1, 2, (0, 1), (1, 2), (0, 2), (0, 1, 2)])),
        lambda x: x.transpose(2, 1, 0).min(pick([0, 2, (0, 1, 2)])),
        lambda x: (x > 0).any(pick([1, (0, 2)])),
        lambda x: jnp.einsum("ijk,ik->ij", x, c),
        lambda x: jnp.einsum("ijk,ijk->k", x, pick(cubes)),
        lambda x: jnp.einsum("jk,ijk->i", b.astype("int32"), x.astype("int32")),
        lambda x: x.sum(1, keepdims=True).squeeze(1) @ b.T,
    ]
    for _ in range(4):
        cubes.append(pick(changes)(pick(cubes)))
    return [pick(uses)(x) for x in (*cubes[-3:], cubes[0])]


@pytest.mark.parametrize("seed", range(8))
def test_random_parts_agree_with_lax(monkeypatch, seed):
    monkeypatch.setattr(tuning.Budget, "chunked_size", 1000)
    monkeypatch.setattr(tuning.Budget, "chunk_size", 1500)
    rng = np.random.default_rng(seed)
    i, j, k = rng.permutation([rng.integers(2, 8), rng.integers(8, 20), rng.integers(30, 50)])
    a, b, c = (whole_numbers(rng, shape, size=2) for shape in [(i, j), (j, k), (i, k)])

    def run(control, a, b, c, trips):
        def step(_, state):
            return -state[0], random_step(seed, state[0], b, c)

        start = jax.tree.map(jnp.zeros_like, random_step(seed, a, b, c))
        return control.fori_loop(0, trips, step, (a, start))

    with jax_nki.simulate():
        found = jax.jit(functools.partial(run, jax_nki))(a, b, c, 2)
    close(found, jax.jit(functools.partial(run, lax))(a, b, c, 2), 0)


def test_a_long_chain_after_a_large_temporary_compiles():
    def step(_, x):
        y = (x[:, None] * x[None]).max(1)
        for _ in range(600):
            y = -y
        return y

    x = whole_numbers(np.random.default_rng(0), 1100)
    with jax_nki.simulate():
        close(jax_nki.fori_loop(0, 1, step, x), np.outer(x, x).max(1), 0)
