"""Each elementwise operation against `lax`, on every pair of awkward values."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from codegen_support import as_kernel, assert_same, check
from jax import lax

import jax_nki

FLOATS = ["float32", "bfloat16", "float16"]
INTEGERS = ["int32", "uint32", "int16", "uint16", "int8", "uint8"]


def floats(dtype, count=60):
    rng = np.random.default_rng(0)
    edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 7, 49, 0.49999997, 0.999, 1.001, 1e-3, 88, 1e-20, 1e-37]
    edges += [127.5, 255.9, 65535.5, 2**23 + 1, 2**24, 2**31, 2**32, 1e20, 1e38, 3e38, np.inf]
    random = rng.standard_normal(count) * 10.0 ** rng.integers(-3, 5, count)
    with np.errstate(over="ignore"):
        x = np.concatenate([edges, np.negative(edges), [np.nan], random]).astype(jnp.dtype(dtype))
    return x[~(np.abs(x.astype(np.float32)) < float(jnp.finfo(dtype).tiny)) | (x == 0)]


def integers(dtype):
    rng = np.random.default_rng(0)
    edges = [2**n + d for n in (0, 2, 3, 4, 5, 7, 8, 15, 16, 24, 25, 30, 31) for d in (-1, 0, 1)]
    random = rng.integers(0, 2**32, 50) >> rng.integers(0, 28, 50)
    return np.concatenate([edges, np.negative(edges), random]).astype(dtype)


def pairs(values):
    return [np.ascontiguousarray(each) for each in np.meshgrid(values, values)]


def named(names):
    return {name: getattr(lax, name) for name in names.split()}


def on_first(cases):
    return {name: lambda x, _, f=f: f(x) for name, f in cases.items()}


COMPARISONS = named("eq ne lt le gt ge max min")
CHOICES = {
    "select": lambda x, y: lax.select(x < y, x, y),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.full((), 100, x.dtype)),
    "select_n": lambda x, y: lax.select_n((x < y).astype(int) + (x < 9).astype(int), x, y, x + x),
}


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_operations(dtype):
    unary = named("neg abs sign floor ceil is_finite square stop_gradient")
    unary |= {method: functools.partial(lax.round, rounding_method=method) for method in (0, 1)}
    cases = named("rem") | COMPARISONS | CHOICES | on_first(unary)
    check(cases, *pairs(floats(dtype)), ulps=0 if dtype == "float32" else 0.01)
    check(named("add sub mul"), *pairs(floats(dtype)), ulps=0.01)


def test_zeros_keep_their_sign():
    x = np.array([0.0, -0.0, -0.25, 0.25, -3.0], np.float32)
    cases = named("neg sign floor ceil round sqrt sin tan cbrt") | {
        "div": lambda x: x / 3,
        "rem": lambda x: lax.rem(x, 1.5),
    }
    results = as_kernel(lambda x: [f(x) for f in cases.values()], x)(x)
    for (name, f), result in zip(cases.items(), results, strict=True):
        expected = np.asarray(f(x))
        zeros = expected == 0
        assert np.array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros])), name


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_floats(dtype):
    check(named("div pow atan2"), *pairs(floats(dtype)))


def test_whole_quotients_are_exact():
    quotient, divisor = pairs(np.arange(1, 301, dtype=np.float32))
    (result,) = as_kernel(lambda x, y: [x / y], divisor, divisor)(quotient * divisor, divisor)
    np.testing.assert_array_equal(result, quotient)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_quotient_is_exact_if_it_can_be_and_else_within_a_unit(dtype):
    rng, digits = np.random.default_rng(0), jnp.finfo(dtype).nmant + 1
    bits = rng.integers(1, digits, 1 << 18)
    whole, divisor = (rng.integers(1, 2**n + 1) for n in (bits, digits - bits))
    x = np.concatenate([whole * divisor, rng.uniform(1, 2, len(bits))]).astype(dtype)
    y = np.concatenate([divisor, rng.uniform(1, 2, len(bits))]).astype(dtype)
    (result,) = as_kernel(lambda x, y: [x / y], x, y)(x, y)
    true = x.astype(float) / y.astype(float)
    np.testing.assert_array_equal(result[: len(bits)].astype(float), whole)
    unit = 2.0 ** (np.floor(np.log2(true)) + 1 - digits)
    assert (np.abs(result.astype(float) - true) < unit).all()


FUNCTIONS = {
    **{
        name: getattr(np, name) for name in ["exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt"]
    },
    **{
        name: getattr(np, name)
        for name in ["tanh", "sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos"]
    },
    "atan": np.atan,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
}
OF_EXP = ("sinh", "cosh", "logistic")


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_against_float64(dtype):
    x = floats(dtype, 2000)
    results = as_kernel(lambda x: [getattr(lax, name)(x) for name in FUNCTIONS], x)(x)
    for (name, function), result in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            assert_same(result, function(x.astype(np.float64)).astype(x.dtype), name)


def test_functions_with_the_chips_errors():
    """Subnormals, infinities and NaN too must be brought into the engine's valid ranges."""
    near_one = 1 + np.ldexp([[-1], [1]], -np.arange(1, 24)).ravel()
    x = np.concatenate([floats("float32", 2000), near_one, near_one - 1]).astype(np.float32)
    functions = FUNCTIONS | {name: getattr(np, name) for name in ("sin", "cos", "tan")}

    def together(x):
        return [getattr(lax, name)(x) for name in functions]

    with jax_nki.simulate(chip_accuracy=True):
        results = as_kernel(together, x)(x)
        as_kernel(together, x[:2])(np.array([1e-42, -1e-42], np.float32))
    for (name, function), result in zip(functions.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        assert_same(result, expected, name, ulps=5 if "exp" in name or name in OF_EXP else 1)


def test_functions_of_two_floats_with_the_chips_errors():
    with jax_nki.simulate(chip_accuracy=True):
        check(
            named("div pow atan2 rem max"),
            *pairs(floats("float32")),
            ulps=5,
        )


def test_erfc_keeps_its_tail():
    x = np.linspace(-5, 9, 999, dtype=np.float32)
    (result,) = as_kernel(lambda x: [lax.erfc(x)], x)(x)
    # Rounding x**2, which is up to 81, costs the exponential that many half units.
    np.testing.assert_allclose(result, scipy.special.erfc(x.astype(np.float64)), rtol=1e-5)


def test_sine_and_cosine_of_any_angle():
    rng = np.random.default_rng(0)
    large = rng.uniform(1, 2, 2000) * 2.0 ** rng.integers(-5, 127, 2000)
    # The last of these are the floats that come nearest to a multiple of pi / 2.
    zeros = [*np.arange(-2000, 2000) * np.pi / 2, 252.89821, 16367173 * 2.0**72, 10741887 * 2.0**11]
    x = np.concatenate([floats("float32"), large, zeros]).astype("f")
    sine, cosine, tangent = as_kernel(lambda x: [lax.sin(x), lax.cos(x), lax.tan(x)], x)(x)
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64)
        np.testing.assert_allclose(sine, np.sin(exact), rtol=5e-7)
        np.testing.assert_allclose(cosine, np.cos(exact), rtol=5e-7)
        np.testing.assert_allclose(tangent, np.tan(exact), rtol=1e-6)
    np.testing.assert_array_equal(sine[np.abs(x) < 1e-10], x[np.abs(x) < 1e-10])


def test_integer_powers():
    powers = {n: functools.partial(lax.integer_pow, y=n) for n in (0, 1, 2, 3, 7, 12)}
    check(powers, integers("int32"))
    check(powers | {-n: lambda x, n=n: x**-n for n in (1, 2, 5)}, np.linspace(-3, 3, 61, dtype="f"))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operations(dtype):
    binary = "add sub mul div rem shift_left shift_right_logical shift_right_arithmetic "
    unary = "bitwise_not population_count clz sign square" + " abs neg" * dtype.startswith("int")
    cases = named(binary + "bitwise_and bitwise_or bitwise_xor") | on_first(named(unary))
    cases |= {"floor_divide": jnp.floor_divide, "mod": jnp.mod}
    check(cases | COMPARISONS | CHOICES, *pairs(integers(dtype)))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_integers_with_constants(dtype):
    constants = np.array([0, 1, 3, 8, 31, 2**24 + 1, 2**31 - 1, 2**31, 2**32 - 7]).astype(dtype)
    operations = named("add sub mul div rem shift_left shift_right_arithmetic bitwise_and")
    cases = {}
    for name, f in (operations | named("lt eq max min")).items():
        for c in constants:
            cases[name, "x", c] = lambda x, f=f, c=c: f(x, c)
            cases[name, c, "x"] = lambda x, f=f, c=c: f(c, x)
    check(cases, integers(dtype))


def test_random_quotients():
    rng = np.random.default_rng(1)
    x, y = (rng.integers(0, 2**32, (2, 128, 999)) >> rng.integers(0, 32, (2, 128, 999))).astype("I")
    check(named("div rem"), x, y)
    check(named("div rem"), x.view("i"), y.view("i"))
    x, y = rng.standard_normal((2, 128, 999)) * 2.0 ** rng.integers(-99, 99, (2, 128, 999))
    check(named("rem"), x.astype("f"), y.astype("f"), ulps=0)


def test_logic():
    cases = named("bitwise_and bitwise_or bitwise_xor") | on_first(named("bitwise_not"))
    check(cases | COMPARISONS, *pairs(np.array([False, True])))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_casts(dtype):
    x = floats(dtype) if dtype in FLOATS else integers(dtype)
    cases = {to: lambda x, to=to: x.astype(to) for to in (*FLOATS, *INTEGERS, "bool")}
    for to in INTEGERS if dtype != "bool" else ():
        if np.dtype(to).itemsize == x.itemsize:
            cases["bits", to] = lambda x, to=to: lax.bitcast_convert_type(x, to)
    check(cases, x, ulps=0)


def test_16_bit_floats_round_after_each_equation():
    x = np.ones(4, jnp.bfloat16)
    (result,) = as_kernel(lambda x: [x + 2.0**-9 + 2.0**-9 + 2.0**-9 - 1], x)(x)
    assert not result.any()


@pytest.mark.skipif(not hasattr(lax, "mulhi"), reason="this JAX has no mulhi")
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "uint8"])
def test_the_high_half_of_a_product(dtype):
    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 200)).astype(dtype)
    (found,) = as_kernel(lambda x, y: [lax.mulhi(x, y)], x, y)(x, y)
    assert found.tolist() == [int(a) * int(b) >> 8 * x.itemsize for a, b in zip(x, y, strict=True)]


@pytest.mark.parametrize(
    ("wide", "narrow"), [("float32", "uint8"), ("int32", "bfloat16"), ("float16", "int8")]
)
def test_bitcasts_between_widths(wide, narrow):
    x = np.random.default_rng(0).integers(1, 100, (3, 40)).astype(wide)
    parts = x.view(narrow).reshape(3, 40, -1)
    there, back = as_kernel(
        lambda x, p: [lax.bitcast_convert_type(x, narrow), lax.bitcast_convert_type(p, wide)],
        x,
        parts,
    )(x, parts)
    assert (there.tobytes(), back.tobytes(), there.shape) == (x.tobytes(), x.tobytes(), parts.shape)
