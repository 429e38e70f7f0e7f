"""JAX's debugging tools reach into a body as they do into `lax`'s."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import close, marked_line, mesh_of, per_rank

import jax_nki

TABLE = np.float32([1, 2, 4])
needs_checkify = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="checkify no longer looks into other primitives"
)


def total(control, x, n):
    return control.fori_loop(0, n, lambda i, c: c + x[i], 0.0)


def in_a_branch(control, x, n):
    return control.cond(n > 1, lambda: x[n - 1], lambda: x[0])


def in_a_nest(control, x, n):
    def step(i, c):
        return c + control.cond(i > 0, lambda: total(control, x, i + 1), lambda: 1 / x[i])

    return control.fori_loop(0, n, step, 0.0)


def in_a_condition(control, x, n):
    return control.while_loop(lambda i: (x[i] > 0) & (i < n - 1), lambda i: i + 1, 0)


def by_the_user(control, x, n):
    def step(i, c):
        checkify.check(i < 4, "step {i} is too late", i=i)
        return c + jnp.log(x[2] - i.astype("float32") * 1.5)

    return control.fori_loop(0, n, step, 0.0)


def tangent(control, x, n):
    return jax.jvp(lambda x: total(control, x, n), (x,), (x,))


@needs_checkify
@pytest.mark.parametrize("f", [total, in_a_branch, in_a_nest, in_a_condition, by_the_user, tangent])
def test_checkify_gives_the_error_that_lax_gives(path, f):
    ours, theirs = (
        jax.jit(checkify.checkify(functools.partial(f, control), checkify.all_checks))
        for control in (jax_nki, lax)
    )
    for n in (3, 5):
        (error, found), (expected_error, expected) = ours(TABLE, n), theirs(TABLE, n)
        assert error.get() == expected_error.get() and (error.get() is None) == (n == 3)
        close(found, expected)


@needs_checkify
def test_checkify_with_other_transformations(path):
    checked = functools.partial(checkify.checkify, errors=checkify.index_checks)

    def squares(x, n):
        return jax_nki.fori_loop(0, n, lambda i, c: c + x[i] ** 2, 0.0, max_steps=5)

    x, lanes = jnp.asarray(TABLE), jax.vmap(squares, (None, 0))
    error, found = checked(lanes)(x, jnp.array([3, 1]))
    assert error.get() is None and found.tolist() == [21, 1]
    assert "index 3 is out of bounds" in checked(lanes)(x, jnp.array([1, 4]))[0].get()
    errors, _ = jax.vmap(checked(squares), (None, 0))(x, jnp.array([1, 4]))
    assert "at mapped index 1" in errors.get() and "index 0:" not in errors.get()
    error, gradient = checked(jax.grad(squares))(x, jnp.int32(3))
    assert error.get() is None and gradient.tolist() == [2, 4, 8]
    assert "out-of-bounds" in checked(jax.grad(squares))(x, jnp.int32(4))[0].get()
    close(jax.grad(lambda x: checked(squares)(x, jnp.int32(2))[1])(x), np.array([2, 4, 0]))


@needs_checkify
def test_a_checked_loop_is_still_a_kernel():
    checked = checkify.checkify(functools.partial(total, jax_nki), checkify.index_checks)
    with installed():
        assert_neuron_accepts(lower_for_neuron(checked, TABLE, 3))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="checkify looks into loops")
def test_checkify_says_when_it_cannot_see_inside():
    with pytest.warns(jax_nki.KernelWarning, match="checkify cannot see inside"):
        _, found = checkify.checkify(functools.partial(total, jax_nki))(jnp.asarray(TABLE), 3)
    assert found == 7


def test_a_debug_check_costs_nothing_outside_checkify(path):
    def step(i, c):
        checkify.debug_check(i < 0, "never raised")
        return c + 1

    assert jax_nki.fori_loop(0, 3, step, 0) == 3


def test_under_disable_jit_bodies_run_in_python(path):
    def results(control, convert):
        seen = []

        def step(i, c):
            seen.append((int(i), int(c)))
            return c * 2 if c > 2 else c + 2

        def halve(x):
            return control.while_loop(lambda c: bool(c > 1), lambda c: c / 2, x)

        with jax.disable_jit():
            return (
                jax.jit(lambda n: control.fori_loop(1, n, step, 1))(4),
                control.cond(jnp.array(True), int, lambda _: 1 / 0, jnp.array(7)),
                jax.value_and_grad(halve)(6.0),
                convert(lambda n: lax.fori_loop(0, n, step, 0))(jnp.array(2)),
                jax.vmap(lambda n: control.fori_loop(0, n, lambda i, c: c + i, 0))(jnp.arange(4)),
                jax.vmap(lambda x: control.while_loop(lambda c: c < 9, jnp.exp, x))(TABLE),
                seen,
            )

    close(results(jax_nki, jax_nki.on_chip), results(lax, lambda f: f))
    with jax.disable_jit():
        assert jax_nki.fori_loop(1, 8, lambda i, c: c + int(i), 0, step=3) == 1 + 4 + 7


def shrink(i, c):
    guarded = jnp.where(c > 0, c, 1.0)
    return jnp.log(guarded - 1.5)  # here


NAN_MAKERS = {
    "fori_loop": lambda x, n: jax_nki.fori_loop(0, n, shrink, x),
    "while_loop": lambda x, n: jax_nki.while_loop(lambda c: c > 0, lambda c: shrink(0, c), x),
    "cond": lambda x, n: jax_nki.cond(n > 0, shrink, lambda _, c: c, n, x - 4),
    "jit": jax.jit(lambda x, n: jax_nki.fori_loop(0, n, shrink, x)),
    "vmap": lambda x, n: jax.vmap(lambda n: jax_nki.fori_loop(0, n, shrink, x))(jnp.stack([0, n])),
    "on_chip": jax_nki.on_chip(lambda x, n: lax.fori_loop(0, n, jax.jit(shrink), x)),
}


@pytest.mark.parametrize("name", NAN_MAKERS)
def test_debug_nans_names_the_line(path, name):
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as raised:
        NAN_MAKERS[name](jnp.float32(5), jnp.int32(2))
    assert f"invalid value (nan) encountered in log at {marked_line(shrink)}," in str(raised.value)


def test_debug_infs_names_the_line(path):
    with jax.debug_infs(True), pytest.raises(FloatingPointError) as raised:
        jax_nki.fori_loop(0, 1, shrink, 1.5)
    assert f"invalid value (inf) encountered in log at {marked_line(shrink)}," in str(raised.value)


def test_debug_nans_ignores_what_no_step_computed(path):
    def roots(x, n):  # The step after a lane's last would take the root of a negative number.
        return jax_nki.fori_loop(0, n, lambda i, c: jnp.sqrt(c) - 1.5, x, max_steps=4)

    def branch(x):
        return jax_nki.cond(x > 0, jnp.sqrt, jnp.negative, x)

    def second(f):
        return jax.vmap(jax.grad(jax.grad(f)))

    x, n = jnp.array([1.0, 16.0]), jnp.array([1, 2])
    expected = [-1 / 4, jax.grad(jax.grad(lambda x: jnp.sqrt(jnp.sqrt(x) - 1.5)))(16.0)]
    with jax.debug_nans(True):
        close(second(roots)(x, n), np.array(expected))
        close(jax.grad(jax.grad(jax.jit(roots)))(x[1], n[1]), expected[1])
        close(
            jax.vmap(jax.value_and_grad(branch))(x - 12), (np.array([11, 2]), np.array([-1, 0.25]))
        )
        close(jax_nki.fori_loop(0, 1, lambda i, c: jnp.where(c > 0, jnp.log(c), 7.0), -1.0), 7)


def printing(control, x, n):
    def step(i, c):
        jax.debug.print("step {i}: {c} {odd}", i=i, c=c, odd=i % 2 == 1, ordered=True)
        control.cond(i == 1, lambda: jax.debug.print("second", ordered=True), lambda: None)
        return c * 2

    jax.debug.print("before", ordered=True)
    control.fori_loop(0, n, step, x)  # Nothing uses its result.
    control.cond(n > 2, lambda: jax.debug.print("{}", x[:0], ordered=True), lambda: None)
    jax.debug.print("after", ordered=True)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_debug_print_prints_from_a_simulated_kernel(capsys, dtype, lnc):
    def printed(control, **checks):
        with jax_nki.simulate(**checks), jax_nki.target("trn2", lnc=lnc):
            jax.jit(functools.partial(printing, control))(
                jnp.arange(6, dtype=dtype).reshape(2, 3), 3
            )
        jax.effects_barrier()
        return capsys.readouterr().out

    assert printed(jax_nki, check_uninitialized=True, check_races=True) == printed(lax) != ""


@pytest.mark.parametrize("with_ring", [False, True])
def test_each_device_calls_back_for_its_own_steps(with_ring):
    seen = []

    def run(x):
        def step(i, c):
            note = functools.partial(
                jax.debug.callback, lambda *xs: seen.append(tuple(map(int, xs)))
            )
            jax_nki.cond(x > i, lambda: note(x, c), lambda: None)
            return jax_nki.ring_permute(c, "x") if with_ring else c + 1

        return jax_nki.fori_loop(0, 2 if with_ring else x, step, x)

    with jax_nki.simulate():
        per_rank(run, mesh_of(x=3))(jnp.arange(3))
    assert sorted(seen) == ([(1, 1), (2, 1), (2, 2)] if with_ring else [(1, 1), (2, 2), (2, 3)])


def test_what_was_printed_before_a_fault_is_not_lost(capsys):
    def forever(c):
        jax.debug.print("at {}", c)
        return c + 1

    with (
        pytest.raises((RuntimeError, ValueError), match="max_trips"),
        jax_nki.simulate(max_trips=2),
    ):
        jax_nki.while_loop(lambda c: c >= 0, forever, 0).block_until_ready()
    with contextlib.suppress(RuntimeError, ValueError):  # JAX raises it once more, for its effects.
        jax.effects_barrier()
    assert capsys.readouterr().out == "at 0\nat 1\n"


def test_debug_print_is_refused_for_neuron():
    def step(i, c):
        jax.debug.print("{}", c)  # here
        return c

    with installed(), pytest.raises(jax_nki.KernelError, match=r"jax\.debug\.print") as raised:
        lower_for_neuron(lambda n: jax_nki.fori_loop(0, n, step, 0.0), 3)
    assert marked_line(step) in str(raised.value)
