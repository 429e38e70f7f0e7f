"""Random whole programs: nests of loops and branches, with kernels, ops and custom rules inside.

A program is drawn once, as a tree of statements, and is then traced with `Ours` or with `Lax`.
A statement maps `(calls, state, scope)` to the next state.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl

MOST_TRIPS = 3
SHAPES = [(1, 1), (3, 5), (5, 5), (4, 4), (128, 3), (130, 2), (2, 140)]
# One is kept in HBM for being indexed at run time, and the other for its size alone.
LARGE_SHAPES = [(2100, 512)] * 4 + [(5300, 1024)]
SPECIAL = np.float32([0.0, -0.0, 3e-39, -1e-43, np.inf, -np.inf, np.nan])


class State(NamedTuple):
    x: Any
    y: Any
    large: Any  # Perhaps None.


class Scope(NamedTuple):
    """What statements close over: the innermost index, a run-time count, and two weights."""

    i: Any
    n: Any
    w: Any
    odd: Any  # It holds special floats, and is never differentiated.


def halved_plus(x, y):
    return x * 0.5 + y


@functools.partial(jax_nki.kernel, reference=halved_plus)
def kernel(x, y):
    return returned(nl.add(nl.multiply(nl.load(x), 0.5), nl.load(y)))


@functools.partial(jax_nki.kernel, reference=halved_plus)
def kernel_in_place(x, y):
    total = nl.add(nl.multiply(nl.load(x), 0.5), nl.load(y))
    if nl.num_programs() > 1:  # The other core must have read it first.
        nisa.core_barrier(x, (0, 1))
    nl.store(x, total)
    return x


class Ours:
    """The calls that a program makes."""

    cond = staticmethod(jax_nki.cond)
    fori_loop = functools.partial(jax_nki.fori_loop, max_steps=MOST_TRIPS)
    while_loop = functools.partial(jax_nki.while_loop, max_steps=MOST_TRIPS)
    vmap = staticmethod(jax.vmap)
    kernels = kernel, kernel_in_place
    load_tile = staticmethod(jax_nki.load_tile)
    store_tile = staticmethod(jax_nki.store_tile)
    ragged_dot = staticmethod(jax_nki.ragged_dot)


class ForOnChip(Ours):
    cond, fori_loop, while_loop = map(staticmethod, (lax.cond, lax.fori_loop, lax.while_loop))


class Lax:
    """The same in plain JAX. Lanes run one after another, so that none is ever idle."""

    cond, fori_loop, while_loop = map(staticmethod, (lax.cond, lax.fori_loop, lax.while_loop))
    kernels = halved_plus, halved_plus

    @staticmethod
    def vmap(f):
        return lambda *args: lax.map(lambda each: f(*each), args)

    @staticmethod
    def load_tile(x, start, shape):
        rows = start[0] + jnp.arange(shape[0])
        return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    @staticmethod
    def store_tile(x, tile, start):
        rows = start[0] + jnp.arange(len(tile))
        return x.at[rows].set(tile, mode="drop", wrap_negative_indices=False)

    @staticmethod
    def ragged_dot(x, w, sizes):
        is_first = (jnp.arange(len(x)) < sizes[0])[:, None]
        return jnp.where(
            is_first, jnp.where(is_first, x, 0) @ w[0], jnp.where(is_first, 0, x) @ w[1]
        )


class ReversibleLax(Lax):
    """`lax.while_loop` has no reverse mode, but a scan of steps that may be skipped has."""

    @staticmethod
    def while_loop(test, step, state):
        def maybe(_, state):
            return lax.cond(test(state), step, lambda state: state, state)

        return lax.fori_loop(0, MOST_TRIPS, maybe, state)

    @classmethod
    def fori_loop(cls, lower, upper, step, state):
        advance = lambda s: (s[0] + 1, step(*s))  # noqa: E731
        return cls.while_loop(lambda s: s[0] < upper, advance, (lower, state))[1]


# These rules agree with their functions neither in value nor in slope, so that any mix-up shows.
@jax.custom_jvp
def with_jvp(x):
    return x * 0.5


with_jvp.defjvp(lambda xs, ts: (xs[0] * 0.75, ts[0] * jnp.tanh(xs[0])))


@jax.custom_vjp
def with_vjp(x, y):
    return x - y


with_vjp.defvjp(lambda x, y: (x * 0.25 + y, x), lambda x, g: (g * jnp.tanh(x), g * -0.5))


def bounded(x):
    return jnp.clip(x, -4, 4)


def index(scope):
    return scope.i.astype("float32")


# Each maps `(x, y, scope)` to the next `x`.
ARITHMETIC = [
    lambda x, y, s: x * 0.5 + y,
    lambda x, y, s: jnp.tanh(x * y),
    lambda x, y, s: jnp.tanh(x * s.w) + y * 0.25,
    lambda x, y, s: x * 0.5 - s.w * index(s),
    lambda x, y, s: jax.nn.relu(x - 0.3) - y,
    lambda x, y, s: jnp.maximum(x, y - 0.1),
    lambda x, y, s: x / (1 + y * y),
    lambda x, y, s: jnp.tanh(x) - y.mean(0, keepdims=True),
    lambda x, y, s: jax.nn.softmax(x, 1) + y * 0.5,
    lambda x, y, s: jnp.tanh(x @ (y.T @ s.w) / x.size),
    lambda x, y, s: jnp.roll(x, 1, 0)[:, ::-1],
    lambda x, y, s: x.T.reshape(x.shape),
    lambda x, y, s: x.at[s.i % len(x)].set(y[0]),
    lambda x, y, s: x.at[:, s.n].add(s.w[:, 0], mode="drop"),
    lambda x, y, s: jnp.cumsum(x, 1) / x.shape[1],
    lambda x, y, s: lax.stop_gradient(x) + y * 0.5,
    lambda x, y, s: s.w,
    lambda x, y, s: with_jvp(x) + y * 0.5,
    lambda x, y, s: with_jvp(x * s.w) * 0.5,
]
REVERSE_ONLY = [
    lambda x, y, s: with_vjp(x, y),
    lambda x, y, s: jnp.tanh(with_vjp(s.w, x) * y),
]
ON_SPECIAL_FLOATS = [
    lambda x, y, s: jnp.where(s.odd > 0, x, y),
    # Without `abs`, XLA may multiply this factor by an earlier one, and so underflow early.
    lambda x, y, s: jnp.where(jnp.abs(x) * 2.0**-126 == s.odd, y, x),
    lambda x, y, s: x + jnp.sign(s.odd) * 0.5,
    lambda x, y, s: x + bounded(1 / jnp.minimum(s.odd, -s.odd[::-1])),
    lambda x, y, s: x + bounded(s.odd * 1e38),
    lambda x, y, s: x - bounded(jnp.ceil(s.odd)),
    lambda x, y, s: jnp.where(jnp.isfinite(x), x, 0.5),
    lambda x, y, s: x + jnp.where(s.odd != 0, bounded(jnp.log(jnp.abs(s.odd))), 0),
    lambda x, y, s: x + jnp.argmax(s.odd, 0, keepdims=True).astype("float32") % 2,
]


def call_kernel(which, calls, state, scope):
    x, y = (each[:128] for each in state[:2])
    return state._replace(x=state.x.at[:128].set(calls.kernels[which](x, y)))


def load_tile(calls, state, scope):
    return state._replace(x=calls.load_tile(state.x, (scope.i - 1, 0), state.x.shape))


def store_tile(calls, state, scope):
    return state._replace(y=calls.store_tile(state.y, state.x[:2], (scope.n - scope.i, 0)))


def ragged_dot(calls, state, scope):
    rows, columns = state.x.shape
    weights = jnp.stack([scope.w[:1], state.y[:1]]) * jnp.ones((2, columns, 1)) / columns
    first = jnp.minimum(scope.i, rows)
    finite = [jnp.where(jnp.isfinite(each), each, 0) for each in (state.x, weights)]
    return state._replace(x=calls.ragged_dot(*finite, jnp.stack([first, rows - first])))


def psum(calls, state, scope):
    return state._replace(x=lax.psum(state.x, "x") * 0.5 - state.y)


def _row(state, scope):
    return (scope.i * 701 + scope.n) % len(state.large)


def set_row(calls, state, scope):
    row = jnp.resize(state.x[0], state.large.shape[1])
    return state._replace(large=state.large.at[_row(state, scope)].set(row))


def add_to_window(calls, state, scope):
    starts = _row(state, scope), scope.i
    window = lax.dynamic_slice(state.large, starts, state.x.shape) * state.x
    return state._replace(large=lax.dynamic_update_slice(state.large, jnp.tanh(window), starts))


def read_window(calls, state, scope):
    window = lax.dynamic_slice(state.large, (_row(state, scope), scope.n), state.x.shape)
    return state._replace(x=state.x * 0.5 + window)


def scale_large(calls, state, scope):
    return state._replace(large=state.large * 0.5 + jnp.tanh(state.x[0, 0]))


def swap(calls, state, scope):
    return state._replace(x=state.y, y=state.x)


@dataclasses.dataclass
class Generator:
    """Draws statements. The fields say what the program as a whole allows."""

    rng: np.random.Generator
    has_large: bool
    has_mesh: bool
    allows_custom_vjp: bool

    def choose(self, options, weights=None):
        weights = weights and np.array(weights) / sum(weights)
        return options[self.rng.choice(len(options), p=weights)]

    def block(self, depth, is_nested=False):
        """One or two plain statements, and somewhere among them control flow `depth` deep."""
        statements = [self.plain() for _ in range(self.rng.integers(not is_nested, 3))]
        if depth:
            statements.insert(self.rng.integers(len(statements) + 1), self.control(depth - 1))

        def run(calls, state, scope):
            for statement in statements:
                state = statement(calls, state, scope)
            return state

        return run

    def plain(self):
        kinds = {
            self.arithmetic: 12,
            lambda: swap: 2,
            lambda: functools.partial(call_kernel, self.rng.integers(2)): 1.5,
            lambda: self.choose([load_tile, store_tile, ragged_dot], [3, 2, 1]): 1.5,
            lambda: psum: 6 * self.has_mesh,
            lambda: self.choose([set_row, add_to_window, read_window, scale_large]): 14
            * self.has_large,
        }
        return self.choose(list(kinds), list(kinds.values()))()

    def arithmetic(self):
        tables = [ARITHMETIC, ON_SPECIAL_FLOATS, REVERSE_ONLY]
        function = self.choose(self.choose(tables, [7, 2, 2 * self.allows_custom_vjp]))
        return lambda _, state, scope: state._replace(x=function(state.x, state.y, scope))

    def count(self):
        """From the scope, a number of trips. It may be negative."""
        return self.choose(
            [lambda s: s.n, lambda s: s.i, lambda s: s.n - s.i, lambda s: s.i % 2 + 1]
        )

    def test(self):
        """From the state and the scope, a truth. On a mesh it is the same on every device."""
        of_counts = [lambda _, s: s.i != 1, lambda _, s: s.n > s.i + 1]
        of_data = [
            lambda state, _: state.x[0, 0] < 0.7,
            lambda _, s: s.odd[s.i % len(s.odd), 0] >= 0,
        ]
        return self.choose(of_counts + of_data * (not self.has_mesh))

    def control(self, depth, is_outermost=False):
        body, count, test = self.block(depth), self.count(), self.test()
        other = self.block(0, is_nested=True)
        if is_outermost:
            count = lambda scope: scope.n  # noqa: E731

        def fori_loop(calls, state, scope):
            step = lambda i, state: body(calls, state, scope._replace(i=i))  # noqa: E731
            return calls.fori_loop(jnp.int32(0), count(scope), step, state)

        def while_loop(calls, state, scope):
            def goes_on(carry):
                i, state = carry
                return (i < count(scope)) & ((i < 1) | test(state, scope._replace(i=i + 1)))

            def step(carry):
                return carry[0] + 1, body(calls, carry[1], scope._replace(i=carry[0]))

            return calls.while_loop(goes_on, step, (jnp.int32(0), state))[1]

        def cond(calls, state, scope):
            branches = [functools.partial(each, calls, scope=scope) for each in (body, other)]
            return calls.cond(test(state, scope), *branches, state)

        def static_loop(calls, state, scope):
            step = lambda state, i: (body(calls, state, scope._replace(i=i)), None)  # noqa: E731
            return lax.scan(step, state, jnp.arange(2))[0]

        def checkpoint(calls, state, scope):
            return jax.checkpoint(functools.partial(fori_loop, calls))(state, scope)

        def lanes(calls, state, scope):
            def lane(x, n):
                return fori_loop(calls, state._replace(x=x), scope._replace(n=n))[:2]

            x, y = calls.vmap(lane)(jnp.stack([state.x, state.y]), jnp.stack([scope.n, scope.i]))
            return state._replace(x=x[0], y=y[1])

        forms = [fori_loop, while_loop, cond, checkpoint, static_loop, lanes]
        has_lanes = not (self.has_large or self.has_mesh)
        return self.choose(forms, [5, 3, 4, 0.5, 1 - is_outermost, 0.7 * has_lanes])


def draw_array(rng, shape, special_share):
    """Floats from -2 to 2, with some special ones. A large array repeats a small one."""
    size = min(np.prod(shape), 997)
    values = rng.uniform(-2, 2, size).astype("float32")
    special = rng.choice(SPECIAL[: rng.choice([4, 4, 6, 7])], size)
    return np.resize(np.where(rng.random(size) < special_share, special, values), shape)
