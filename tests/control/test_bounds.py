"""Bounds of every integer type give the trips of `range`, and limits are named early."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from neuron_double import installed, lower_for_neuron
from support import close, marked_line

import jax_nki
from jax_nki import fori_loop


def trips(lower, upper, step=1):
    return fori_loop(lower, upper, lambda _, count: count + 1, 0, step=step)


@pytest.mark.parametrize("dtype", ["uint32", "uint8", "int8"])
@pytest.mark.parametrize("step", [1, 300])
def test_a_weakly_typed_bound_need_not_fit_the_other_ones_dtype(path, dtype, step):
    run = jax.jit(trips, static_argnums=2)
    for weak, strong in itertools.product([-700, -1, 0, 3, 128, 256, 700], [0, 3, 127]):
        bound = np.dtype(dtype).type(strong)
        assert run(weak, bound, step) == len(range(weak, strong, step))
        assert run(bound, weak, step) == len(range(strong, weak, step))


def test_a_constant_bound_gives_the_indices_of_range_or_an_error():
    def last(lower, upper, step=1):
        return fori_loop(lower, upper, lambda i, _: i.astype("int32"), -9, step=step)

    assert jax.jit(lambda lower: last(lower, 128))(np.int8(120)) == 127
    assert jax.jit(lambda lower: last(lower, -1))(np.uint32(0)) == -9
    assert jax.jit(lambda lower: last(lower, 127, 200))(np.int8(-100)) == 100
    assert last(-1, np.uint32(3)) == 2 and trips(-1, np.uint32(3)) == 4
    with pytest.raises(ValueError, match="lower is -1, but the other bound makes the index uint32"):
        jax.jit(lambda upper: last(-1, upper))(np.uint32(3))
    with pytest.raises(ValueError, match="upper is 300, but the other bound makes the index int8"):
        jax.jit(lambda lower: last(lower, 300))(np.int8(0))


@pytest.mark.parametrize(
    "lower, upper, words",
    [
        (0, 2**31, "upper is 2147483648, but JAX takes it as int32"),
        (np.int64(2**32), 3, "lower is 4294967296, but JAX takes it as int32"),
        (-(2**31), 2**31 - 1, "4,294,967,295 trips"),
        (0, np.uint32(2**31), "2,147,483,648 trips"),
    ],
)
def test_constant_bounds_that_cannot_be_counted(lower, upper, words):
    with pytest.raises(ValueError, match=words):
        trips(lower, upper)


def squares(x, n, max_steps):
    return fori_loop(0, n, lambda _, c: c * c, x, max_steps=max_steps).sum()  # here


@pytest.mark.parametrize(
    "shape, max_steps, words",
    [((), 2**31, "at most 2,147,483,646 states"), ((1024,), 2**30, "4,096.0 GiB")],
)
def test_too_many_states_are_refused_by_name(path, shape, max_steps, words):
    run = jax.jit(squares, static_argnums=2)
    assert run(jnp.ones(()), 2, max_steps) == 1
    with pytest.raises(ValueError, match=f"max_steps is {max_steps}, but .*{words}") as raised:
        jax.grad(run)(jnp.ones(shape), 2, max_steps)
    assert marked_line(squares) in str(raised.value)


def refusal(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    with jax_nki.simulate(), pytest.raises(jax_nki.KernelError) as raised:
        jax.jit(function).lower(*arguments, 2)
    return str(raised.value)


def test_arrays_that_no_chip_holds_are_refused_by_name():
    message = refusal(lambda x, n: squares(x, n, None), (2**20, 2**20))
    assert "init_val holds float32[1048576,1048576]" in message and marked_line(squares) in message
    message = refusal(jax.grad(lambda x, n: squares(x, n, 2**22)), (1024,))
    assert f"max_steps is {2**22}" in message and marked_line(squares) in message
    message = refusal(lambda x, n: jax_nki.cond(n, jnp.sin, jnp.cos, x), (2**20, 2**20))
    assert "its operands hold float32[1048576,1048576]" in message


def too_long(c):
    return lax.fori_loop(0, 10**8, lambda _, d: d + 1, c)  # here


def too_long_together(c):
    def inner(_, c):
        return lax.fori_loop(0, 10**4, lambda _, d: d + 1, c)

    return lax.fori_loop(0, 10**4, inner, c)  # here


def too_large(c):
    return (c[:, None] - c[None]).max(1)  # here


def too_many_passes(c):
    return lax.top_k(jnp.tile(c, 128), c.size)[0]  # here


@pytest.mark.parametrize("step", [too_long, too_long_together, too_large, too_many_passes])
def test_a_body_too_large_to_compile_is_refused_at_its_line(step):
    message = refusal(lambda x, n: fori_loop(0, n, lambda _, c: step(c), x), (2**20,))
    assert marked_line(step) in message and "the limit" in message


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_static_loop_stays_a_loop(reverse):
    rows = np.arange(3 * 6000, dtype=np.float32).reshape(-1, 3) % 7

    def run(control, rows, n):
        def scan(c):
            c, ys = lax.scan(lambda c, x: ((c + x) % 5, c - x), c[0], rows, reverse=reverse)
            return c, ys

        def step(i, state):
            return control.cond(i != 1, scan, lambda state: state, state)

        return control.fori_loop(0, n, step, (rows[0], rows))

    report = jax_nki.profile(jax.jit(lambda *args: run(jax_nki, *args)), rows, 3)
    close(report.result, run(lax, rows, 3), 0)
    assert report.instructions < 1000


def sums(control, x):
    return control.fori_loop(0, x.shape[0], lambda i, c: c + x[i], jnp.zeros(x.shape[1:]))


def halves(control, x):
    def lane(x):
        return control.while_loop(lambda c: c.max() > 1, lambda c: c.at[0].set(c[0] - 1) / 2, x)

    return jax.vmap(lane)(x)


def branches(control, x):
    return jax.vmap(lambda x: control.cond(x[0] > 2, jnp.sin, lambda x: x.at[0].set(1), x))(x)


def gradient(control, x):
    if control is lax:
        return 2 * x

    def total(x):
        step = lambda i, c: c + (x[i] ** 2).sum()  # noqa: E731
        return fori_loop(0, x.shape[0], step, 0.0, max_steps=x.shape[0])

    return jax.grad(total)(x)


@pytest.mark.parametrize("f", [sums, halves, branches, gradient])
def test_symbolic_shapes_export(f):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: f(jax_nki, x)))(spec)
    for shape in [(2, 3), (5, 1)]:
        x = jnp.arange(np.prod(shape), dtype="float32").reshape(shape)
        close(exported.call(x), f(lax, x))


def test_a_kernel_needs_fixed_shapes():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, 4"), jnp.float32)
    with installed(), pytest.raises(jax_nki.KernelError, match=r"float32\[a,4\].*fixed shapes"):
        lower_for_neuron(lambda x: sums(jax_nki, x), spec)
