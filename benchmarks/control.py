"""The reference lowerings of the loops and of `cond`, against `lax`'s own."""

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


def comparisons():
    random = np.random.default_rng(0)
    w, h = (random.normal(size=s).astype(np.float32) / 32 for s in [(256, 256), (16, 256)])
    names = {counted: "fori_loop", tested: "while_loop", branching: "cond", lanes: "vmap of a loop"}
    for function, name in names.items():
        ours, plain = (functools.partial(function, module) for module in (jax_nki, lax))
        yield Comparison(f"{name}, reference", ours, plain, (w, h, 400), goal=1.1, tolerance=1e-5)
