"""`check_kernel` passes what is right, and names the worst element of what is not."""

import jax
import jax.numpy as jnp
import pytest
from derivative_support import normal, stored

import jax_nki
import nki.language as nl

X = normal(8, 16)


def scaled_square(x, factor):
    return stored(nl.multiply(nl.square(nl.load(x)), factor))


def with_backward_kernel(slope):
    forward = jax_nki.kernel(scaled_square)
    backward = jax_nki.kernel(
        lambda x, g: stored(nl.multiply(nl.multiply(nl.load(x), slope), nl.load(g)))
    )
    op = jax.custom_vjp(lambda x: forward(x, 1.0))
    op.defvjp(lambda x: (forward(x, 1.0), x), lambda x, g: (backward(x, g),))
    return op


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_right_kernels_pass(dtype):
    op, x = (
        jax_nki.kernel(scaled_square, reference=lambda x, factor: factor * x * x),
        X.astype(dtype),
    )
    for arguments in ((op, x, 3.0), (jax.jit(with_backward_kernel(2.0)), x)):
        assert jax_nki.check_kernel(*arguments) is None


@pytest.mark.parametrize("error", [0.5, jnp.nan])
def test_a_wrong_reference(error):
    op = jax_nki.kernel(scaled_square, reference=lambda x, a: (a * x * x).at[5, 11].add(error))
    with (
        jax_nki.simulate(),
        pytest.raises(AssertionError, match=r"result 0 .* 1 of 128 .*\[5, 11\].*reference"),
    ):
        jax_nki.check_kernel(op, X, 3.0)
    if error == 0.5:
        jax_nki.check_kernel(op, X, 3.0, atol=0.6)


def test_a_wrong_backward_kernel():
    with pytest.raises(AssertionError, match=r"gradient of args\[0\] differs .* the kernel's own"):
        jax_nki.check_kernel(jax.jit(with_backward_kernel(2.1)), X)


def test_a_wrong_batching_rule():
    kernel = jax_nki.kernel(scaled_square)
    op = jax.custom_batching.custom_vmap(lambda x: kernel(x, 1.0))
    op.def_vmap(lambda _, __, xs: (jnp.square(xs[::-1]), True))
    with pytest.raises(AssertionError, match=r"vmap gives .* a loop gives"):
        jax_nki.check_kernel(op, X)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"calls no jax_nki\.kernel"):
        jax_nki.check_kernel(jnp.sin, X)
    with pytest.raises(ValueError, match="rtol is -1"):
        jax_nki.check_kernel(jax_nki.kernel(scaled_square), X, 1.0, rtol=-1)
