"""`load_tile` and `store_tile` against NumPy, as references and as simulated kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiles import oracle
from tiles.oracle import INT32_MAX, INT32_MIN, assert_same, numbered

import jax_nki
from jax_nki import load_tile, store_tile

# (array, tile): ranks 0 to 5, tiles larger than the array, and tiles of several SBUF blocks.
SHAPES = [
    ((), ()),
    ((10,), (4,)),
    ((3,), (8,)),
    ((5000,), (2500,)),
    ((7, 9), (4, 5)),
    ((1, 6), (3, 1)),
    ((3, 2), (5, 7)),
    ((300, 5), (257, 4)),
    ((4, 2300), (2, 2100)),
    ((5, 6, 7), (2, 8, 3)),
    ((3, 4, 5, 3), (2, 3, 4, 2)),
    ((2, 3, 2, 4, 3), (2, 2, 3, 1, 2)),
]


def test_the_window_neither_slides_nor_wraps(form):
    x = jnp.arange(10)
    assert load_tile(x, 8, 4).tolist() == [8, 9, 0, 0]
    assert load_tile(x, (-2,), (4,)).tolist() == [0, 0, 0, 1]
    tile = jnp.array([-1, -2, -3, -4])
    assert store_tile(x, tile, 8).tolist() == [0, 1, 2, 3, 4, 5, 6, 7, -1, -2]
    assert store_tile(x, tile, [-2]).tolist() == [-3, -4, 2, 3, 4, 5, 6, 7, 8, 9]
    assert x.tolist() == list(range(10))


def test_a_column_past_the_edge_never_reaches_the_next_row(form):
    x = jnp.arange(1, 7).reshape(2, 3)
    assert load_tile(x, (0, 2), (2, 2)).tolist() == [[3, 0], [6, 0]]
    assert store_tile(x, jnp.zeros((1, 2), int), (0, 2)).tolist() == [[1, 2, 0], [4, 5, 6]]


@pytest.mark.parametrize(("extents", "shape"), SHAPES, ids=str)
def test_random_windows(form, extents, shape):
    x, tile, rng = numbered(extents), -numbered(shape), np.random.default_rng(len(extents))

    @jax.jit
    def run(x, tile, start, bounds):
        loaded = load_tile(x, start, shape, bounds=bounds, fill=0.5)
        return loaded, store_tile(x, tile, start, bounds=bounds)

    for _ in range(80):
        start, bounds = oracle.draw_indices(rng, extents, shape)
        loaded, stored = run(x, tile, start, bounds)
        assert_same(loaded, oracle.load(x, start, shape, bounds, 0.5))
        assert_same(stored, oracle.store(x, tile, start, bounds))


@pytest.mark.parametrize("seed", range(3))
def test_random_mixtures_of_constant_and_traced_indices(form, seed):
    rng, cases = np.random.default_rng(seed), []
    for rank in 1, 2, 2, 3:
        extents, shape = (tuple(rng.integers(1, 7, rank).tolist()) for _ in range(2))
        cases.append((numbered(extents), -numbered(shape), *(rng.random((2, rank)) < 0.5)))

    def mixed(start, bounds, moved, bounded):
        return (
            [at if has else 0 for at, has in zip(start, moved, strict=True)],
            [end if has else None for end, has in zip(bounds, bounded, strict=True)],
        )

    def run(load, store, drawn):
        for (x, tile, *given), indices in zip(cases, drawn, strict=True):
            start, bounds = mixed(*indices, *given)
            yield load(x, start, tile.shape, bounds=bounds)
            yield store(x, tile, start, bounds=bounds)

    jitted = jax.jit(lambda drawn: list(run(load_tile, store_tile, drawn)))
    for _ in range(20):
        drawn = [oracle.draw_indices(rng, x.shape, tile.shape) for x, tile, *_ in cases]
        for pair in zip(jitted(drawn), run(oracle.load, oracle.store, drawn), strict=True):
            assert_same(*pair)


def test_every_dtype_moves_exactly(form):
    names = "bool int8 int16 int32 uint8 uint16 uint32 float16 bfloat16 float32 float8_e4m3 "
    names += "float8_e4m3fn float8_e5m2 float8_e8m0fnu"
    rng, cases = np.random.default_rng(0), []
    for dtype in map(jnp.dtype, names.split()):
        if dtype == "bool":
            x, fill = rng.random((6, 8)) < 0.5, True
        elif jnp.issubdtype(dtype, jnp.integer):
            x = np.frombuffer(rng.bytes(48 * dtype.itemsize), dtype).reshape(6, 8)
            fill = jnp.iinfo(dtype).max
        else:
            x, fill = rng.uniform(0.1, 100, (6, 8)).astype(dtype), jnp.finfo(dtype).max
        cases.append((x, fill))

    def run(load, store, arrays, start):
        return [
            (load(x, start, (4, 4), fill=fill), store(x, x[:4, :4], start))
            for x, (_, fill) in zip(arrays, cases, strict=True)
        ]

    arguments = [x for x, _ in cases], (3, -1)
    actual = jax.jit(run, static_argnums=(0, 1))(load_tile, store_tile, *arguments)
    jax.tree.map(assert_same, actual, run(oracle.load, oracle.store, *arguments))


def test_64_bit_values_and_indices(form):
    with jax.enable_x64():
        x, fill = numbered((5,), np.int64) + 2**60, -(2**62) - 1
        run = jax.jit(lambda at, end: load_tile(x, at, 3, bounds=end, fill=fill))
        for at, end in (3, 2**40), (2**32 + 1, 5), (-(2**32) + 1, 5), (1, -(2**32) + 4):
            assert_same(run(np.int64(at), np.int64(end)), oracle.load(x, [at], (3,), [end], fill))
        assert_same(store_tile(x, -x[:3], jnp.uint64(3)), oracle.store(x, -x[:3], [3]))
        assert_same(store_tile(x, -x[:3], jnp.uint64(2**63 + 1)), x)


def test_narrow_unsigned_and_huge_indices(form):
    x = numbered((300,))
    starts = [jnp.int8(-2), jnp.int8(127), jnp.uint8(255), jnp.uint32(2**32 - 1), jnp.uint32(298)]
    for at in *starts, np.int64(2**32 + 1), np.uint64(2**64 - 1), 10**30, -(10**30):
        assert_same(load_tile(x, at, 4), oracle.load(x, [at], (4,)))
        assert_same(load_tile(x, 125, 4, bounds=at), oracle.load(x, [125], (4,), [at]))
    assert_same(load_tile(x, np.array([2**32]), 4), np.zeros(4, np.float32))


def test_addresses_past_float32_precision_are_exact(form):
    x = np.zeros((4099, 4099), np.uint8)
    x[-4:, -4:] = numbered((4, 4))
    for array, start, shape in (x, (4096, 4096), (4, 4)), (x.ravel(), (x.size - 2,), (4,)):
        assert_same(load_tile(array, start, shape), oracle.load(array, start, shape))
        tile = numbered(shape, np.uint8) + 100
        assert np.array_equal(store_tile(array, tile, start), oracle.store(array, tile, start))


def test_nothing_out_of_bounds_leaks(form):
    x = np.full((6, 6), np.nan, np.float32)
    x[:3, :4] = -0.0
    assert_same(load_tile(x, (1, 2), (4, 4), bounds=(3, 4)), oracle.load(x, (1, 2), (4, 4), (3, 4)))
    assert_same(store_tile(-x, x, (0, 0), bounds=(3, 4)), oracle.store(-x, x, (0, 0), (3, 4)))


def test_minus_infinity_under_a_maximum(form):
    assert load_tile(-numbered((10,)), 7, 8, fill=-np.inf).max() == -8


def test_fills_are_told_apart_by_their_bits(form):
    for dtype, fills in (np.float32, [0.0, -0.0, np.nan]), (np.int32, [INT32_MIN, INT32_MAX - 2]):
        x = numbered((3,), dtype)
        for fill in fills:
            assert_same(load_tile(x, 2, 2, fill=fill), np.array([3, fill], dtype))


def test_a_traced_fill(form):
    x = numbered((3, 3), np.int32)
    run = jax.jit(lambda fill: load_tile(x, (1, -1), (3, 4), bounds=(None, 2), fill=fill))
    assert_same(run(INT32_MAX), oracle.load(x, (1, -1), (3, 4), (None, 2), INT32_MAX))


def test_empty_arrays_and_tiles(form):
    empty, x = np.zeros((0, 3), np.float32), numbered((2, 3))
    assert_same(load_tile(empty, (0, 1), (2, 2), fill=7), np.full((2, 2), 7, np.float32))
    assert_same(load_tile(x, (1, 1), (0, 3)), empty)
    assert_same(store_tile(empty, x, (1, 1)), empty)
    assert_same(store_tile(x, empty, (1, 1)), x)


def test_a_weakly_typed_tile_takes_the_arrays_dtype():
    stored = store_tile(jnp.zeros(3, jnp.bfloat16), jnp.full(2, 1.0), 2)
    assert_same(stored, np.array([0, 0, 1], jnp.bfloat16))


def test_constant_starts_share_one_program():
    x = numbered((9,))
    traced = [jax.make_jaxpr(lambda at=at: load_tile(x, at, 4))() for at in (1, -7)]
    assert traced[0].eqns[-1].params == traced[1].eqns[-1].params


X = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: load_tile(X, 1, (2, 2)), ValueError, "start is 1, but x has 2 dim"),
        (lambda: load_tile(X, (0, 0), 2), ValueError, "shape is 2, but x has 2 dim"),
        (lambda: load_tile(X, (0, 0), (2, -1)), ValueError, "no size may be negative"),
        (lambda: load_tile(X, (0, 0), (2, 2), bounds=(1,)), ValueError, r"bounds is \(1,\)"),
        (lambda: load_tile(X, (0, 1.0), (2, 2)), TypeError, "start has the entry 1.0"),
        (lambda: load_tile(X, (0, True), (2, 2)), TypeError, "start has the entry True"),
        (lambda: load_tile(X, (0, None), (2, 2)), TypeError, "start has the entry None"),
        (lambda: load_tile(X, np.zeros((2, 2), int), (2, 2)), TypeError, "use jax.vmap"),
        (lambda: jax.jit(lambda n: load_tile(X, (0, 0), (n, 2)))(2), TypeError, "as bounds"),
        (lambda: load_tile(X, (0, 0), (2**30, 1)), ValueError, "indices are 32-bit"),
        (lambda: load_tile(X, (0, 0), (2, 2), fill=X), TypeError, "pass a scalar"),
        (lambda: load_tile(jnp.arange(3), 0, 2, fill=-np.inf), ValueError, "int32 cannot hold"),
        (lambda: load_tile(jnp.arange(3), 0, 2, fill=0.5), ValueError, "fill is 0.5"),
        (lambda: load_tile(X.astype("uint8")[0], 0, 2, fill=-1), ValueError, "uint8 cannot"),
        (
            lambda: load_tile(jnp.zeros(3, jnp.float8_e4m3fn), 0, 2, fill=np.inf),
            ValueError,
            "float8_e4m3fn cannot hold",
        ),
        (lambda: load_tile(jax.random.key(0)[None], 0, 2), TypeError, "key_data"),
        (lambda: store_tile(X, X[0], (0, 0)), ValueError, "the same rank"),
        (lambda: store_tile(X, X.astype("int32"), (0, 0)), TypeError, "tile is int32 but x is"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_what_the_kernel_cannot_take_is_refused_not_rerouted():
    x = numbered((3,), np.complex64)
    assert_same(load_tile(x, 2, 2, fill=1j), np.array([3, 1j], np.complex64))
    with jax_nki.simulate():
        with pytest.raises(jax_nki.KernelError, match="NKI has no dtype complex64"):
            load_tile(x, 2, 2)
        huge = jax.ShapeDtypeStruct((2**16, 2**16), np.uint8)
        jax.jit(lambda x, row: load_tile(x, (row, 0), (4, 4))).lower(huge, 1)
        with pytest.raises(ValueError, match="32-bit index"):
            jax.jit(lambda x, at: load_tile(x, (at, at), (4, 4))).lower(huge, 1)
