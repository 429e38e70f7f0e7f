"""The reference lowerings of the loops and of `cond`, and their compiler, against `lax`'s own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_nki
from benchmarks.timing import Comparison


def counted(module, w, h, n):
    return module.fori_loop(0, n, lambda i, h: jnp.tanh(h @ w), h)


def tested(module, w, h, n):
    def step(state):
        return state[0] + 1, jnp.tanh(state[1] @ w)

    return module.while_loop(lambda state: state[0] < n, step, (0, h))


def branching(module, w, h, n):
    return module.cond(n > 0, lambda: jnp.tanh(w @ w @ w), lambda: w)


def lanes(module, w, h, n):
    counts = n // 8 - jnp.arange(len(h))
    return jax.vmap(functools.partial(counted, module), (None, 0, 0))(w, h, counts)


def long_body(module, w, h, n):
    def step(_, h):
        for layer in range(1, 21):  # Ten equations each.
            h = jnp.tanh(h @ w) + h * (1 / layer)
            h = jnp.maximum(h - h.max(1, keepdims=True), -2.0) * 0.5 + 0.25
        return h

    return module.fori_loop(0, n, step, h)


def generated(w, h, n):
    with jax_nki.simulate():
        return long_body(jax_nki, w, h, n)


def comparisons():
    random = np.random.default_rng(0)
    w, h = (random.normal(size=s).astype(np.float32) / 32 for s in [(256, 256), (16, 256)])
    names = {counted: "fori_loop", tested: "while_loop", branching: "cond", lanes: "vmap of a loop"}
    for function, name in names.items():
        ours, plain = (functools.partial(function, module) for module in (jax_nki, lax))
        yield Comparison(f"{name}, reference", ours, plain, (w, h, 400), goal=1.1, tolerance=1e-5)
    plain = functools.partial(long_body, lax)
    name = "compiling a body of 200 equations"
    yield Comparison(name, generated, plain, (w, h, 2), goal=1, tolerance=1e-4, compiling=2)
