"""Dynamic slices, gathers and scatters against `lax`, in SBUF and in HBM."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import check, whole_numbers
from jax import lax

import jax_nki
from jax_nki.codegen import tuning

STARTS = np.array([-(2**31), -3, 0, 2, 129, 2**24 + 1, 2**31 - 1], np.int32)


@pytest.fixture(params=["sbuf", "hbm"])
def memory(request, monkeypatch):
    """In HBM, small arrays take the way of large ones."""
    if request.param == "hbm":
        monkeypatch.setattr(tuning.Budget, "indexed_total", 0)


@pytest.mark.parametrize(
    ("shape", "windows"),
    [
        ((300,), [(1,), (140,), (300,)]),
        ((20000,), [(1,), (17000,)]),
        ((140, 9), [(1, 9), (140, 1), (131, 4), (1, 1)]),
        ((3, 50, 6), [(3, 1, 6), (2, 45, 3)]),
    ],
    ids=str,
)
def test_dynamic_slices_clamp(memory, shape, windows):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) + 2**30
    options = {"allow_negative_indices": False}
    cases = {}
    for window in windows:
        for i in range(0, len(STARTS), 2):

            def starts(at, i=i):
                return [at[(i + axis) % len(at)] for axis in range(len(shape))]

            cases["read", window, i] = lambda x, at, w=window, s=starts: lax.dynamic_slice(
                -x, s(at), w, **options
            )
            cases["write", window, i] = lambda x, at, w=window, s=starts: lax.dynamic_update_slice(
                x, -x[tuple(map(slice, w))], s(at), **options
            )
    cases["unsigned"] = lambda x, at: lax.dynamic_index_in_dim(x, at.astype("uint32")[1])
    cases["static"] = lambda x, at: lax.dynamic_update_slice(x, -x[:2], (1,) * len(shape))
    check(cases, x, STARTS)


def reads(mode):
    def get(key):
        return lambda x, ids: (-x).at[key(ids)].get(mode=mode)

    return {
        ("rows", mode): get(lambda ids: ids),
        ("grid of rows", mode): get(lambda ids: ids.reshape(10, -1)),
        ("one row", mode): get(lambda ids: ids[:1]),
        ("middle", mode): get(lambda ids: (slice(None), ids[:9] // 30)),
        ("last", mode): get(lambda ids: (..., ids[:9] // 40)),
        ("points", mode): get(lambda ids: (ids, ids // 30, ids % 4)),
        ("apart", mode): get(lambda ids: (ids[:7], slice(1, 4), ids[:7] % 5)),
        ("along", mode): lambda x, ids: jnp.take_along_axis(
            -x, ids[:140, None, None].repeat(5, 1) // 40, axis=2, mode=mode
        ),
    }


def table_and_ids(dtype="float32"):
    rng = np.random.default_rng(0)
    ids = rng.integers(-20, 160, 150).astype(np.int32)
    ids[3:6] = 2**31 - 1, -(2**31), ids[0]
    return whole_numbers(rng, (140, 5, 4), jnp.dtype(dtype), 9), ids


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_gathers(memory, dtype):
    windows = jax.vmap(lambda row, start: lax.dynamic_slice(row, (start, 1), (2, 3)))
    cases = reads("clip") | reads("fill")
    cases["windows"] = lambda x, ids: windows(-x, ids[:140] // 30)
    cases["from an input"] = lambda x, ids: x[ids]
    cases["from a broadcast"] = lambda x, ids: jnp.broadcast_to(x[0], x.shape)[ids, ids % 5]
    check(cases, *table_and_ids(dtype), ulps=0)


def test_gradients_of_gathers(memory):
    def gradient(f):
        return lambda x, ids: jax.grad(lambda x: jnp.nansum(f(x, ids) ** 2))(x)

    cases = {name: gradient(f) for name, f in reads("clip").items()}
    cases["dropped"] = gradient(lambda x, ids: x.at[ids].get(mode="fill", fill_value=0))
    check(cases, *table_and_ids(), ulps=0)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_scatters(memory, dtype):
    def rows(x, ids):
        return jnp.concatenate([x, x[:10]])[::-1]

    cases = {}
    for op in ("set", "add", "subtract", "multiply", "min", "max"):
        cases[op, "rows"] = lambda x, ids, op=op: getattr(x.at[ids], op)(rows(x, ids))
        cases[op, "one"] = lambda x, ids, op=op: getattr(x.at[ids[0]], op)(x[3])
    for op in ("set", "add"):
        cases[op, "clip"] = lambda x, ids, op=op: getattr(x.at[ids[:9]], op)(x[:9], mode="clip")
        cases[op, "dropped"] = lambda x, ids, op=op: getattr(x.at[ids[3], 1], op)(7)
        cases[op, "points"] = lambda x, ids, op=op: getattr(x.at[ids, ids // 30, 2], op)(3)
        cases[op, "columns"] = lambda x, ids, op=op: getattr(x.at[:, ids[:3] % 5], op)(x[:, :3])
        cases[op, "zeros"] = lambda x, ids, op=op: getattr(jnp.zeros_like(x).at[ids[:9]], op)(x[:9])
        cases[op, "static"] = lambda x, ids, op=op: getattr(x.at[2:5, 1:3], op)(x[:3, :2])
    windows = jax.vmap(lambda row, start: lax.dynamic_update_slice(row, -row[:2, :3], (start, 1)))
    cases["windows"] = lambda x, ids: windows(x, ids[:140] // 30)
    cases["bools"] = lambda x, ids: (x > 5).at[ids].max(rows(x, ids) > 5)
    check(cases, *table_and_ids(dtype), ulps=0)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_scatters_of_slices(memory, dtype):
    def window(x, ids, at, mode):
        numbers = lax.ScatterDimensionNumbers((0, 1), (1,), (2, 0))
        return lax.scatter_add(x, ids[at : at + 2] // 50, x[:131, 0, :2], numbers, mode=mode)

    keys = [np.s_[1:-1, 1:-1], np.s_[3, 1:], np.s_[..., 1:3], np.s_[:, ::2], np.s_[::3, 2, ::2]]
    cases = {
        (op, str(key)): lambda x, ids, op=op, key=key: getattr(x.at[key], op)(x[::-1][key])
        for op in ("set", "add", "max")
        for key in keys
    }
    cases["one start fixed"] = lambda x, ids: lax.dynamic_update_slice(
        x, -x[:9, :4, :2], (ids[0], 1, ids[1])
    )
    cases["part of a row"] = lambda x, ids: x.at[ids[0], 1:3].add(2)
    for at in (0, 3, 7, 9):
        for mode in ("clip", "drop"):
            cases[at, mode] = lambda x, ids, at=at, mode=mode: window(x, ids, at, mode)
    check(cases, *table_and_ids(dtype), ulps=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_scatters_of_long_rows_that_repeat(dtype):
    rng = np.random.default_rng(0)
    x = whole_numbers(rng, (200, 150), jnp.dtype(dtype), 1)
    ids = np.concatenate([np.full(128, 7), rng.integers(190, 210, 72)]).astype(np.int32)
    if dtype == "float32":
        x[130, :2] = np.nan, np.inf
    cases = {
        "rows": lambda x, ids: x.at[ids].add(x),
        "maxima": lambda x, ids: x.at[ids[::-1]].max(-x),
        "columns": lambda x, ids: x.at[:, ids[50:] - 55].add(x),
    }
    check(cases, x, ids, ulps=0)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.at[1:-1, 1:-1].set(x[2:, 1:-1] + x[:-2, 1:-1]),
        lambda x: x.at[:, ::2].add(1.0),
        lambda x: x.at[x[:256, 0].astype("int32")].add(x[:256]),
    ],
)
def test_large_scatters_move_whole_rows(update):
    x = whole_numbers(np.random.default_rng(0), (1100, 1000))
    report = jax_nki.profile(
        jax.jit(lambda x: jax_nki.fori_loop(0, 1, lambda i, c: update(c), x)), x
    )
    np.testing.assert_array_equal(report.result, update(jnp.asarray(x)))
    assert report.instructions < 2000 and report.hbm_bytes < 10 * x.nbytes


@pytest.mark.parametrize(
    "update",
    [
        lambda i, x: x.at[i, :100].set(0.0),
        lambda i, x: x.at[::2].add(1.0),
        lambda i, x: lax.dynamic_update_slice(
            x, lax.dynamic_slice(x, (i, i), (99, 99)), (5 * i, i)
        ),
    ],
)
def test_slices_of_a_carry_that_fits_stay_in_sbuf(update):
    x = whole_numbers(np.random.default_rng(0), (256, 200))
    run = jax.jit(lambda x, n: jax_nki.fori_loop(0, n, update, x))
    short, long = (jax_nki.profile(run, x, n) for n in (1, 3))
    np.testing.assert_array_equal(long.result, lax.fori_loop(0, 3, update, x))
    assert short.hbm_bytes == long.hbm_bytes


def test_an_update_that_is_not_finite_stays_in_its_row(memory):
    x, ids = table_and_ids()
    x[0], x[1] = np.nan, np.inf
    check({"add": lambda x, ids: jnp.ones_like(x).at[ids[:9]].add(x[:9])}, x, ids, ulps=0)
