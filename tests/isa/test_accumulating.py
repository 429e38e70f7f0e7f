"""The instructions that share the engines' accumulators, against NumPy."""

import numpy as np
import pytest
from instruction_support import on_tiles, tile
from numpy.testing import assert_allclose, assert_array_equal
from on_chip import EDGES, assert_same, integers, normal, rounded

import jax_nki
import nki.isa as nisa
import nki.language as nl

CMD = nisa.reduce_cmd
LOWEST = np.finfo(np.float32).min
# One row of ordinary numbers, then a row for each edge value among them.
X = integers(len(EDGES) + 1, 40)
X[1:, 7] = EDGES
ROWS = len(X)
COLUMN = integers(ROWS, 1, seed=1)
REDUCTIONS = {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}


def test_activation_reduce_sums_before_rounding_and_starts_afresh():
    x = normal(128, 700)

    def body(x):
        dst, total = tile(128, 700, dtype=nl.bfloat16), tile(128, 1)
        for _ in range(2):
            nisa.activation_reduce(dst, nl.square, x, nl.add, total, bias=1.0, scale=2.0)
        return dst, total

    dst, total = on_tiles(body, x)
    squares = np.square(2 * x + 1)
    assert_same(dst, rounded(squares, "bfloat16"))
    assert_allclose(total, squares.sum(1, np.float64, keepdims=True), rtol=1e-6)


def test_the_two_engines_accumulate_apart():
    def body(x):
        dst, totals = tile(ROWS, 40), tile(ROWS, 2)
        nisa.activation(dst, nl.copy, x, reduce_op=nl.add, reduce_cmd=CMD.reset_reduce)
        nisa.tensor_scalar_reduce(dst, x, nl.add, 0.0, nl.maximum)
        nisa.activation(dst, nl.abs, x, None, 1.0, nl.add, totals[:, :1], CMD.reduce)
        nisa.tensor_scalar_reduce(
            dst, x, nl.multiply, -1.0, nl.max, totals[:, 1:], False, CMD.reduce
        )
        return totals

    assert_allclose(on_tiles(body, X), np.stack([X.sum(1) + abs(X).sum(1), abs(X).max(1)], 1))


@pytest.mark.parametrize(
    ("op0", "op1", "reverse", "expected"),
    [
        ("multiply", "add", False, lambda: X * COLUMN + 3),
        ("multiply", "subtract", True, lambda: 3 - X * COLUMN),
        ("subtract", "bypass", True, lambda: COLUMN - X),
        ("bypass", "bypass", False, lambda: X),
    ],
)
def test_activate2_with_prelu(op0, op1, reverse, expected):
    def body(x, column):
        dst, stages = tile(ROWS, 40), (getattr(nl, op0), getattr(nl, op1))
        nisa.activate2(dst, nl.prelu, x, column, 3.0, *stages, 0.25, reverse, op1 == "subtract")
        return dst

    before = expected()
    assert_same(on_tiles(body, X, COLUMN), np.where(before < 0, before / 4, before))


@pytest.mark.parametrize("name", ["add", "maximum", "minimum", "abs_max", "abs_min"])
def test_activate2_reduces(name):
    x = np.vstack([normal(3, 70), np.full((1, 70), np.nan, np.float32)])

    def body(x):
        dst, total = tile(4, 35), tile(4, 1)
        for half, command in [(x[:, :35], CMD.reset_reduce), (x[:, 35:], CMD.reduce)]:
            reduction = {"reduce_op": getattr(nl, name), "reduce_res": total, "reduce_cmd": command}
            nisa.activate2(dst, nl.copy, half, 0.0, 0.0, nl.bypass, nl.bypass, **reduction)
        return total

    if name in REDUCTIONS:
        expected = REDUCTIONS[name](x, 1)
    else:
        expected = x[range(4), getattr(np, f"arg{name[4:]}")(abs(x), 1)]
    assert_allclose(on_tiles(body, x)[:, 0], expected, rtol=1e-5)


def test_exponential_loads_its_sum():
    def body(x, column):
        dst, total = tile(ROWS, 40), tile(ROWS, 1)
        nisa.exponential(dst, x, column, total, CMD.load_reduce, column)
        return dst, total

    dst, total = on_tiles(body, X, COLUMN)
    assert_allclose(dst, np.exp(X - COLUMN), rtol=1e-6)
    assert_allclose(total, COLUMN + np.exp(X - COLUMN).sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_tensor_scalar_reduce_saturates_dst_but_not_the_total(name):
    x = X[:, 5:10]

    def body(x, column):
        dst, totals, op = tile(ROWS, 5, dtype=nl.int8), tile(ROWS, 2), getattr(nl, name)
        nisa.tensor_scalar_reduce(
            dst, x, nl.multiply, 64.0, op, totals[:, :1], reduce_res_negate=True
        )
        nisa.tensor_scalar_reduce(
            dst, x, nl.multiply, 64.0, op, totals[:, 1:], False, CMD.load_reduce, column
        )
        return dst, totals

    dst, totals = on_tiles(body, x, COLUMN)
    total = REDUCTIONS[name](x * 64, 1, keepdims=True)
    assert_same(dst, rounded(x * 64, np.int8))
    assert_allclose(totals, np.hstack([-total, getattr(np, name)(total, COLUMN)]), atol=1e-30)


def test_scalar_tensor_tensor_sums():
    def body(x, column):
        total = tile(ROWS, 1)
        nisa.scalar_tensor_tensor(
            x, x, nl.add, column, nl.multiply, x, False, False, CMD.reset_reduce, nl.add, total
        )
        return x, total

    dst, total = on_tiles(body, X, COLUMN)
    assert_same(dst, (X + COLUMN) * X)
    assert_allclose(total, ((X + COLUMN) * X).sum(1, keepdims=True), atol=1e-30)


@pytest.mark.parametrize(
    ("name", "identity"),
    [("add", 0), ("subtract", 0), ("multiply", 1), ("maximum", -np.inf), ("minimum", np.inf)],
)
@pytest.mark.parametrize("loads", [False, True])
def test_tensor_scalar_cumulative_carries_on_in_the_next_call(name, identity, loads):
    def body(x, column):
        dst, op = tile(ROWS, 40), getattr(nl, name)
        start = (column, CMD.load_reduce) if loads else ()
        nisa.tensor_scalar_cumulative(dst[:, :25], x[:, :25], nl.add, op, 0.5, *start)
        nisa.tensor_scalar_cumulative(dst[:, 25:], x[:, 25:], nl.add, op, 0.5, None, CMD.reduce)
        return dst

    total, expected = COLUMN[:, 0] if loads else np.float32(identity), []
    for column in X.T:
        expected.append(total := getattr(np, name)(column + 0.5, total))
    assert_array_equal(on_tiles(body, X, COLUMN), np.stack(expected, 1))


def test_range_select_fills_with_the_lowest_float32():
    low = np.arange(100, 100 + ROWS, dtype=np.float32)[:, None]
    high = low + 20
    high[0] = np.nan

    def body(x, low, high):
        dst, largest = tile(ROWS, 40, dtype=nl.bfloat16), tile(ROWS, 1)
        bounds = nl.greater_equal, nl.less, low, high
        nisa.range_select(dst, x, *bounds, reduce_res=largest, range_start=106)
        return dst, largest

    dst, largest = on_tiles(body, X, low, high)
    positions = 106 + np.arange(40)
    expected = np.where((positions >= low) & (positions < high), X, LOWEST)
    assert_same(dst, rounded(expected, "bfloat16"))
    assert_array_equal(largest, expected.max(1, keepdims=True))
    assert (dst[0, 0], largest[0, 0]) == (-np.inf, LOWEST)


def test_range_select_ignores_another_fill_as_the_chip_does():
    def body(x, bound):
        nisa.range_select(x, x, nl.less, nl.less, bound, bound, on_false_value=-9984.0)
        return x

    with pytest.warns(jax_nki.KernelWarning, match="always fills"):
        found = on_tiles(body, np.ones((1, 2), np.float32), np.ones((1, 1), np.float32))
    assert found.tolist() == [[1, LOWEST]]


@pytest.mark.parametrize("reverse", [False, True])
def test_select_reduce(reverse):
    mask = integers(ROWS, 40, dtype=np.int8, seed=2)

    def body(x, mask, column):
        largest = tile(ROWS, 1)
        nisa.select_reduce(x, mask, x, column, largest, CMD.reset_reduce, nl.max, reverse)
        return x, largest

    dst, largest = on_tiles(body, X, mask, COLUMN)
    expected = np.where((mask != 0) != reverse, X, COLUMN)
    assert_same(dst, expected)
    assert_array_equal(largest, expected.max(1, keepdims=True))
