"""The elementwise instructions, against NumPy."""

import numpy as np
import pytest
from on_chip import EDGES, assert_same, bits, computed, integers, normal, rounded
from scipy.special import erf, expit, ndtr

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir import operators

ARITHMETIC = {
    **{name: getattr(np, name) for name in operators.ARITHMETIC if not name.startswith("abs_")},
    "abs_max": lambda a, b: np.where((abs(a) > abs(b)) | np.isnan(a), a, b),
    "abs_min": lambda a, b: np.where((abs(a) < abs(b)) | np.isnan(a), a, b),
    "abs": lambda a, b: abs(a),
    "square": lambda a, b: a * a,
    "relu": lambda a, b: np.maximum(a, 0),
    "rsqrt": lambda a, b: 1 / np.sqrt(a),
    "reciprocal": lambda a, b: 1 / a,
    "bypass": lambda a, b: a,
}
BITWISE = {name: getattr(np, name) for name in operators.BITWISE} | {"invert": lambda a, b: ~a}


def silu_dx(x):
    return expit(x) * (1 + x * expit(-x))


ACTIVATIONS = {
    **{name: getattr(np, name) for name in "square tanh exp log sin arctan sqrt sign abs".split()},  # noqa: SIM905
    "copy": lambda x: x,
    "sigmoid": expit,
    "relu": lambda x: np.maximum(x, 0),
    "log1p": np.log1p,
    "gelu": lambda x: x * ndtr(x),
    "gelu_dx": lambda x: ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
    "gelu_apprx_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu_apprx_sigmoid": lambda x: x * expit(1.702 * x),
    "gelu_apprx_sigmoid_dx": lambda x: silu_dx(1.702 * x),
    "silu": lambda x: x * expit(x),
    "silu_dx": silu_dx,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "erf": erf,
    "erf_dx": lambda x: 2 / np.sqrt(np.pi) * np.exp(-x * x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
}


@pytest.fixture(autouse=True)
def edge_values_are_meant():
    with np.errstate(all="ignore"), jax_nki.target("trn3"):
        yield


@pytest.mark.filterwarnings("ignore:.*takes one operand")
@pytest.mark.parametrize("name", sorted(operators.ARITHMETIC | operators.UNARY))
def test_each_operator_on_every_pair_of_edge_values(name):
    a, b = np.meshgrid(EDGES, EDGES)
    n, op = len(EDGES), getattr(nl, name)

    def body(dst, a, b):
        nisa.tensor_tensor(dst[:, :n], a, b, op)
        nisa.tensor_scalar(dst[:, n : 2 * n], a, op, b[:, :1])
        nisa.tensor_scalar(dst[:, 2 * n :], a, op, b[:, :1], reverse0=True)

    expected = np.hstack([ARITHMETIC[name](*pair) for pair in [(a, b), (a, b), (b, a)]])
    # NumPy's own power is vectorised, and may differ from libm's in the last place.
    found, rtol = computed(body, a, b, shape=(n, 3 * n)), 2e-7 if name == "power" else 0
    np.testing.assert_allclose(found, expected.astype(np.float32), rtol=rtol)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum", "less", "power"])
def test_32_bit_integers_are_exact_and_wrap(name, dtype):
    values = np.array([0, 1, 3, 2**24 + 1, 2**31 - 1, 2**31, 2**32 - 1]).astype(dtype)
    a, b = np.meshgrid(values, values[:5] if name == "power" else values)
    found = computed(lambda dst, a, b: nisa.tensor_tensor(dst, a, b, getattr(nl, name)), a, b)
    assert_same(found, ARITHMETIC[name](a, b).astype(dtype))


def test_integers_on_the_vector_engine_go_through_float32():
    a = np.array([[2**24 + 1, 2**31 - 1]], np.int32)
    found = computed(lambda dst, a: nisa.tensor_tensor(dst, a, a, nl.add, nisa.engine.vector), a)
    assert found.tolist() == [[2**25, 2**31 - 1]]


@pytest.mark.filterwarnings("ignore:.*takes one operand")
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32])
@pytest.mark.parametrize("name", sorted(operators.BITWISE))
def test_bitwise_operators_see_no_sign(name, dtype):
    a, b = np.meshgrid(np.array([0, 1, 77, -1, -100]).astype(dtype), np.array([0, 3, 7, 70], dtype))

    def body(dst, a, b):
        nisa.tensor_tensor(dst[:, :5], a, b, getattr(nl, name))
        nisa.tensor_scalar(dst[:, 5:], a, getattr(nl, name), b[:, :1])

    expected = np.tile(BITWISE[name](bits(a), bits(b)), 2).view(dtype)
    assert_same(computed(body, a, b, shape=(4, 10)), expected)


def test_what_one_shift_drops_is_lost_to_the_next():
    def body(dst, a):
        nisa.tensor_scalar(dst, a, nl.left_shift, 8, op1=nl.right_shift, operand1=12)

    assert computed(body, np.array([[0xABCDEF12]], np.uint32)).item() == 0xCDEF1


@pytest.mark.parametrize("shape", [(5, 1), (128, 33), (3, 5000)])
@pytest.mark.parametrize("reverse", [False, True])
def test_two_operators_round_once(shape, reverse):
    x, y, row = normal(*shape), normal(*shape, seed=1), normal(shape[0], 1, seed=2)

    def scalar(dst, x, row):
        nisa.tensor_scalar(dst, x, nl.subtract, row, reverse, nl.subtract, 0.3, not reverse)

    def mixed(dst, x, y, row):
        nisa.scalar_tensor_tensor(dst, x, nl.subtract, row, nl.subtract, y, reverse, not reverse)

    for body, arrays, last in [(scalar, (x, row), np.float32(0.3)), (mixed, (x, y, row), y)]:
        expected = (row - x) - last if reverse else last - (x - row)
        assert_same(computed(body, *arrays, dtype=nl.bfloat16), rounded(expected, "bfloat16"))


def activated(name, x):
    engine = nisa.engine.gpsimd if name == "log1p" else nisa.engine.scalar
    return computed(lambda dst, x: nisa.activation(dst, getattr(nl, name), x, engine=engine), x)


@pytest.mark.parametrize("name", sorted(operators.ACTIVATIONS - {"prelu"}))
def test_each_activation(name):
    x = np.concatenate([EDGES, np.linspace(-12, 12, 1001, dtype=np.float32)])[None]
    expected = ACTIVATIONS[name](x.astype(np.float64)).astype(np.float32)
    # 1.702 * x overflows in float32 but not in the reference.
    is_comparable = (x != np.float32(3e38)) | (name != "gelu_apprx_sigmoid_dx")
    found = activated(name, x)
    np.testing.assert_allclose(found[is_comparable], expected[is_comparable], rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("name", ["exp", "sigmoid", "silu", "tanh"])
def test_vectorised_functions_are_within_four_ulp(name):
    lowest = -110 if name == "exp" else -85
    x = np.concatenate([np.linspace(lowest, 88.7, 64000), np.geomspace(1e-9, 4, 64000)])
    x = x.astype(np.float32).reshape(128, -1)
    exact = ACTIVATIONS[name](x.astype(np.float64))
    ulp = np.spacing(abs(exact).astype(np.float32))
    assert (abs(activated(name, x) - exact) / ulp).max() <= 4


def test_activation_scales_then_adds_and_keeps_its_sums_between_calls():
    x, scale, bias = integers(70, 100), integers(70, 1, seed=1), integers(70, 1, seed=2)
    cmd = nisa.reduce_cmd

    def body(dst, x, scale, bias):
        commands = [cmd.reset_reduce, cmd.reduce, cmd.idle, cmd.reset, cmd.reduce]
        for i, command in enumerate(commands):
            total = dst[:, i : i + 1]
            nisa.activation(dst[:, 5:], nl.square, x, bias, scale, nl.add, total, command)

    y = (x * scale + bias) ** 2
    expected = np.hstack([y.sum(1, keepdims=True) * np.float32([[1, 2, 2, 0, 1]]), y])
    assert_same(computed(body, x, scale, bias, shape=(70, 105)), expected)


def test_reciprocal():
    assert_same(computed(nisa.reciprocal, EDGES[None]), 1 / EDGES[None])


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.int16])
def test_iota(dtype):
    def body(dst, _):
        nisa.iota(dst, [[-100, 2], [0, 3], [7, 50]], offset=5, channel_multiplier=2**24 + 1)

    p, i, _, k = np.indices((9, 2, 3, 50)).reshape(4, 9, 300)
    exact = 5 + p * (2**24 + 1) - 100 * i + 7 * k
    expected = exact.astype(dtype) if dtype is np.int32 else rounded(exact.astype("f4"), dtype)
    assert_same(computed(body, np.zeros((9, 300), dtype)), expected)


@pytest.mark.parametrize("name", sorted(operators.COMPARISONS))
def test_affine_select(name):
    x = np.resize(EDGES, (40, 70))

    def body(dst, x):
        nisa.affine_select(dst, [[-1, 70]], 1, x, -9.0, getattr(nl, name), offset=3)

    row, column = np.indices(x.shape)
    assert_same(computed(body, x), np.where(ARITHMETIC[name](row - column + 3, 0), x, -9))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("is_constant", [False, True])
def test_tensor_copy_predicated_keeps_every_bit(reverse, is_constant):
    old, new = np.random.default_rng(0).integers(0, 2**31, (2, 30, 100), np.int32)
    predicate = (integers(30, 100) > 0).astype(np.uint16) * 256

    def body(dst, old, new, predicate):
        nisa.tensor_copy(dst, old)
        nisa.tensor_copy_predicated(dst, 2**30 + 1 if is_constant else new, predicate, reverse)

    expected = np.where((predicate != 0) != reverse, 2**30 + 1 if is_constant else new, old)
    assert_same(computed(body, old, new, predicate), expected)


def test_an_instruction_reads_before_it_writes():
    x = integers(4, 5000)

    def body(dst, x):
        nisa.tensor_copy(dst, x)
        nisa.tensor_tensor(dst[:, 1:], dst[:, :-1], dst[:, 1:], nl.add)
        nisa.tensor_scalar(dst, dst, nl.subtract, dst[:, :1])
        nisa.dma_copy(dst[1:, :], dst[:-1, :])

    expected = np.hstack([x[:, :1], x[:, :-1] + x[:, 1:]]) - x[:, :1]
    np.testing.assert_array_equal(computed(body, x), expected[[0, 0, 1, 2]])
