"""Loops and branches that act on tangents, as they do in a `custom_jvp` rule."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import close

import jax_nki


def power(x, n):
    return lax.fori_loop(0, n, lambda i, product: jnp.where(i < 9, product * x, 0), 1.0)


def nested_power(x, n):
    def step(state):
        return state[0] + 1, lax.cond(state[0] < n, lambda: state[1] * x, lambda: state[1])

    return lax.while_loop(lambda state: state[0] <= n, step, (0, 1.0))[1]


def loop_on_the_tangent(x, n, t):
    return power(x, n), lax.fori_loop(1, n, lambda i, t: t * x, t * n.astype("float32"))


def branch_on_the_tangent(x, n, t):
    return power(x, n), lax.cond(n == 3, lambda: 3 * x * x * t, lambda: t)


def on_both(fun):
    return lambda x, n, t: jax.jvp(lambda x: fun(x, n), (x,), (t,))


RULES = {
    "loop on the tangent": loop_on_the_tangent,
    "branch on the tangent": branch_on_the_tangent,
    "loop on both": on_both(power),
    "branch on both": on_both(lambda x, n: lax.cond(n == 3, lambda: x**3, lambda: x)),
    "branch in a loop on both": on_both(nested_power),
}


@pytest.fixture(params=RULES)
def custom_power(request):
    """`x ** n`, for `n` of 1 or 3."""
    fun = jax.custom_jvp(power)
    fun.defjvp(lambda primals, tangents: RULES[request.param](*primals, tangents[0]))
    return jax_nki.on_chip(fun, max_steps=4)


def test_reverse_mode(path, custom_power):
    close(jax.jit(jax.value_and_grad(custom_power))(2.0, 3), (8, 12))


def test_compositions(custom_power):
    lanes = jax.vmap(jax.grad(custom_power), (None, 0))
    close(jax.jit(lanes)(2.0, jnp.array([1, 3])), jnp.array([1, 12]))
    close(jax.jit(jax.grad(jax.grad(custom_power)))(2.0, 3), 12)
    squared = jax.checkpoint(lambda x, n: custom_power(x, n) ** 2)
    close(jax.jit(jax.value_and_grad(squared))(2.0, 3), (64, 192))


def test_the_gradient_lowers_for_neuron(custom_power):
    with installed():
        assert_neuron_accepts(lower_for_neuron(jax.value_and_grad(custom_power), 2.0, 3))


def test_a_linear_loop_transposes(path):
    matrix, x = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1.0, -2.0])

    def transposed(x, n):
        def linear(x):
            return jax_nki.fori_loop(0, n, lambda i, c: matrix @ c + x, x, max_steps=3)

        return jax.linear_transpose(linear, x)(x)[0]

    close(jax.jit(transposed)(x, 2), x @ (matrix @ matrix + matrix) + x)


def test_on_chip_reaches_into_custom_root(path):
    def newton(f, x):
        return lax.while_loop(lambda x: abs(f(x)) > 1e-6, lambda x: x - f(x) / jax.grad(f)(x), x)

    @jax_nki.on_chip
    def root(a):
        return lax.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: y / g(1.0))

    close(jax.jit(jax.value_and_grad(root))(4.0), (2, 0.25))
    if path == "reference":
        with installed():
            assert_neuron_accepts(lower_for_neuron(jax.value_and_grad(root), 4.0))


def test_functions_that_later_releases_of_jax_make_primitives(path):
    def step(i, x):
        picked = x[jnp.nonzero(x > 1, size=3)[0]]
        return jnp.log2(jnp.ldexp(picked, 2)) + jnp.tanh(jnp.polyval(x[:2], x) / 20)

    def derivative(loop):
        return jax.jit(jax.value_and_grad(lambda x: loop(0, 2, step, x).sum()))

    x = jnp.array([0.5, 2.0, 3.0])
    close(derivative(jax_nki.fori_loop)(x), derivative(lax.fori_loop)(x))


def test_a_ref_is_refused():
    ref = jax.new_ref(jnp.zeros(3))
    with pytest.raises(TypeError, match=r"cannot use a jax\.Ref"):
        jax_nki.fori_loop(0, 3, lambda i, c: c + ref[i], 0.0)
    with pytest.raises(TypeError, match=r"cannot use a jax\.Ref"):
        jax_nki.fori_loop(0, 3, lambda i, c: jax.new_ref(c)[...], 0.0)
