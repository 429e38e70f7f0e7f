"""Outside `jit`, a loop is compiled once, and never mistaken for another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import close

import jax_nki


def grow(control, x, **options):
    return control.while_loop(lambda c: c < 100, lambda c: jax.nn.relu(c) * 2, x, **options)


def ours(x):
    return grow(jax_nki, x, max_steps=8)


def nested(x):
    return jax_nki.fori_loop(0, 2, lambda i, c: ours(c) / 16, x)


converted = jax_nki.on_chip(lambda x: grow(lax, x), max_steps=8)
converted_jit = jax_nki.on_chip(jax.jit(lambda x: grow(lax, x)), max_steps=8)
converted_scan = jax_nki.on_chip(lambda x: lax.map(lambda x: grow(lax, x), x))


def summed(f):
    return lambda x: jax.vmap(f)(x).sum()


CALLS = {
    "fresh functions": lambda x: ours(x[0]),
    "on_chip": lambda x: converted(x[0]),
    "on_chip of a Python float": lambda x: converted(float(np.asarray(x)[0])),
    "on_chip of scan": converted_scan,
    "vmap": jax.vmap(ours),
    "vmap of cond": jax.vmap(lambda x: jax_nki.cond(x > 1, lambda: x + 1, lambda: -x)),
    "vmap of on_chip of jit": jax.vmap(converted_jit),
    "grad of vmap": jax.grad(summed(converted)),
    "jvp of a nest": lambda x: jax.jvp(nested, (x[0],), (x[1],)),
}


@pytest.mark.parametrize("name", CALLS)
def test_only_the_first_call_compiles(path, name, caplog):
    first, *others = (jnp.array([1.0, 3.0]) + each for each in range(3))
    CALLS[name](first)
    with jax.log_compiles():
        found = [CALLS[name](x) for x in others]
    assert "Compiling" not in caplog.text
    with jax.disable_jit(name.endswith("float")):
        close(found[-1], jax.jit(CALLS[name])(others[-1]))


def test_on_chip_leaves_arrays_on_their_devices():
    first, second = jax.devices()[1:3]
    x, y = (jax.device_put(jnp.float32(1), each) for each in (first, second))
    found = jax_nki.on_chip(lambda x, y: (jax.device_put(grow(lax, x), second), grow(lax, y)))(x, y)
    assert [each.devices() for each in found] == [{second}] * 2 and found == (128, 128)


def test_what_a_function_closes_over_is_read_on_each_call(path):
    state = {}

    def step(i, c):
        return 1 / (c * state["scale"]) + jax.jit(lambda: jnp.asarray(state["table"]))()[i]

    def run(control, x):
        return control.fori_loop(0, x.astype("int32"), lambda i, c: step(i, c), x)

    converted = jax_nki.on_chip(lambda x: run(lax, x))
    for scale, entry in [(2.0, 1), (4.0, 1), (4.0, 5), (0.0, 5), (-0.0, 5)]:
        state.update(scale=scale, table=np.float32([entry, 0]))
        with np.errstate(divide="ignore"):
            expected = 1 / np.float32(scale) + entry
        assert run(jax_nki, jnp.float32(1)) == converted(jnp.float32(1)) == expected


def test_loops_that_differ_only_in_a_rule_keep_their_own_derivatives(path):
    def slope(factor):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvp(lambda xs, ts: (xs[0], factor * ts[0]))
        inner = lambda _, c: jax_nki.fori_loop(0, 1, lambda _, d: scaled(d), c)  # noqa: E731
        return jax.jvp(lambda x: jax_nki.fori_loop(0, 2, inner, x), (1.0,), (1.0,))[1]

    assert [slope(2.0), slope(3.0)] == [4, 9]
