"""Which loops are unrolled or flattened and which branches are skipped, with `lax`'s values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import assert_near
from jax import lax

import jax_nki
from jax_nki.profiling.model.cost import TRIP_SECONDS

X = np.linspace(0.1, 0.9, 6, dtype=np.float32)
VERSIONS = pytest.mark.parametrize("version", ["0.7", "0.8"])


def profiled(fun, *args, version=None):
    """Runs `lax` code on the executor, and checks its values."""
    with jax_nki.target(nki_version=version):
        report = jax_nki.profile(jax.jit(jax_nki.on_chip(fun)), *args)
    assert_near(report.result, jax.jit(fun)(*args))
    return report


def loops_in(report):
    (kernel,) = report.kernels
    return kernel.source.count("nl.fori_loop(") + kernel.source.count("nl.while_loop(")


def counted(count, step, x):
    return lax.fori_loop(0, count, step, x)


def tested(count, step, x):
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(*c)), (0, x))[1]


tested.__test__ = False


@VERSIONS
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([counted, tested], repeat=2)))
def test_a_nest_becomes_one_loop(outer, inner, version):
    def fun(x, n):
        def step(i, x):
            y = inner(i % 3, lambda j, y: jnp.tanh(y + j * x), 2 * x)  # Some take no steps.
            return x / 2 + y.at[i].add(1)

        return outer(n, step, x)

    for n in (0, 5):
        assert loops_in(profiled(fun, X, n, version=version)) == 1


def test_three_loops_and_a_long_reversed_scan_become_one():
    def fun(x, n):
        def scan(x):
            return lax.scan(lambda c, y: (c / 2 + y, None), x[0], jnp.arange(600.0), reverse=True)

        return counted(n, lambda i, x: counted(i, lambda j, x: x + scan(x)[0] / 99, x), x)

    assert loops_in(profiled(fun, X, 3)) == 1


def test_a_nest_is_kept_if_each_inner_step_would_repeat_a_matmul():
    w = np.eye(512, dtype=np.float32)

    def fun(x, n):
        return counted(n, lambda i, x: counted(i, lambda j, y: y + 1, x @ w), x)

    report = profiled(fun, w, 3)
    assert loops_in(report) == 2 and report.macs == 3 * 512**3


def test_a_longer_scan_is_no_larger():
    def instructions(length):
        def scan(c):
            return lax.scan(lambda c, y: (jnp.tanh(c + y), None), c, np.ones((length, 6), "f"))[0]

        return profiled(lambda x, n: counted(n, lambda _, c: scan(c), x), X, 2).instructions

    assert instructions(4000) <= instructions(1000) < 200


def test_a_small_loop_with_constant_bounds_is_unrolled():
    def fun(x, n):
        return counted(n, lambda _, c: jax_nki.fori_loop(1, 4, lambda j, c: c * j, c), x)

    report = profiled(fun, X, 2)
    assert loops_in(report) == 1 and report.busy_seconds["loop"] == pytest.approx(2 * TRIP_SECONDS)


@VERSIONS
@pytest.mark.parametrize("lnc", [1, 2])
def test_a_costly_branch_is_skipped_where_nki_can(version, lnc):
    w = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32) / 16

    def step(i, c):
        return lax.cond(i % 8 == 0, lambda: jnp.tanh(c @ w), lambda: c) + 0.25

    with jax_nki.target(lnc=lnc):
        report = profiled(lambda x, n: counted(n, step, x), w, 16, version=version)
    assert report.macs == lnc * 256**3 * (2 if version == "0.8" else 16)
    assert ("nl.if_else" in report.kernels[0].source) == (version == "0.8") and loops_in(
        report
    ) == 1


def test_a_skipped_branch_updates_a_large_array_in_place():
    def step(i, state):
        def write(cache, x):
            return (cache.at[i].set(x @ x), x + 1)

        return lax.switch(
            i % 3, [write, lambda c, x: (c, x), lambda c, x: (c.at[0].set(x), -x)], *state
        )

    def fun(cache, x, n):
        return counted(n, step, (cache, x))

    cache, x = np.zeros((64, 256, 256), np.float32), np.eye(256, dtype=np.float32)
    few, many = (profiled(fun, cache, x, n).hbm_bytes for n in (3, 9))
    assert many - few < cache.nbytes  # Six more trips do not copy it even once.


@pytest.mark.parametrize("unroll", [2, 3, 16])
def test_unroll_with_traced_bounds_and_a_gradient(unroll):
    def step(i, c):
        return jnp.sin(c) + i / 8

    def ours(x, n):
        return jax_nki.fori_loop(2, n, step, x, step=2, max_steps=8, unroll=unroll).sum()

    ours = jax.jit(jax.value_and_grad(ours))
    for n in (0, 7, 14):
        expected = jax.value_and_grad(
            lambda x, n=n: counted(len(range(2, n, 2)), lambda k, c: step(2 + 2 * k, c), x).sum()
        )(X)
        assert_near(jax_nki.profile(ours, X, n).result, expected)


def test_unroll_takes_fewer_trips():
    def trip_seconds(n, unroll):
        def loop(x):
            return jax_nki.fori_loop(0, n, lambda _, c: c + 1, x, unroll=unroll)

        return jax_nki.profile(loop, X).busy_seconds["loop"]

    assert trip_seconds(19, 8) == pytest.approx(trip_seconds(2 + 3, None))
    assert trip_seconds(19, True) == pytest.approx(trip_seconds(1, False))


def test_bad_options():
    with pytest.raises(ValueError, match="unroll is True, but a bound is traced"):
        jax.jit(lambda n: jax_nki.fori_loop(0, n, lambda _, c: c, 0, unroll=True))(3)
    with pytest.raises(ValueError, match=r"unroll is 1\.5"):
        jax_nki.fori_loop(0, 3, lambda _, c: c, 0, unroll=1.5)
    with pytest.raises(ValueError, match=r"nki_version is 0\.7; pass '0\.7'"):
        jax_nki.target(nki_version=0.7)


@VERSIONS
@pytest.mark.parametrize("dtype", ["int32", "int8", "uint32"])
def test_switch_is_lax_switch(dtype, version):
    branches = [lambda x, y: x * y, lambda x, y: jnp.log(x), lambda x, y: y + X[0]]
    indices = np.array([-3, 0, 1, 2, 100]).astype(dtype)
    xs = np.float32([-1, -2, 3, -4, -5])
    ours, theirs = (
        jax.value_and_grad(lambda x, i, f=f: f(i, branches, x, 2.0))
        for f in (jax_nki.switch, lax.switch)
    )
    expected = [
        theirs(x, np.int32(np.clip(int(i), 0, 2))) for x, i in zip(xs, indices, strict=True)
    ]
    with jax_nki.simulate(), jax_nki.target(nki_version=version):
        assert_near(list(map(jax.jit(ours), xs, indices)), expected)
        assert_near(list(zip(*jax.vmap(ours)(xs, indices), strict=True)), expected)


def test_switch_refuses_bad_arguments():
    with pytest.raises(TypeError, match=r"index is 0\.5; pass an integer scalar"):
        jax_nki.switch(0.5, [abs], 1)
    with pytest.raises(ValueError, match=r"branches is \[\]"):
        jax_nki.switch(0, [], 1)
    with pytest.raises(
        TypeError, match=r"branches\[2\] returns .*float32.*branches\[0\] returns .*int32"
    ):
        jax_nki.switch(0, [abs, abs, jnp.sin], 1)


@pytest.mark.parametrize("length", [10, 2050])
def test_a_scan_that_is_partly_unrolled(length):
    def fun(x, n):
        def step(c, y):
            c = tested(n, lambda _, c: c / 2 + y, c) if length == 10 else c / 2 + y
            return c, c[0]

        return counted(
            n,
            lambda _, s: lax.scan(step, s[0], s[1], unroll=3),
            (x, jnp.arange(length, dtype=x.dtype)),
        )

    profiled(fun, X, 2)


@pytest.mark.parametrize(("unroll", "trips"), [(None, 3 + 2), (1, 14), (False, 14)])
def test_short_steps_of_large_products_share_a_trip_by_default(unroll, trips):
    w = np.eye(1024, dtype=np.float32)[::-1]

    def run(n, x):
        return jax_nki.fori_loop(0, n, lambda i, x: w @ x + i.astype("f"), x, unroll=unroll)

    report = jax_nki.profile(jax.jit(run), 14, np.arange(1024, dtype=np.float32))
    np.testing.assert_array_equal(report.result, np.arange(1024) + sum(range(14)))
    assert round(report.busy_seconds["loop"] / 7e-6) == trips
