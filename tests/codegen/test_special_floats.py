"""Subnormals count as zero, and zeros have their sign, as in XLA's arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from codegen_support import as_kernel, assert_same, check, exactly
from jax import lax

import jax_nki

TINY = 2.0**-126
SIZES = [0, 2.0**-133, 0.75 * TINY, TINY, 1e-20, 0.5, 1, 3, 1e30, 3e38, np.inf]


def pairs(dtype):
    values = np.array([*SIZES, *np.negative(SIZES), np.nan]).astype(jnp.dtype(dtype))
    return [np.ascontiguousarray(each) for each in np.meshgrid(values, values)]


def with_constants(cases):
    """Each function of two arrays, and the same with a constant on either side."""
    found = dict(cases)
    for name, f in cases.items():
        for c in (0.0, -0.0, 2.0**-130, TINY, 1e30):
            found[name, "x", str(c)] = lambda x, _, f=f, c=c: f(x, np.array(c, x.dtype))
            found[name, str(c), "x"] = lambda x, _, f=f, c=c: f(np.array(c, x.dtype), x)
    return found


def flushed(x):
    x = np.asarray(x).astype(np.float64)
    return np.where(np.abs(x) < TINY, np.copysign(0, x), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_operations_agree_with_numpy_on_flushed_operands(dtype):
    """XLA is no judge here: it folds constants, and may cast to bool, without flushing."""
    names = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
    names |= {"ge": "greater_equal", "mul": "multiply", "div": "divide", "atan2": "atan2"}
    ours = with_constants({name: getattr(lax, name) for name in names})
    theirs = with_constants(
        {k: lambda x, y, v=v: getattr(np, v)(flushed(x), flushed(y)) for k, v in names.items()}
    )
    ours["bool"], theirs["bool"] = lambda x, _: x.astype(bool), lambda x, _: flushed(x) != 0
    x, y = pairs(dtype)
    results = as_kernel(lambda x, y: [f(x, y) for f in ours.values()], x, y)(x, y)
    for (name, f), found in zip(theirs.items(), results, strict=True):
        with np.errstate(all="ignore"):
            assert_same(found, f(x, y).astype(found.dtype), str(name))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_jumps_at_zero_agrees_with_lax(dtype):
    unary = {name: getattr(lax, name) for name in ["sign", "floor", "ceil", "log", "sqrt", "rsqrt"]}
    unary |= {"inverse": lambda x: x**-1}
    cases = {name: lambda x, _, f=f: f(x) for name, f in unary.items()}
    cases |= {
        "argmax": lambda x, y: jnp.argmax(jnp.stack([x, y]), 0),
        "argmin": lambda x, y: jnp.argmin(jnp.stack([x, y]), 0),
        "underflow": lambda x, y: x * y > 0,
        "dot": lambda x, y: jnp.stack([x[0], 0 * jnp.ones_like(x[0])], 1) @ y.T[:2] > 0,
        "prod": lambda x, y: jnp.stack([x, y]).prod(0),
        "top_k of products": lambda x, y: lax.top_k(jnp.abs(x[:4, :9]) * 2.0**-60 * 2.0**-8, 3)[1],
        "bits of a product": lambda x, y: (x * 0.25).view(f"uint{8 * x.itemsize}")[:, :-1],
        "bits": lambda x, y: jnp.where(y > 0, x, y).view(f"uint{8 * x.itemsize}"),
    }
    check(cases, *pairs(dtype))


def test_the_larger_of_two_zeros_is_the_positive_one():
    x, y = (np.float32(each) for each in ([0.0, 0.0, -0.0, -0.0], [0.0, -0.0, 0.0, -0.0]))
    cases = {
        "max": (lax.max, [0, 0, 0, 1]),
        "min": (lax.min, [0, 1, 1, 1]),
        "relu": (lambda _, y: lax.max(0.0, y), [0, 0, 0, 0]),
        "min with 0": (lambda _, y: lax.min(y, 0.0), [0, 1, 0, 1]),
        "max with -0": (lambda _, y: lax.max(y, -0.0), [0, 1, 0, 1]),
    }
    results = as_kernel(lambda x, y: [f(x, y) for f, _ in cases.values()], x, y)(x, y)
    assert [np.signbit(each).tolist() for each in results] == [each for _, each in cases.values()]


def test_the_entropy_of_a_probability_that_underflows():
    def step(_, state):
        return state[0], jax.scipy.special.entr(jax.nn.softmax(state[0])).sum()

    logits = np.float32([0, -90, -1])
    with jax_nki.simulate():
        _, found = jax_nki.fori_loop(0, 1, step, (logits, 0.0))
    assert_same(found, np.float32(scipy.special.entr(scipy.special.softmax([0.0, -1])).sum()))


@pytest.mark.parametrize("test", [lambda x: x > 0, lambda x: x != 0, lambda x: 2 * x > x])
def test_a_decay_reaches_zero(test):
    def run(control, x):
        return control.while_loop(lambda s: test(s[0]), lambda s: (s[0] * 0.9, s[1] + 1), (x, 0))

    with jax_nki.simulate(max_trips=2000):
        assert [each.item() for each in run(jax_nki, 1.0)] == [0, 829]
    assert [each.item() for each in exactly(functools.partial(run, lax), 1.0)] == [0, 829]


def test_a_result_that_underflows_is_zero():
    def results(x):
        def lane(x):
            return jax_nki.while_loop(lambda c: c > 0, lambda c: c * 0.9, x)

        def once(step):
            return jax_nki.fori_loop(0, 1, step, x)

        return (
            jax.vmap(lane)(x),
            once(lambda _, c: jnp.maximum(c * 1e-3, -1)),
            once(lambda _, c: -abs(c * 1e-3)),
            once(lambda i, c: jax_nki.cond(i < 1, lambda: c * 1e-3, lambda: c)),
        )

    with jax_nki.simulate():
        assert not np.any(jax.jit(results)(np.float32([1e-36, 3e-37])))


def test_a_subnormal_that_is_only_moved_keeps_its_bits():
    x = np.float32([1e-40, -1e-45, 2])

    @jax.jit
    def run(x, n):
        return (
            jax_nki.fori_loop(0, n, lambda _, c: c * 0.5, x),
            jax_nki.fori_loop(0, n + 2, lambda _, c: c[::-1], x),
            jax_nki.cond(n > 0, lambda x: x * 0.5, lambda x: x, x),
        )

    with jax_nki.simulate():
        assert all(np.asarray(each).tobytes() == x.tobytes() for each in run(x, 0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_functions_keep_the_sign_of_a_zero(dtype):
    """A later division makes it matter: `jax.random.binomial` divides by `log1p(-0.0)`."""
    names = "log1p expm1 sin tan asin atan sinh tanh asinh atanh erf erf_inv sqrt cbrt floor ceil"
    functions = [getattr(lax, name) for name in (*names.split(), "round", "sign")]
    x = np.array([0.0, -0.0]).astype(dtype)
    results = as_kernel(lambda x: [f(x) for f in functions], x)(x)
    assert not [f for f, y in zip(functions, results, strict=True) if y.tobytes() != x.tobytes()]
