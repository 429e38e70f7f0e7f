"""A callback that only raises, in a branch, is a run-time check: reaching it is a fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_nki


def error_if(x, pred, which=0):
    def fail(which):
        raise ValueError(["too small", "too large"][int(which)])

    return lax.cond(
        pred, lambda: x + jax.pure_callback(fail, np.zeros(jnp.shape(x), "f"), which), lambda: x
    )


def doubling(x, n):
    def step(state):
        i, x = state
        return i + 1, error_if(2 * x, (x > 100).any() | (x < 0).any(), (x > 0).any().astype(int))

    return jax_nki.while_loop(lambda state: state[0] != n, step, (0, x))


def test_a_check_that_passes_changes_nothing_and_makes_no_branch():
    report = jax_nki.profile(jax.jit(doubling), jnp.ones(3), 4)
    assert report.result[1].tolist() == [16] * 3
    assert (
        "if_else" not in report.kernels[0].source and "device_print" not in report.kernels[0].source
    )


@pytest.mark.parametrize(("start", "message"), [(1.0, "too large"), (-1.0, "too small")])
def test_a_failure_ends_the_loop_poisons_it_and_names_the_line(start, message):
    with (
        pytest.raises(RuntimeError, match=rf"test_checks.py:\d+: a run-time check .*: {message}"),
        jax_nki.simulate(),
    ):
        trips, x = jax.jit(doubling)(jnp.full(3, start), -1)
    assert np.isnan(x).all() and trips == 4


@pytest.mark.parametrize("limit", [5, 100])
def test_checks_in_a_condition_a_scan_and_a_branch(limit):
    def fun(x, limit):
        def step(x):
            def inner(x):
                return lax.scan(lambda c, _: (error_if(c + 1, c > limit), None), x, length=3)[0]

            def untaken(x):
                return error_if(x, x == x)

            return lax.switch((x < 0).astype(int), [inner, untaken, jnp.sin], x)

        return lax.while_loop(lambda x: error_if(x, x > 50) < 10, step, x)

    run = jax.jit(jax_nki.on_chip(fun))
    if limit == 100:
        assert jax_nki.profile(run, 0.0, limit).result == 12
    else:
        with pytest.raises(RuntimeError, match="too small"):
            jax_nki.profile(run, 0.0, limit)


def test_a_callback_whose_result_is_unused_is_a_check():
    def fun(x):
        return jax_nki.cond(x < 0, lambda: (io_callback(print, None, x), x)[1], lambda: x + 1)

    assert jax_nki.profile(fun, 1.0).result == 2
    with pytest.raises(RuntimeError, match="it reached io_callback"):
        jax_nki.profile(fun, -1.0)


@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_a_callback_that_computes_is_refused_by_name(callback, in_a_branch):
    def step(i, x):
        def compute():
            return callback(np.linalg.inv, jax.typeof(x), x)  # It raises, but only on some inputs.

        return lax.cond(i > 0, compute, lambda: x) if in_a_branch else compute()

    with pytest.raises(jax_nki.KernelError, match=f"{callback.__name__}.* cannot call the host"):
        jax_nki.profile(lambda x: jax_nki.fori_loop(0, 2, step, x), jnp.eye(2))


def test_a_failure_on_one_device_does_not_hang_the_others():
    @jax.shard_map(
        mesh=jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)),
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    def fun(x):
        def step(s):
            return (s[0] + 1, error_if(s[1], s[1][0] < 0) + 0 * lax.psum(s[1], "x"))

        return jax_nki.while_loop(lambda s: s[0] < 3, step, (0, x))[1]

    with pytest.raises(RuntimeError, match="too small"), jax_nki.simulate():
        found = jax.jit(fun)(jnp.float32([1, -1, 2, 3]))
    np.testing.assert_array_equal(found, [1, np.nan, 2, 3])
