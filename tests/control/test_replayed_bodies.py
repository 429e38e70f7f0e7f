"""A derivative runs a body several times, yet has the values and effects of `lax`'s one pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support import close

import jax_nki

# The reference warns that the chip could not call the host.
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot call the host")


def with_vjp(function, forward, backward):
    custom = jax.custom_vjp(function)
    custom.defvjp(forward, lambda saved, g: (backward(saved, g),))
    return custom


def with_jvp(function, rule):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda xs, ts: rule(*xs, *ts))
    return custom


halving = with_vjp(lambda x: x, lambda x: (x, None), lambda _, g: g / 2)
doubling = with_vjp(lambda x: x, lambda x: (2 * x, None), lambda _, g: 2 * g)
square = with_vjp(lambda x: x * x, lambda x: (x * x, x), lambda x, g: 2 * x * g)
tripling = with_jvp(lambda x: x, lambda x, t: (3 * x, 2 * t))
nesting = with_jvp(lambda x: x, lambda x, t: (tripling(x), tripling(x) * t))


def fori(step, x, n):
    return jax_nki.fori_loop(0, n, step, x, max_steps=3)


def while_(step, x, n):
    advance = lambda s: (s[0] + 1, step(*s))  # noqa: E731
    return jax_nki.while_loop(lambda s: s[0] < n, advance, (0, x), max_steps=3)[1]


def branches(step, x, n):
    for i in range(2):
        x = jax_nki.cond(i < n, lambda x, i=i: step(i, x), lambda x: x, x)
    return x


def nested(step, x, n):
    return fori(lambda i, c: fori(lambda _, d: step(i, d), c, n - 1), x, n)


def converted(step, x, n):
    return jax_nki.on_chip(lambda x, n: lax.fori_loop(0, n, step, x), max_steps=3)(x, n)


def lanes(step, x, n):
    return jax.vmap(lambda n: fori(step, x, n))(jnp.stack([n, 0]))[0]


def twice(form, step):
    """A function of `x` that takes two steps. The count is traced."""
    return lambda x: jax.jit(lambda x, n: form(step, x, n))(x, 2)


def twice_in_lax(step):
    return lambda x: lax.fori_loop(0, 2, step, x)


def test_the_values_that_the_maths_gives(path):
    def results(x):
        return (
            jax.grad(jax.grad(twice(fori, lambda _, c: halving(c) ** 2)))(x),
            jax.hessian(twice(fori, lambda _, c: square(c)))(x),
            jax.value_and_grad(twice(fori, lambda _, c: doubling(c) ** 2))(x),
        )

    close(jax.jit(results)(1.0), (3, 12, (64, 256)))


@pytest.mark.parametrize("form", [fori, while_, branches, nested, converted, lanes])
def test_custom_rules_replace_their_functions_at_each_order(form):
    def derivatives(loop, x):
        reverse = loop(lambda _, c: halving(c) * doubling(c) + square(c) / 4)
        either = loop(lambda _, c: nesting(c) * tripling(c) / 8)

        def slope(x):
            return jax.jvp(either, (x,), (1.0,))

        return (
            jax.value_and_grad(reverse)(x),
            jax.value_and_grad(jax.grad(reverse))(x),
            jax.jvp(jax.value_and_grad(reverse), (x,), (1.0,)),
            jax.jvp(slope, (x,), (1.0,)),
        )

    found = jax.jit(lambda x: derivatives(lambda step: twice(form, step), x))(0.5)
    close(found, jax.jit(lambda x: derivatives(twice_in_lax, x))(0.5))


@pytest.mark.parametrize("form", [fori, branches])
def test_a_forward_rule_that_calls_its_own_function(form):
    def second(loop, backward):
        custom = with_vjp(lambda x: x, lambda x: (custom(x), None), lambda _, g: backward(g))
        f = loop(lambda _, c: custom(c) * c)
        return jax.jit(jax.grad(jax.grad(lambda x: f(x) ** 2)))(0.9)

    ours = lambda step: twice(form, step)  # noqa: E731
    close(second(ours, lambda g: g / 2), second(twice_in_lax, lambda g: g / 2))
    with pytest.warns(jax_nki.KernelWarning, match="not seen to be linear"):
        second(ours, lambda g: jnp.clip(g, -1, 1))


def test_a_rule_applies_though_no_derivative_of_it_is_wanted(path):
    def step(_, state):
        a, b = state
        return a * lax.stop_gradient(doubling(b)), b + 1

    def results(loop, x):
        cut = lambda x: loop(lambda _, c: lax.stop_gradient(doubling(c)))(x) * x  # noqa: E731
        first = lambda x: loop(step)((x, x))[0]  # noqa: E731
        return jax.value_and_grad(cut)(x), jax.value_and_grad(first)(x)

    close(results(lambda step: twice(fori, step), 1.5), results(twice_in_lax, 1.5))


def test_a_rule_may_compute_its_value_and_tangent_in_one_operation(path):
    joint = with_jvp(lambda x: x, lambda x, t: tuple(jnp.stack([x, t]) * 5))
    close(jax.jvp(twice(fori, lambda _, c: joint(c)), (1.0,), (2.0,)), (25, 50))


class Log(list):
    def __call__(self, *values):
        jax.debug.callback(lambda *xs: self.append([x.item() for x in xs]), *values, ordered=True)

    def of(self, function, *args):
        self.clear()
        jax.block_until_ready(jax.jit(function)(*args))
        jax.effects_barrier()
        return list(self)


DERIVATIVES = {
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (1.0,)),
    "hessian": lambda f: jax.grad(jax.grad(f)),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("form", [fori, while_, branches, nested])
def test_an_effect_happens_once_a_step(form, derivative):
    log = Log()

    def step(i, c):
        jax.jit(lambda *values: log(*values))(i, c)
        return c * c

    assert log.of(DERIVATIVES[derivative](twice(form, step)), 2.0) == [[0, 2], [1, 4]]


def test_a_condition_has_its_effects_once(path):
    log = Log()

    def run(x):
        return jax_nki.while_loop(lambda c: log(c) or c < 9, jnp.square, x, max_steps=3)

    assert log.of(jax.grad(run), 2.0) == [[2], [4], [16]]


@pytest.mark.parametrize("form", [fori, branches])
def test_the_effects_of_rules_are_those_of_lax(path, form):
    log = Log()
    reverse = with_vjp(
        lambda x: log(0) or x, lambda x: (log(1, x) or x, x), lambda _, g: log(2, g) or g
    )
    forward = with_jvp(lambda x: log(0) or x, lambda x, t: (log(3, x) or x, log(4, t) or t))
    for derivative, rule in (("grad", reverse), ("jvp", forward)):
        step = lambda _, c, rule=rule: rule(c) ** 2  # noqa: E731
        found, expected = (
            sorted(log.of(DERIVATIVES[derivative](f), 2.0))
            for f in (twice(form, step), twice_in_lax(step))
        )
        assert found == expected and len(found) == 4


def test_an_io_callback_is_repeated_only_if_its_result_is_needed_and_then_not_in_silence():
    calls = []

    def scale(i):
        return io_callback(lambda i: calls.append(int(i)) or np.float32(3), jnp.float32(0), i)

    close(jax.grad(twice(fori, lambda i, c: (scale(i), 2 * c)[1]))(1.0), 4)
    jax.effects_barrier()
    assert calls == [0, 1]
    with pytest.warns(jax_nki.KernelWarning, match="again, and with it this io_callback"):
        close(jax.grad(twice(fori, lambda i, c: scale(i) * c))(1.0), 9)
