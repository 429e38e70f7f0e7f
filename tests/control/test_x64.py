"""Under `jax_enable_x64`: what 32 bits hold exactly compiles, and the rest is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import close, marked_line

import jax_nki
from jax_nki import KernelError, KernelWarning

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def python_numbers(i, c):
    return jnp.clip(jnp.where(c > 0, c, 0.1), 0, 1.5) / c.std() + jnp.where(c > 1, 1.0, 0.0)


def indices(i, c):
    return c.at[i].set(c[i - 1]) + c[jnp.argmax(c[0]), 0] * i + (i * i % 3 - i // 2)


def masks(i, c):
    counts = (c > 0).sum(0, keepdims=True) + (c > 0).cumsum(1)
    return jnp.tril(c) + jnp.where(jnp.arange(4)[None] < i, c, 0) + counts.astype(c.dtype)


def inner_loop(i, c):
    return lax.fori_loop(0, 2, lambda j, c: c.at[j].add(i + j), c)


@pytest.mark.parametrize("body", [python_numbers, indices, masks, inner_loop])
def test_float32_code_runs_as_in_lax(path, body):
    def run(loop):
        return jax.jit(jax.value_and_grad(lambda x: (loop(1, 4, body, x) * X).sum()))(X)

    close(run(jax_nki.fori_loop), run(lax.fori_loop), 1e-5)


def test_the_index_has_the_type_that_lax_gives_it_and_any_bound_may_be_traced(path):
    seen = []

    def body(i, c):
        seen.append(jax.typeof(i))
        return c + i

    for loop in (lax.fori_loop, jax_nki.fori_loop):
        close(jax.jit(lambda n, loop=loop: loop(0, n, body, X))(4), X + 6)
    assert seen[0] == seen[-1]


def test_ranges_that_differ_only_in_their_bounds_are_told_apart(path):
    def body(i, c):
        return c + i

    for bounds in [(0, 3), (1, 4), (0, 5), (2, 2), (-(2**31), 1 - 2**31)]:
        assert jax_nki.fori_loop(*bounds, body, np.float32(0)) == sum(range(*bounds))


def overflows(i, c):
    return jnp.where(i * 2**30 > 0, c, -c)  # here


def large_constant(i, c):
    return jnp.where(i < 2**40, c, -c)  # here


def computes_in_float64(i, c):
    return c + (i * 0.1).astype(c.dtype)  # here


def truncates_a_float64(i, c):
    return jnp.where(jnp.where(i > 1, 2.0**24 + 1, 0.0).astype(jnp.int32) & 1, c, -c)  # here


def rounds_twice(i, c):
    return c + jnp.where(i > 9, 65519.999999, 2.0).astype(jnp.float16).astype(c.dtype)  # here


def truncates_to_int64(i, c):
    return jnp.where(c.astype(jnp.int64) > 0, c, -c)  # here


@pytest.mark.parametrize(
    "body",
    [
        overflows,
        large_constant,
        computes_in_float64,
        truncates_a_float64,
        rounds_twice,
        truncates_to_int64,
    ],
)
def test_what_32_bits_might_get_wrong_is_refused(body):
    with pytest.warns(KernelWarning, match="64"):
        close(jax_nki.fori_loop(0, 4, body, X), lax.fori_loop(0, 4, body, X))
    with pytest.raises(KernelError, match=r"cast that to \w+32") as error, jax_nki.simulate():
        jax_nki.fori_loop(0, 4, body, X)
    assert marked_line(body) in str(error.value)


@pytest.mark.parametrize("start", [1, 1.0])
def test_a_64_bit_carry_is_refused(start):
    def doubled(i, c):
        return c + c  # here

    def nested(i, c):
        return c + jax_nki.fori_loop(np.int32(0), jnp.int32(i), doubled, start).astype(
            c.dtype
        )  # here

    for body, carry in [(doubled, start), (nested, X)]:
        with pytest.raises(KernelError, match=r"cast that to \w+32") as error, jax_nki.simulate():
            jax_nki.fori_loop(0, 4, body, carry)
        assert "test_x64.py" in str(error.value)


def counted(x, n):
    return jax_nki.fori_loop(0, n, lambda i, c: jnp.sin(c), x, step=2, max_steps=4).sum()


def constant(x, n):
    return jax_nki.fori_loop(0, 3, lambda i, c: jnp.tanh(c) * i, x).sum()


def conditioned(x, n):
    return jax_nki.while_loop(lambda c: c.sum() < n.astype(c.dtype), jnp.exp, x, max_steps=4).sum()


def branched(x, n):
    return jax_nki.cond(n > 2, jnp.sin, jnp.cos, x).sum()


@pytest.mark.parametrize("fun", [counted, constant, conditioned, branched])
def test_32_bit_arguments_give_a_32_bit_neuron_module(fun):
    lanes, n = jax.vmap(fun, (None, 0)), np.int32([3, 4])
    cases = [
        (fun, n[0]),
        (jax.grad(fun), n[0]),
        (lanes, n),
        (jax.grad(lambda *args: lanes(*args).sum()), n),
    ]
    with installed():
        for transformed, trips in cases:
            assert_neuron_accepts(lower_for_neuron(transformed, X, trips))


def random_integers(random, i, depth):
    if not depth:
        constant = random.choice([0, 1, -1, 3, -7, 46341, 2**30, -(2**31), 2**31 - 1])
        return [i + jnp.arange(4), jnp.full(4, i), jnp.full(4, int(constant))][random.integers(3)]
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.bitwise_xor]
    unary = [lax.neg, lax.abs, lax.square, lax.bitwise_not, lax.cumsum, lax.cummax, jnp.flip]
    x = random_integers(random, i, depth - 1)
    if random.random() < 0.3:
        return unary[random.integers(len(unary))](x)
    return binary[random.integers(len(binary))](x, random_integers(random, i, depth - 1))


def test_random_64_bit_arithmetic_is_exact_or_refused():
    seeds, compiled = range(30), 0
    for seed in seeds:

        def body(i, digest, seed=seed):
            x = random_integers(np.random.default_rng(seed), i, 2)
            return digest * 3 + x.astype(jnp.int32) + (x < 0).astype(jnp.int32)

        start = np.zeros(4, np.int32)
        try:
            with jax_nki.simulate():
                found = jax_nki.fori_loop(-3, 3, body, start)
        except KernelError as error:
            assert "cast that to int32" in str(error)
            continue
        compiled += 1
        expected = start
        for i in range(-3, 3):  # Op by op, since XLA's optimizer can crash on a division by zero.
            expected = body(i, expected)
        np.testing.assert_array_equal(found, expected, f"seed {seed}")
    assert len(seeds) / 2 < compiled < len(seeds)
