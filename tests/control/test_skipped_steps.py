"""Steps and branches that a lane skips put no NaN in a gradient, whoever batched them and when."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import close

from jax_nki import on_chip

# The first lane ends at 0 and the last starts below it, so the next step of either has no slope.
STARTS, TRIPS, WEIGHT = np.float32([1, 100, -4]), np.int32([1, 2, 0]), np.float32(1)


def roots(c, weight, n):
    return lax.fori_loop(0, n, lambda i, c: weight * jnp.sqrt(c) - 1, c)


def roots_by_branches(c, weight, n):
    for i in range(2):
        c = lax.cond(i < n, lambda c: weight * jnp.sqrt(c) - 1, lambda c: c, c)
    return c


def unrolled(starts, weight):
    return sum(roots(c, weight, int(n)) for c, n in zip(starts, TRIPS, strict=True))


def own_jvp(fun):
    """One loop or branch computes both the values and the tangents."""
    custom = jax.custom_jvp(fun)
    custom.defjvp(lambda xs, ts: jax.jvp(lambda c, w: fun(c, w, xs[2]), xs[:2], ts[:2]))
    return custom


def own_vjp(fun):
    custom = jax.custom_vjp(fun)

    def backward(saved, g):
        slopes = jax.jacfwd(fun, (0, 1))(*saved)
        return g * slopes[0], g * slopes[1], None

    custom.defvjp(lambda *args: (fun(*args), args), backward)
    return custom


def lanes(fun):
    return jax.vmap(fun, (0, None, 0))


def lanes_of_lanes(fun):
    def run(c, weight, n):
        twice = jax.vmap(lanes(fun), (0, None, 0))(jnp.stack([c, c]), weight, jnp.stack([n, n]))
        return twice.mean(0)

    return run


def chip(fun):
    return on_chip(fun, max_steps=4)


def check(batched):
    def total(starts, weight, trips):
        return batched(starts, weight, trips).sum()

    run = jax.value_and_grad(total, (0, 1))
    expected = jax.value_and_grad(unrolled, (0, 1))(STARTS, WEIGHT)
    assert expected[1][0][0] == 0.5
    close(jax.jit(run)(STARTS, WEIGHT, TRIPS), expected)
    return run


@pytest.mark.parametrize(
    "batched",
    [
        chip(lanes(roots)),
        chip(lanes_of_lanes(roots)),
        chip(lanes(jax.checkpoint(roots))),
        chip(lanes(roots_by_branches)),
        chip(lanes(own_vjp(roots))),
        chip(lanes(own_jvp(roots))),
        lanes(chip(own_jvp(roots))),
        lanes(chip(own_jvp(roots_by_branches))),
        lanes_of_lanes(chip(own_jvp(roots))),
        lambda *args: jax.checkpoint(lanes(chip(own_jvp(roots))))(*args),
        chip(lanes(chip(roots))),
    ],
)
def test_the_gradient_is_that_of_the_steps_taken(path, batched):
    run = check(batched)
    if path == "reference":
        with installed():
            assert_neuron_accepts(lower_for_neuron(run, STARTS, WEIGHT, TRIPS))


def test_on_chip_and_plain_jax_do_not_share_a_batched_trace():
    jitted = jax.jit(roots)
    for batched in (lanes(jitted), jax.jit(lanes(jitted))):
        before = str(jax.make_jaxpr(batched)(STARTS, WEIGHT, TRIPS))
        check(chip(batched))
        assert str(jax.make_jaxpr(batched)(STARTS, WEIGHT, TRIPS)) == before
        assert "nki" not in before


def test_lanes_that_agree_keep_one_counter():
    def counted(c, n):
        return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0, c))

    close(chip(jax.vmap(counted, (0, None), (None, 0)))(STARTS, 3), (3, 8 * STARTS))


def test_a_jaxpr_that_was_batched_beforehand_still_runs(path):
    jaxpr = jax.make_jaxpr(lanes(roots))(STARTS, WEIGHT, TRIPS)

    def total(starts):
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, starts, WEIGHT, TRIPS)[0].sum()

    expected = jax.value_and_grad(unrolled)(STARTS, WEIGHT)
    close(jax.jit(jax.value_and_grad(chip(total)))(STARTS), expected)


def test_second_derivatives_and_jacobians_of_a_custom_rule():
    batched = lanes(chip(own_jvp(roots)))

    def total(starts, weight):
        return batched(starts, weight, TRIPS).sum()

    def derivatives(fun):
        inner = jax.jacfwd(fun, 1)
        return jax.hessian(fun, 1), jax.grad(inner, 1), jax.jacfwd(inner, 1)

    for found, expected in zip(derivatives(total), derivatives(unrolled), strict=True):
        close(jax.jit(found)(STARTS, WEIGHT), expected(STARTS, WEIGHT))


def test_a_batched_linear_loop_transposes():
    def linear(x, scale, n):
        return lax.fori_loop(0, n, lambda i, c: c * scale[i], x)

    scales = np.float32([[2, np.inf], [3, 5], [np.nan, np.nan]])
    batched = jax.vmap(chip(linear), (None, 0, 0))
    transposed = jax.linear_transpose(lambda x: batched(x, scales, TRIPS), 1.0)
    close(jax.jit(transposed)(jnp.ones(3)), 2 + 15 + 1)
