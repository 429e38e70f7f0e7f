"""`jax.random` in a body gives JAX's own numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import assert_near, check_in_a_loop, in_a_loop
from jax import lax, random

import jax_nki

KEY = random.key(7)
SHAPES = np.float32([0.3, 1.0, 2.5, 40.0])


@pytest.mark.parametrize("is_partitionable", [True, False])
@pytest.mark.parametrize("make", [random.key, random.PRNGKey])
def test_bits_and_keys_are_exact(make, is_partitionable):
    def fun(key, n):
        keys = random.split(random.fold_in(key, n), 5)
        bits = [random.bits(keys[1], (3, 43), dtype) for dtype in ("uint8", "uint16", "uint32")]
        return keys[::-1], bits, make(n), jax.vmap(lambda k: random.bits(k, ()))(keys), keys[n]

    with jax.threefry_partitionable(is_partitionable):
        check_in_a_loop(fun, make(3), 2)


def test_arrays_of_keys_can_be_rearranged():
    def fun(keys, n):
        grid = jnp.stack([keys, keys[::-1]]).reshape(4, 3).T
        chosen = jnp.where(n > 0, keys, keys.at[n].set(keys[0]))
        return (
            grid,
            chosen,
            keys[jnp.array([4, 1])],
            keys == keys[n],
            jnp.concatenate([keys, keys[:1]]),
        )

    check_in_a_loop(fun, random.split(KEY, 6), 2)


SAMPLERS = {
    "plain": lambda k: [
        getattr(random, name)(k, (5,))
        for name in [
            "uniform",
            "normal",
            "exponential",
            "gumbel",
            "laplace",
            "logistic",
            "cauchy",
            "maxwell",
            "rademacher",
        ]
    ],
    "narrow and complex": lambda k: [
        random.uniform(k, (9,), "bfloat16"),
        random.normal(k, (4,), "complex64"),
    ],
    "integers": lambda k: [
        random.randint(k, (9,), -3, 1000),
        random.bernoulli(k, 0.3, (9,)),
        random.geometric(k, 0.2, (9,)),
    ],
    "choices": lambda k: [
        random.categorical(k, jnp.log(SHAPES), shape=(7,)),
        random.permutation(k, 21),
        random.choice(k, 4, (6,), p=SHAPES / SHAPES.sum()),
        random.choice(k, 9, (3,), replace=False),
    ],
    "transformed": lambda k: [
        random.truncated_normal(k, -1, 2, (5,)),
        random.pareto(k, SHAPES),
        random.rayleigh(k, SHAPES),
        random.wald(k, SHAPES),
        random.weibull_min(k, 1.0, 2.0, (3,)),
        random.triangular(k, 0.0, 1.0, 3.0, (3,)),
        random.lognormal(k, 1.0, (3,)),
    ],
    "gamma": lambda k: [random.gamma(k, SHAPES), random.loggamma(k, SHAPES)],
    "from gamma": lambda k: [
        random.beta(k, SHAPES, 2.0),
        random.dirichlet(k, SHAPES),
        random.t(k, SHAPES, (4,)),
    ],
    "counts": lambda k: [random.poisson(k, SHAPES), random.binomial(k, 90.0, SHAPES / 50)],
    "multinomial": lambda k: random.multinomial(k, 30.0, SHAPES / SHAPES.sum()),
    "matrices": lambda k: [
        random.orthogonal(k, 3),
        random.multivariate_normal(k, SHAPES, jnp.eye(4) + 1),
    ],
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers(name):
    check_in_a_loop(SAMPLERS[name], KEY, tolerance=5e-5)


def test_a_carried_key_under_vmap_and_grad():
    def walk(loop, cond, key, scale, n):
        def step(i, state):
            key, x = state
            key, sub = random.split(key)
            key = cond(i % 2 == 0, lambda k: random.fold_in(k, i), lambda k: k, key)
            return key, jnp.tanh(x + scale * random.normal(sub, (3,)))

        key, x = loop(n, step, (key, jnp.zeros(3)))
        return x.sum(), key

    def ours(key, n):
        def loop(n, *rest):
            return jax_nki.fori_loop(0, n, *rest, max_steps=4)

        return jax.value_and_grad(lambda s: walk(loop, jax_nki.cond, key, s, n), has_aux=True)(0.5)

    def theirs(key, n):
        def loop(*args):
            return lax.fori_loop(0, *args)

        return jax.value_and_grad(lambda s: walk(loop, lax.cond, key, s, n), has_aux=True)(0.5)

    keys, counts = random.split(KEY, 3), [4, 0, 3]
    expected = jax.tree.map(lambda *xs: jnp.stack(xs), *map(theirs, keys, counts))
    assert_near(jax.jit(jax.vmap(ours))(keys, np.int32(counts)), expected)
    with jax_nki.simulate():
        assert_near(jax.jit(jax.vmap(ours))(keys, np.int32(counts)), expected)


def test_a_key_that_a_jitted_function_closes_over():
    draw = jax.jit(lambda n: random.uniform(random.fold_in(KEY, n), (3,)))
    check_in_a_loop(draw, 5)


def test_rbg_is_refused_with_a_remedy():
    with pytest.raises(jax_nki.KernelError, match=r"jax.random.uniform .* rbg .*threefry2x32"):
        in_a_loop(lambda key: random.uniform(key, (3,)))(random.key(0, impl="rbg"))


def test_a_key_from_a_seed_under_x64():
    def fun(seed):
        return random.key(seed), random.key(-5), random.uniform(random.key(7), (3,), jnp.float32)

    with jax.enable_x64():
        check_in_a_loop(fun, np.int32(-3))
