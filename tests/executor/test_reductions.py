"""Reductions and scans, against NumPy."""

import numpy as np
import pytest
from on_chip import assert_same, computed, integers, normal, rounded

import nki.isa as nisa
import nki.language as nl
from jax_nki.ir import operators


@pytest.mark.parametrize("columns", [1, 5, 101])
@pytest.mark.parametrize("name", sorted(operators.REDUCTIONS))
def test_each_reduction(name, columns):
    x = integers(40, columns, dtype=np.int32)
    if name not in operators.BITWISE:
        x = np.exp2(x // 4, dtype=np.float32) * np.sign(x, dtype=np.float32)
        x[0, -1], x[1, 0], x[2], x[3] = np.nan, -np.inf, 2, 0

    def body(dst, x):
        nisa.tensor_reduce(dst, getattr(nl, name), x, axis=1)

    with np.errstate(invalid="ignore"):
        expected = getattr(np, name).reduce(x, axis=1, keepdims=True).astype(x.dtype)
    np.testing.assert_array_equal(computed(body, x, shape=(40, 1)), expected)


def test_trailing_axes_of_a_strided_view_are_summed_in_float32_and_negated():
    x = abs(integers(6, 3, 4, 800)).astype("bfloat16")

    def body(dst, x):
        nisa.tensor_reduce(dst, nl.add, x[:, :, 1:, ::2], axis=(2, 3), negate=True)

    expected = -x[:, :, 1:, ::2].astype(np.float32).sum((2, 3))
    assert_same(computed(body, x, shape=(6, 3), dtype=nl.float32), expected)


@pytest.mark.parametrize("reverse0", [False, True])
@pytest.mark.parametrize("reverse1", [False, True])
def test_a_scan_keeps_its_state_in_float32(reverse0, reverse1):
    a, b, initial = normal(9, 50), normal(9, 50, seed=1), normal(9, 1, seed=2)

    def body(dst, a, b, initial):
        nisa.tensor_tensor_scan(dst, a, b, initial, nl.subtract, nl.subtract, reverse0, reverse1)

    states = [initial[:, 0]]
    for x, y in zip(a.T, b.T, strict=True):
        partial = states[-1] - x if reverse0 else x - states[-1]
        states.append(y - partial if reverse1 else partial - y)
    expected = rounded(np.stack(states[1:], 1), "bfloat16")
    assert_same(computed(body, a, b, initial, dtype=nl.bfloat16), expected)
