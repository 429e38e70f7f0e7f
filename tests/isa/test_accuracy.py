"""`simulate(chip_accuracy=True)`, against the published and the measured errors."""

import jax
import numpy as np
import pytest
import scipy.special
from support import marked_line, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl


@jax_nki.kernel
def activate(x, name, scale=1.0):
    result = nl.ndarray(x.shape, x.dtype, nl.sbuf)
    nisa.activation(result, getattr(nl, name), nl.load(x), scale=scale)  # here
    return returned(result)


def on_the_chip(*args):
    with jax_nki.simulate(chip_accuracy=True):
        return np.asarray(activate(*args))


TRUTHS = {
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": np.reciprocal,
    "sigmoid": scipy.special.expit,
    "erf": scipy.special.erf,
}


@pytest.mark.parametrize(
    ("name", "low", "high", "bound"),
    [
        ("sqrt", 0.5, 2, 7),
        ("sqrt", 2.0**-80, 2.0**-60, 185),
        ("sqrt", 2.0**95, 2.0**118, 65536),
        ("rsqrt", 0.5, 2, 7),
        ("rsqrt", 2.0**-87, 2.0**-65, 349157),
        ("rsqrt", 2.0**81, 2.0**97, 32878),
        ("log", 0.9, 1.1, 8445),
        ("log", 3, 1e9, 396),
        ("exp", 0.01, 80, 22),
        ("reciprocal", 1e-9, 1e9, 122),
        ("sigmoid", 0.01, 8, 40),
        ("tanh", 0.01, 4, 4),
        ("erf", 0.01, 2, 4),
        ("sin", 0.01, np.pi, 4),
        ("arctan", 0.01, np.pi / 2, 4),
    ],
)
def test_the_error_nearly_reaches_its_bound_on_both_sides(name, low, high, bound):
    x = np.geomspace(low, high, 8192).astype(np.float32).reshape(64, -1)
    exact = (TRUTHS.get(name) or getattr(np, name))(x.astype(np.float64))
    found = on_the_chip(x, name)
    ulps = (found - exact) / np.spacing(abs(exact).astype(np.float32))
    assert -bound <= ulps.min() <= -bound / 2 and bound / 2 <= ulps.max() <= bound
    np.testing.assert_array_equal(on_the_chip(x.T, name), found.T)  # It goes by the value alone.
    np.testing.assert_allclose(activate(x, name), exact, rtol=4e-7)


def test_limits_and_ranges_are_kept():
    x = np.array([[-np.inf, np.nan, np.inf, 0, *np.linspace(5, 20, 999)]], np.float32)
    np.testing.assert_array_equal(on_the_chip(x, "exp")[0, :4], [0, np.nan, np.inf, 1])
    assert np.nanmax(on_the_chip(x, "tanh")) == np.nanmax(on_the_chip(x, "sigmoid")) == 1
    np.testing.assert_array_equal(on_the_chip(x, "square"), x * x)


@pytest.mark.parametrize(
    ("name", "value", "scale"),
    [
        ("sin", 9, 1),
        ("sin", 3, 3),
        ("arctan", -2, 1),
        ("log", 0, 1),
        ("sqrt", -1, 1),
        ("rsqrt", 2.0**100, 1),
        ("reciprocal", -(2.0**-50), 1),
    ],
)
def test_an_input_outside_the_valid_range_is_a_fault(name, value, scale):
    x = np.array([[1, value]], np.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as raised:
        on_the_chip(x, name, scale)
    for words in (marked_line(activate), f"nl.{name} is given {value * scale:.9g}", "valid only"):
        assert words in str(raised.value)


def test_integer_extrema_round_as_third_parties_report():
    @jax_nki.kernel
    def both(x):
        x = nl.load(x)
        return returned(nl.maximum(x, x)), returned(nl.add(x, x))

    x = np.array([[2**24 + 1]], np.int32)
    assert [each.item() for each in both(x)] == [2**24 + 1, 2**25 + 2]
    with jax_nki.simulate(chip_accuracy=True):
        assert [each.item() for each in both(x)] == [2**24, 2**25 + 2]


def test_the_option_is_a_bool():
    with (
        pytest.raises(TypeError, match="chip_accuracy is 1; pass True"),
        jax_nki.simulate(chip_accuracy=1),
    ):
        pass
