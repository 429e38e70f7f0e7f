"""Work that is divided between the two cores: its results, and what it saves."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import as_kernel, assert_same, exactly, splitting_at_random, whole_numbers
from jax import lax

import jax_nki
from jax_nki.codegen.lower.rules.cores import own_half_p
from jax_nki.codegen.partition.halves import halving_ways

IDS = np.array([[3, 0, 1, 1, 2, 0]] * 4, np.int32) + np.arange(4, dtype=np.int32)[:, None] % 2
# Each takes `x[4, 6, 8]`, and ends in the primitive that it is named after.
LAST = {
    "add": lambda x: x + x[:1],
    "broadcast_in_dim": lambda x: jnp.broadcast_to(x[:, None], (4, 2, 6, 8)),
    "reshape": lambda x: x.reshape(2, 2, 12, 4),
    "transpose": lambda x: x.transpose(2, 0, 1),
    "squeeze": lambda x: x[:, :1].squeeze(1),
    "slice": lambda x: x[:, 1:5],
    "rev": lambda x: x[:, ::-1],
    "pad": lambda x: lax.pad(x, 7.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]),
    "tile": lambda x: lax.tile(x, (1, 2, 1)),
    "concatenate": lambda x: jnp.concatenate([x, -x], 1),
    "split": lambda x: jnp.split(x, 2, 2),
    "iota": lambda x: lax.broadcasted_iota("int32", x.shape, 1),
    "cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "sort": lambda x: lax.sort([x, -x], 1),
    "top_k": lambda x: lax.top_k(jnp.tile(x[:2, :2], 160) + jnp.arange(1280.0)[None, None] % 7, 10),
    "argmax": lambda x: lax.argmax(
        jnp.tile(x[:2], 160) * (jnp.arange(1280.0)[None, None] // 700), 2, "int32"
    ),
    "argmin": lambda x: lax.argmin(jnp.tile(jnp.where(x > 3, jnp.nan, x), 128), 2, "int32"),
    "reduce_sum": lambda x: x.sum((0, 2)),
    "reduce_max": lambda x: (x.astype("int32") * (2**24 + 1)).max(1),
    "reduce_min": lambda x: jnp.where(x > 3, jnp.nan, x).min(2),
    "dot_general": lambda x: jnp.einsum("bik,bjk->bij", *[x.astype("bfloat16") * 9] * 2),
    "dynamic_slice": lambda x: lax.dynamic_slice_in_dim(x, x[0, 0, 0].astype("int32"), 2, 1),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice_in_dim(
        x, -x[:, :2], x[0, 0, 0].astype("int32"), 1
    ),
    "gather": lambda x: jax.vmap(lambda x, ids: x[ids])(x, IDS),
    "scatter-add": lambda x: jax.vmap(lambda x, ids: x.at[ids].add(x))(x, IDS),
}


@pytest.mark.parametrize("name", LAST)
def test_every_way_of_a_primitive(name):
    x = whole_numbers(np.random.default_rng(0), (4, 6, 8))

    def fun(x):
        return jax.tree.leaves(LAST[name](x))

    last = jax.make_jaxpr(fun)(x).eqns[-1]
    assert last.primitive.name == name and halving_ways(last)
    for way in halving_ways(last):

        def choose_ways(sites, way=way):
            return {next(x for x in reversed(sites) if x.results).key: way}

        patch = mock.patch("jax_nki.codegen.partition.choose_ways", choose_ways)
        with patch, jax_nki.target("trn2", lnc=2):
            found = as_kernel(fun, x)(x)
        jax.tree.map(functools.partial(assert_same, label=str(way), ulps=0), found, exactly(fun, x))


def nest(control, x, w, n):
    def layer(h, w):
        h = control.cond(h[0, 0] > 0, lambda h: h[::-1], lambda h: jnp.clip(h @ w, -4, 4), h)
        return h, h.max(0)

    def step(state):
        h, tops = lax.scan(layer, state[1], w)
        return state[0] + 1, h, state[2] + tops

    return control.while_loop(lambda s: s[0] + 0 * s[1].sum() < n, step, (0, x, 0 * w[:, 0]))


@pytest.mark.parametrize("version", ["0.7", "0.8"])
@pytest.mark.parametrize("seed", range(3))
def test_values_pass_through_loops_and_branches_in_halves(seed, version):
    rng = np.random.default_rng(seed)
    arguments = whole_numbers(rng, (6, 8)), whole_numbers(rng, (4, 8, 8), size=1), 3
    target = jax_nki.target("trn2", lnc=2, nki_version=version)
    with target, jax_nki.simulate(), splitting_at_random(seed):
        found = jax.jit(functools.partial(nest, jax_nki))(*arguments)
    jax.tree.map(np.testing.assert_array_equal, found, nest(lax, *arguments))


def profiles(step, *arguments, trips=3):
    """The reports at both degrees, once their results have been held to `lax`'s."""

    def run(control, n, x, *weights):
        return control.fori_loop(0, n, lambda _, x: step(x, *weights), x, unroll=1)

    reports = []
    for lnc in 1, 2:
        with jax_nki.target("trn2", lnc=lnc):
            reports.append(
                jax_nki.profile(jax.jit(functools.partial(run, jax_nki)), trips, *arguments)
            )
        expected = exactly(functools.partial(run, lax), trips, *arguments)
        np.testing.assert_array_equal(reports[-1].result, expected)
    return reports


def exchanges(report):
    return len(re.findall(r"sendrecv\(", report.kernels[0].source)) // 2


def test_an_mlp_is_split_by_its_hidden_units_with_one_exchange():
    rng = np.random.default_rng(0)
    shapes = (4, 1024), (1024, 8192), (8192, 1024)
    x, up, down = (whole_numbers(rng, shape, "bfloat16", size=1) for shape in shapes)
    one, two = profiles(lambda x, up, down: jnp.sign(jnp.sign(x @ up) @ down), x, up, down)
    assert two.macs == one.macs
    assert two.hbm_bytes < 1.01 * one.hbm_bytes
    assert exchanges(two) == 1


def test_rows_that_never_meet_need_no_exchange():
    x = whole_numbers(np.random.default_rng(0), (1024, 2048))
    one, two = profiles(lambda x: jnp.clip(x - x.max(1, keepdims=True) / 2, -9, 9), x)
    assert two.hbm_bytes < 1.01 * one.hbm_bytes
    assert two.busy_seconds["Vector"] < 0.55 * one.busy_seconds["Vector"]
    assert exchanges(two) == 0


def test_small_work_is_not_worth_an_exchange():
    x = whole_numbers(np.random.default_rng(0), (128, 128), size=1)
    one, two = profiles(lambda x: jnp.sign(x @ x), x)
    assert two.macs == 2 * one.macs and exchanges(two) == 0


@pytest.mark.parametrize("is_counted", [False, True])
def test_the_cores_keep_in_step_even_if_their_values_differ(is_counted):
    """The second core is made to read another limit, as a fault in the chip might."""

    def run(x, limits):
        limit = own_half_p.bind(limits, axis=0)[0]
        if is_counted:
            return jax_nki.fori_loop(0, limit, lambda _, x: x + x.max(), x)
        return jax_nki.while_loop(
            lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1] + s[1].max()), (0, x)
        )[1]

    x, limits = np.ones((1024, 1024), np.float32), np.int32([3, 5])
    typed = mock.patch.object(
        own_half_p, "abstract_eval", lambda x, axis: (x.update(shape=(1,)), set())
    )
    with typed, jax_nki.target("trn2", lnc=2):
        (found,) = as_kernel(lambda *xs: [run(*xs)], x, limits)(x, limits)
    np.testing.assert_array_equal(found, 8 * x)


@pytest.mark.parametrize(("dtype", "expected"), [("int32", 0), ("bfloat16", 2)])
def test_a_flag_that_rounding_could_change_comes_from_the_first_core(dtype, expected):
    def run(x):
        return jax_nki.while_loop(lambda x: x.max() < 50, lambda x: x * 3, x)

    with jax_nki.target("trn2", lnc=2):
        report = jax_nki.profile(jax.jit(run), jnp.ones(4, dtype))
    assert report.result.tolist() == [81] * 4
    assert exchanges(report) == expected  # Before the first trip, and at the end of each.


def test_a_large_carry_does_not_make_both_cores_read_the_weights():
    def run(n, x, w, history):
        def step(i, state):
            x = jnp.sign(state[0] @ w)
            return x, state[1].at[:, i].set(x)

        return jax_nki.fori_loop(0, n, step, (x, history), unroll=1)[0]

    x = whole_numbers(np.random.default_rng(0), (2, 4096), "bfloat16", size=1)
    w, history = (jax.ShapeDtypeStruct(s, x.dtype) for s in [(4096, 4096), (2, 40000, 4096)])
    with jax_nki.target("trn2", lnc=2):
        short, long = (jax_nki.profile(jax.jit(run), n, x, w, history) for n in (1, 2))
    assert long.hbm_bytes - short.hbm_bytes < 1.01 * 2 * w.size
