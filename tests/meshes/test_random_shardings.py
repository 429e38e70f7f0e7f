"""Random bodies on randomly sharded arrays, against the same steps on one device."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from mesh_support import explicit, simulated
from support import close

from jax_nki import fori_loop

SHAPE = (8, 8, 8)
ENTRIES = [None, "a", "b", "c", ("a", "b"), ("c", "a"), ("b", "c", "a")]
SPECS = [
    P(*spec)
    for spec in itertools.product(ENTRIES, repeat=3)
    if len(axes := [a for each in spec for a in each or ()]) == len(set(axes))
]
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:8").split(":")))


def random_step(random, is_split):
    """A function of two arrays of `SHAPE`. The same draws give it with shardings and without."""
    spec, other = (SPECS[i] for i in random.integers(len(SPECS), size=2))
    dim, ids = int(random.integers(3)), random.integers(-8, 8, size=8)
    out = {"out_sharding": spec} if is_split else {}
    rows = (slice(None),) * dim + (ids,)
    product = random.choice(["bik,bkj->bij", "kib,kjb->jbi", "ikb,jlb->ijb"])

    def put(x, spec):
        return jax.reshard(x, spec) if is_split else x

    def like(y, x):
        return put(y, jax.typeof(x).sharding.spec)

    def whole(x):
        return put(x, P(*(None if i == dim else each for i, each in enumerate(spec))))

    def branch(x, y):
        return lax.cond(like(y, x).sum() > 0, lambda: put(x, spec), lambda: put(y, spec) * 2)

    def scanned(x, y):
        ys = put(y, P(None, *other[1:]))
        return lax.scan(lambda c, row: (jnp.sin(c + row), c), ys[0], ys)[1] + like(x, ys)

    steps = [
        lambda x, y: put(x, spec),
        lambda x, y: x * like(y, x),
        lambda x, y: jnp.einsum(product, x, put(y, other), **out) / 8,
        lambda x, y: x - x.mean(dim, keepdims=True),
        lambda x, y: jax.nn.softmax(x, dim),
        lambda x, y: x + like(y, x).argmax(dim, keepdims=True) / 8,  # Rounding cannot tie `y`.
        lambda x, y: x.transpose(1, 2, 0),
        lambda x, y: whole(x).cumsum(dim) / 2,
        lambda x, y: jnp.roll(whole(x), 3, dim),
        lambda x, y: x.at[rows].get(**out),
        lambda x, y: x.at[rows].add(put(y, other), **out),
        branch,
        scanned,
    ]
    return steps[random.integers(len(steps))], put


def program(seed, is_split, x, y, count):
    def body(_, x):
        random, z = np.random.default_rng(seed), x
        for _ in range(4):
            step, put = random_step(random, is_split)
            z = step(z, y)
        return put(jnp.tanh(z), jax.typeof(x).sharding.spec)

    return fori_loop(0, count, body, x, max_steps=2) if is_split else body(1, body(0, x))


@pytest.mark.usefixtures("numpy_promotion")
@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
    random = np.random.default_rng([seed, 1])
    arrays = [random.normal(size=SHAPE).astype(np.float32) for _ in range(2)]

    def run(is_split, x, y, count):
        result, pull_back = jax.vjp(lambda *xs: program(seed, is_split, *xs, count), x, y)
        return result, pull_back(result) if seed % 2 else ()

    expected = jax.jit(run, static_argnums=0)(False, *arrays, 2)
    with explicit(a=2, b=2, c=2), simulated(1 + seed // 2 % 2):
        arrays = [jax.device_put(x, SPECS[random.integers(len(SPECS))]) for x in arrays]
        found = jax.jit(run, static_argnums=0)(True, *arrays, 2)
    close(found, expected, 1e-3)
    assert jax.typeof(found[0]) == jax.typeof(arrays[0])
