"""The functions of `nki.language` that take and return tiles, against NumPy."""

import numpy as np
import pytest
from instruction_support import on_tiles, run, tile
from numpy.testing import assert_allclose, assert_array_equal
from on_chip import EDGES, assert_same, integers, normal, rounded
from scipy.special import softmax
from support import returned

import nki.isa as nisa
import nki.language as nl

VALUES = np.concatenate([EDGES, np.float32([-0.3, 1.5, 9, 2**23 + 1, 0.99999994, 49, 1e5])])
X = normal(6, 3, 20)


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "sin", "cos", "tan"])
def test_functions_of_any_magnitude_are_correctly_rounded(name):
    function = getattr(nl, name)
    found, narrow = on_tiles(lambda x: (function(x), function(x, nl.int8)), VALUES[None])
    expected = getattr(np, name)(VALUES[None].astype(np.float64)).astype(np.float32)
    assert_same(found, expected)
    assert_same(narrow, rounded(expected, np.int8))


@pytest.mark.parametrize("name", ["divide", "mod", "fmod"])
def test_quotients_and_remainders_are_exact(name):
    a, b = VALUES[None], VALUES[:, None]
    ours, numpys = getattr(nl, name), getattr(np, name)
    found = on_tiles(lambda a, b: (ours(a, b), ours(a, 49.0), ours(-7, b)), a, b)
    for each, pair in zip(found, [(a, b), (a, 49), (-7, b)], strict=True):
        assert_same(each, numpys(*pair))


def test_integers_keep_all_32_bits():
    x = np.array([[2**31 - 1, -(2**31), 2**24 + 1, -7]], np.int32)
    found = on_tiles(lambda x: (nl.mod(x, 10), nl.fmod(x, 10), nl.floor(x), nl.divide(x, 2)), x)
    expected = (x % 10, np.fmod(x, 10), x, (x / 2).astype(np.float32))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def rms_norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * w


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (lambda x: nl.softmax(nl.multiply(x, 64.0)), lambda x: softmax(64 * x, -1)),
        (lambda x: nl.softmax(x, (1, 2)), lambda x: softmax(x, (1, 2))),
        (lambda x: nl.var(x, 2), lambda x: x.var(2, keepdims=True)),
        (lambda x: nl.all(nl.greater(x, -2.0), 2), lambda x: (x > -2).all(2)),
        (lambda x: nl.rms_norm(x, x[:1, :1], 2, 20, 0.1), lambda x: rms_norm(x, x[:1, :1])),
        (lambda x: nl.log1p(nl.square(x)), lambda x: np.log1p(x * x)),
        (lambda x: nl.power(nl.abs(x), x), lambda x: abs(x) ** x),
    ],
)
def test_composites(ours, numpys):
    x = X.copy()
    x[5, 0, 0] = np.nan
    assert_allclose(on_tiles(ours, x), numpys(x.astype(np.float64)), rtol=1e-5, atol=1e-30)


def test_where_never_mixes_in_the_value_that_it_does_not_choose():
    a, b = np.meshgrid(EDGES, EDGES)
    mask = integers(13, 13)
    found = on_tiles(lambda m, a, b: (nl.where(m, a, b), nl.where(m[:, :1], 2, b)), mask, a, b)
    assert_same(found[0], np.where(mask, a, b))
    assert_same(found[1], np.where(mask[:, :1], 2, b))


def test_gather_flattened():
    indices = np.random.default_rng(0).integers(60, size=(6, 7), dtype=np.int32)
    expected = np.take_along_axis(X.reshape(6, 60), indices, 1)
    assert_same(on_tiles(nl.gather_flattened, X, indices), expected)


def test_shared_identity_matrix():
    def body():
        nl.shared_identity_matrix(5, dst=(given := tile(5, 5)))
        return nl.shared_identity_matrix(128), given

    default, given = on_tiles(body)
    assert_same(default, np.eye(128, dtype=np.uint8))
    assert_same(given, np.eye(5, dtype=np.float32))


def test_device_print_shows_the_values_of_every_trip(capfd):
    def kernel(x):
        total = nl.zeros((2, 2), nl.int32)

        def body(_):
            nisa.tensor_scalar(total, total, nl.add, 1.0)
            nl.device_print("total", total)

        nl.fori_loop(0, 2, body)
        nl.device_print("x", x)
        return returned(total)

    assert_array_equal(run(kernel, np.float32([[[0.1, -np.inf]], [[np.nan, 16777216]]])), 2)
    assert capfd.readouterr().out == (
        "total\n[[1 1]\n [1 1]]\ntotal\n[[2 2]\n [2 2]]\nx\n[[[0.1 -inf]]\n [[nan 16777216]]]\n"
    )
