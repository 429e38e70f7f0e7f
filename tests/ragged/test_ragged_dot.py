"""`ragged_dot`: its reference and its simulated kernels, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import mesh_of

import jax_nki
from jax_nki import ragged_dot

INT32 = np.iinfo(np.int32)
ROUNDING = {"float32": 0, "bfloat16": 2**-8, "float16": 2**-11}
BOTH_FORMS = pytest.mark.parametrize("form", ["reference", "lnc2"], indirect=True)


def with_gradients(x, w, sizes, dy, dot=ragged_dot):
    y, pull_back = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
    return y, *pull_back(dy)


def numpy_with_gradients(x, w, sizes, dy):
    x, w, dy = (np.asarray(each, np.float64) for each in (x, w, dy))
    y, dx, dw, start = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w), 0
    for group, size in enumerate(map(int, sizes)):
        rows = slice(start, start := min(start + max(size, 0), len(x)))
        y[rows], dx[rows] = x[rows] @ w[group], dy[rows] @ w[group].T
        dw[group] = x[rows].T @ dy[rows]
    return y, dx, dw


def assert_close(found, expected):
    """Within float32's error in the sums, and one rounding to the result's dtype."""
    for each, right in zip(found, expected, strict=True):
        assert each.shape == right.shape
        atol = 3e-6 * np.abs(right).max(initial=0)
        rtol = ROUNDING[each.dtype.name]
        np.testing.assert_allclose(np.float64(each), right, rtol, atol, equal_nan=False)


def operands(m, k, n, g, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (m, k), (g, k, n), (m, n)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def test_a_small_product_and_its_weight_gradient(form):
    x, w, sizes = jnp.ones((6, 1)), jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1), [2, 0, 3]
    assert ragged_dot(x, w, sizes).ravel().tolist() == [1, 1, 100, 100, 100, 0]
    gradient = jax.grad(lambda w: ragged_dot(x, w, sizes).sum())(w)
    assert gradient.ravel().tolist() == [2, 0, 3]


def test_it_matches_lax_and_compiles_once_for_any_routing(form):
    x, w, dy = operands(300, 128, 64, 4)
    ours = jax.jit(lambda *args: with_gradients(*args))
    theirs = jax.jit(functools.partial(with_gradients, dot=lax.ragged_dot))
    for sizes in np.int32([[130, 0, 1, 150], [0, 300, 0, 0], [0, 0, 0, 0], [128, 128, 43, 1]]):
        found = ours(x, w, sizes, dy)
        assert_close(found, numpy_with_gradients(x, w, sizes, dy))
        assert_close(found, theirs(x, w, sizes, dy))
    assert ours._cache_size() == 1


@BOTH_FORMS
@pytest.mark.parametrize(
    ("m", "k", "n", "g", "dtype"),
    [(5, 3, 1, 9, jnp.float16), (389, 131, 517, 5, jnp.bfloat16), (257, 1100, 130, 3, jnp.float32)],
)
def test_any_sizes_are_clamped_and_what_is_unused_does_not_leak(form, m, k, n, g, dtype):
    rng, run = np.random.default_rng(m), jax.jit(with_gradients)
    extremes = [INT32.min, -1, 0, 0, 1, m, INT32.max]
    for seed in range(8):
        x, w, dy = operands(m, k, n, g, dtype, seed)
        sizes = np.where(rng.random(g) < 0.3, rng.choice(extremes, g), rng.integers(0, m // 2, g))
        expected = numpy_with_gradients(x, w, sizes, dy)
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0)), m)
        x[ends[-1] :] = dy[ends[-1] :] = w[np.diff(ends, prepend=0) == 0] = np.nan
        found = run(x, w, sizes.astype(np.int32), dy)
        assert all(each.dtype == dtype for each in found)
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("m", "k", "n", "g", "dtype"),
    [
        pytest.param(2100, 70, 1100, 2, jnp.float32, id="tiles of 256 rows"),
        pytest.param(4200, 300, 600, 2, jnp.bfloat16, id="tiles of 512 rows"),
        pytest.param(140, 16500, 513, 2, jnp.float32, id="rows and sums too large for SBUF"),
    ],
)
def test_the_kernels_on_large_tiles(m, k, n, g, dtype):
    (x, w, dy), sizes = operands(m, k, n, g, dtype), np.int32([m - 11, 7])
    with jax_nki.simulate(), jax_nki.target("trn1"):
        found = jax.jit(with_gradients)(x, w, sizes, dy)
    assert_close(found, numpy_with_gradients(x, w, sizes, dy))


@pytest.mark.parametrize(("lnc", "n"), [(1, 5), (2, 5), (2, 1)])
def test_staging_changes_no_value(lnc, n):
    (x, w, dy), sizes = operands(140, 3, n, 3), np.int32([130, 0, 7])
    run = functools.partial(with_gradients, dot=functools.partial(ragged_dot, staged=True))
    with jax_nki.target("trn2", lnc=lnc):
        report = jax_nki.profile(jax.jit(run), x, w, sizes, dy)
    assert_close(report.result, numpy_with_gradients(x, w, sizes, dy))
    assert ["private_hbm" in each.source for each in report.kernels] == [True] * 3


def test_one_group_cannot_spoil_another(form):
    (x, w, dy), sizes = operands(300, 128, 64, 4), np.int32([130, 3, 1, 166])
    expected = numpy_with_gradients(x, w, sizes, dy)
    x[130:133], w[1], dy[130:133] = np.nan, np.inf, np.nan
    y, dx, dw = map(np.asarray, jax.jit(with_gradients)(x, w, sizes, dy))
    assert np.isnan(y[130:133]).all() and np.isnan(dw[1]).all()
    rows, groups = np.r_[:130, 133:300], [0, 2, 3]
    assert_close(
        (y[rows], dx[rows], dw[groups]), (expected[0][rows], expected[1][rows], expected[2][groups])
    )


def test_sizes_of_any_integer_type():
    x, w = np.ones((300, 1), np.float32), np.float32([1, 2, 3]).reshape(3, 1, 1)

    def counts(sizes):
        return np.bincount(np.int32(ragged_dot(x, w, sizes)).ravel(), minlength=4).tolist()

    assert counts(jnp.int8([127, -128, 127])) == [46, 127, 0, 127]
    assert counts(jnp.uint8([255, 40, 255])) == [0, 255, 40, 5]
    assert counts(jnp.array([1, 2**32 - 1, 1], jnp.uint32)) == [0, 1, 299, 0]
    assert counts([1 - 2**32, 2, 2**32]) == [0, 0, 2, 298]
    with jax.enable_x64(), jax_nki.simulate():
        assert counts(jnp.array([1 - 2**32, 2, 2**32], jnp.int64)) == [0, 0, 2, 298]


@BOTH_FORMS
def test_mixed_dtypes_give_what_lax_gives(form):
    (x, w, dy), sizes = operands(20, 9, 6, 2), np.int32([13, 5])
    for first, second in (jnp.float32, jnp.bfloat16), (jnp.float16, jnp.bfloat16):
        a, b = x.astype(first), w.astype(second)
        dtype = jax.eval_shape(lax.ragged_dot, a, b, sizes).dtype
        found = jax.jit(with_gradients)(a, b, sizes, dy.astype(dtype))
        assert [each.dtype for each in found] == [dtype, first, second]
        assert_close(found, numpy_with_gradients(a, b, sizes, dy.astype(dtype)))


@BOTH_FORMS
def test_empty_arrays(form):
    for m, k, n, g in (0, 2, 3, 2), (4, 0, 3, 2), (4, 2, 0, 2), (4, 2, 3, 0):
        (x, w, dy), sizes = operands(m, k, n, g), np.ones(g, np.int32)
        found = jax.jit(with_gradients)(x, w, sizes, dy)
        assert_close(found, [np.zeros(each.shape) for each in (dy, x, w)])
    x, w, _ = operands(4, 2, 3, 2)
    assert jax.vmap(ragged_dot, (None, None, 0))(x, w, np.ones((0, 2), int)).shape == (0, 4, 3)


def dense_dot(x, w, sizes):
    """The same product from a mask, for JAX's own rules to transform."""
    ends, row = jnp.cumsum(sizes)[None, :], jnp.arange(len(x))[:, None]
    member = (ends - sizes[None, :] <= row) & (row < ends)
    return jnp.einsum("mg,mk,gkn->mn", member.astype(x.dtype), x, w)


@BOTH_FORMS
def test_derivatives_of_higher_order(form):
    (x, w, _), sizes = operands(7, 3, 2, 3), np.int32([2, 0, 4])

    def derivatives(dot):
        def loss(x, w):
            return (jax.checkpoint(dot)(x, w, sizes) ** 3).sum()

        def size_of_gradient(x, w):
            return sum((each**2).sum() for each in jax.grad(loss, (0, 1))(x, w))

        forward = jax.jvp(lambda x, w: dot(x, w, sizes), (x, w), (x[::-1], w[::-1]))
        return forward, jax.grad(size_of_gradient, (0, 1))(x, w), jax.hessian(loss, 1)(x, w)

    found, expected = (
        jax.jit(functools.partial(derivatives, d))() for d in (ragged_dot, dense_dot)
    )
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected))


@BOTH_FORMS
def test_vmap_over_any_operands_and_its_gradients(form):
    lanes = [operands(140, 5, 4, 3, seed=seed) for seed in range(2)]
    xs, ws, dys = map(np.stack, zip(*lanes, strict=True))
    stacked = xs, ws, np.int32([[129, 0, 5], [3, 70, 99]])
    for axes in (0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0):
        given = [each if axis == 0 else each[0] for each, axis in zip(stacked, axes, strict=True)]
        mapped = functools.partial(with_gradients, dot=jax.vmap(ragged_dot, axes))
        each_lane = [
            numpy_with_gradients(*(x[i * (a == 0)] for x, a in zip(stacked, axes, strict=True)), dy)
            for i, dy in enumerate(dys)
        ]
        y, dx, dw = map(np.stack, zip(*each_lane, strict=True))
        expected = y, dx if axes[0] == 0 else dx.sum(0), dw if axes[1] == 0 else dw.sum(0)
        assert_close(jax.jit(mapped)(*given, dys), expected)


@BOTH_FORMS
def test_nested_vmap_on_other_axes(form):
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(s, np.float32) for s in [(9, 2, 4), (3, 4, 5, 3), (3, 2, 9, 5)])
    sizes = np.int32([[4, 0, 5], [1, 6, 1]])

    def run(dot):
        nested = jax.vmap(jax.vmap(dot, (1, None, 0)), (None, 3, None))
        return jax.jit(functools.partial(with_gradients, dot=nested))(x, w, sizes, dy)

    assert_close(run(ragged_dot), run(dense_dot))


@BOTH_FORMS
@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_weights_under_shard_map(form, check_vma):
    x, w, dy = operands(40, 6, 5, 2)
    sizes, rows = np.int32([3, 7, 0, 0, 10, 0, 1, 2]), jax.P("x")
    specs = {"in_specs": (rows, jax.P(), rows), "out_specs": rows}
    sharded = jax.shard_map(ragged_dot, mesh=mesh_of(x=4), check_vma=check_vma, **specs)
    found = jax.jit(functools.partial(with_gradients, dot=sharded))(x, w, sizes, dy)
    shards = zip(*(np.split(each, 4) for each in (x, sizes, dy)), strict=True)
    y, dx, dw = zip(*(numpy_with_gradients(a, w, s, b) for a, s, b in shards), strict=True)
    assert_close(found, (np.concatenate(y), np.concatenate(dx), sum(dw)))


def test_varying_sizes_make_the_result_vary():
    x, w, _ = operands(4, 2, 3, 2)
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("x")), "out_specs": jax.P()}
    with pytest.raises(ValueError, match="replication"):
        jax.shard_map(ragged_dot, mesh=mesh_of(x=2), **specs)(x, w, np.int32([1, 2, 3, 0]))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"lhs": np.ones((4, 2), np.int32)}, TypeError, "lhs is int32; cast it to float32"),
        ({"rhs": np.ones((2, 3), np.float32)}, ValueError, r"rhs has shape \(2, 3\).*\[g, k, n\]"),
        ({"lhs": np.ones((4, 5), np.float32)}, ValueError, r"\(4, 5\) and rhs .* the same k"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "group_sizes is float64; pass .* integers"),
        ({"group_sizes": [1, 2, 1]}, ValueError, "one size for each of its 2 groups"),
    ],
)
def test_bad_arguments(changed, error, message):
    x, w, _ = operands(4, 2, 3, 2)
    with pytest.raises(error, match=message):
        ragged_dot(**{"lhs": x, "rhs": w, "group_sizes": [1, 2]} | changed)


@pytest.mark.parametrize("g", [1, 2])
def test_few_groups_make_small_kernels(g):
    (x, w, dy), sizes = operands(1000, 512, 64, g, jnp.bfloat16), np.full(g, 1000 // g - 9, "i")
    with jax_nki.target("trn2", lnc=2):
        report = jax_nki.profile(jax.jit(lambda *xs: with_gradients(*xs)), x, w, sizes, dy)
    assert_close(report.result, numpy_with_gradients(x, w, sizes, dy))
    assert report.instructions < 5000
