"""A lane that has finished, or a branch that is not taken, neither loops nor moves whole arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import close, mesh_of, per_rank

import jax_nki
from jax_nki import cond, fori_loop, while_loop


def doubled(c):
    """From 0, it never ends."""
    return while_loop(lambda c: c < 10, lambda c: 2 * c, c, max_steps=4)


def doubled_by_lax(c):
    return lax.while_loop(lambda c: c < 10, lambda c: 2 * c, c)


def doubled_by_count(c):
    trips = jnp.where(c > 0, 2, 2**31 - 1)
    return fori_loop(0, trips, lambda i, c: 2 * c, c, max_steps=4)


def solved(c):
    return lax.custom_linear_solve(lambda x: x / 4, c, lambda _, b: doubled_by_lax(b))


INNER = {
    "while_loop": doubled,
    "fori_loop": doubled_by_count,
    "lax": doubled_by_lax,
    "jit and remat": jax.jit(jax.checkpoint(doubled)),
    "scan": lambda c: lax.scan(lambda c, x: (doubled(c) + x, c), c, jnp.zeros(2))[0],
    "static loop": lambda c: fori_loop(0, 2, lambda i, c: doubled(c), c),
    "cond": lambda c: cond(c < 5, doubled, jnp.sin, c),
    "lax.cond": lambda c: lax.cond(jnp.ones(()) > 0, doubled, jnp.sin, c),
    "vmap": lambda c: jax.vmap(doubled)(jnp.stack([c, 2 * c])).mean(),
    "vmap of lax": lambda c: jax.vmap(doubled_by_lax)(jnp.stack([c, 2 * c])).mean(),
    "jvp": lambda c: jax.jvp(doubled, (c,), (c,))[1],
    "linear solve": solved,
}


def in_a_branch(inner):
    return lambda c: cond(c > 0, inner, lambda c: c, c)


def in_a_counted_loop(inner):
    return lambda c: fori_loop(0, (c > 0).astype("int32"), lambda i, c: inner(c), c, max_steps=2)


def in_a_tested_loop(inner):
    return lambda c: while_loop(lambda c: (c > 0) & (c < 10), inner, c, max_steps=2)


OUTER = pytest.mark.parametrize("outer", [in_a_branch, in_a_counted_loop, in_a_tested_loop])
STARTS = np.float32([0, 3])


@OUTER
@pytest.mark.parametrize("inner", INNER)
def test_an_idle_lane_keeps_no_inner_loop_going(outer, inner):
    with jax_nki.simulate(max_trips=20):
        found = jax.jit(jax.vmap(outer(INNER[inner])))(STARTS)
    close(found, np.array([0, 12]))


@OUTER
def test_nor_in_a_derivative_or_across_devices(outer):
    lanes = jax.vmap(outer(doubled))
    gradient = jax.grad(lambda c: lanes(c).sum())
    starts = np.stack([STARTS, STARTS[::-1]])
    with jax_nki.simulate(max_trips=20):
        found = jax.jit(jax.vmap(gradient))(starts)
        sharded = jax.jit(per_rank(gradient, mesh_of(x=2)))(starts)
    close([found, sharded], 2 * [np.array([[1, 4], [4, 1]])])


def test_nor_in_a_lax_branch_batched_inside_on_chip():
    lanes = jax.vmap(lambda c: lax.cond(c > 0, doubled_by_lax, lambda c: c, c))
    with jax_nki.simulate(max_trips=20):
        close(jax.jit(jax_nki.on_chip(lanes))(STARTS), np.array([0, 12]))


def test_nor_a_loop_that_the_lanes_share():
    def run(lane, shared):
        return cond(lane > 5, lambda: doubled(shared), lambda: lane)

    with jax_nki.simulate(max_trips=20):
        close(jax.jit(jax.vmap(run, (0, None)))(STARTS, np.float32(0)), STARTS)


UPDATES = {
    "row": lambda i, c: c.at[i].set(c[i - 1] + 1),
    "out of bounds": lambda i, c: c.at[8 * i].set(c[0] * 2).at[9 * i, 0].set(-1, mode="clip"),
    "window": lambda i, c: lax.dynamic_update_slice(c, c[:2, :2] + c.sum(), (7 * i - 3, i)),
    "rows": lambda i, c: c.at[jnp.stack([i, i + 5]), 1:].set(c[2:4, :-1]),
    "jitted twice": lambda i, c: set_row(i + 1, set_row(i, c)),
    "read in between": lambda i, c: (d := c.at[i].set(7.0)).at[-1].set(d.sum(0)),
    "each layer": lambda i, c: lax.fori_loop(0, 2, lambda j, c: set_row(i + 8 * j, c), c),
    "in a loop": lambda i, c: fori_loop(0, i % 3, lambda j, c: set_row(i + j, c), c),
    "in a constant loop": lambda i, c: fori_loop(0, 2, lambda j, c: set_row(i + j, c), c),
    "in a branch": lambda i, c: cond(c[0, 0] > 0, set_row, lambda i, c: set_row(0, c), i, c),
    "not only updated": lambda i, c: c.at[i].set(3.0) * 2,
}


@jax.jit
def set_row(i, c):
    return c.at[i].set(c[i] * 2 + 1)


CACHES = np.random.default_rng(0).integers(-9, 9, (3, 16, 4)).astype(np.float32)


def decode(control, update, cache, n):
    """Updates by a count, by a condition, and in a branch."""
    cache = control.fori_loop(0, n, update, cache)
    step = lambda s: (s[0] + 1, update(*s))  # noqa: E731
    _, cache = control.while_loop(lambda s: s[0] < 2 * n, step, (n, cache))
    cache = control.cond(n > 1, lambda: update(n, cache), lambda: update(n + 2, cache))
    sometimes = lambda i, c: control.cond(i % 2 == 1, lambda: update(i, c), lambda: c)  # noqa: E731
    return control.fori_loop(0, n, sometimes, cache)


@pytest.mark.parametrize("update", UPDATES)
def test_conditional_updates_agree_with_lax(path, update):
    ours, theirs = (functools.partial(decode, each, UPDATES[update]) for each in (jax_nki, lax))
    found = jax.jit(lambda c, n: (jax.vmap(ours)(c, n), ours(c[2], n[2])))(CACHES, np.arange(3))
    expected = np.stack(list(map(jax.jit(theirs), CACHES, np.arange(3))))
    close(found, (expected, expected[2]), 0)


def test_results_that_share_a_source_or_swap_stay_apart(path):
    def run(control, a, b, n):
        def step(i, state):
            a, b = state
            a, b = control.cond(i > 0, lambda: (set_row(i, a), set_row(0, a)), lambda: (a, a))
            a, b = control.cond(i > 1, lambda: (set_row(i, b), a), lambda: (a, b))
            return b, a

        swapped = control.fori_loop(0, n, lambda i, s: (set_row(i, s[1]), s[0]), (a, b))
        return swapped, control.fori_loop(0, n, step, (a, b))

    def lanes(control):
        one = lambda *args: run(control, *args)  # noqa: E731
        return jax.jit(jax.vmap(one))(CACHES, -CACHES, np.array([0, 3, 2]))

    close(lanes(jax_nki), lanes(lax), 0)


@pytest.mark.parametrize("axis", ["inner", "outer"])
def test_lanes_that_read_each_other_see_what_lax_shows_them(path, axis):
    def run(control, cache, n):
        def step(i, c):
            c = c.at[i].set(5.0)
            grown = control.while_loop(lambda x: x < 9, lambda x: x + 4, c[9, 0])
            return c.at[-1].set(lax.psum(c[i] + grown, axis))

        cache = control.fori_loop(0, n, step, cache)
        return control.cond(n > 1, lambda: step(0, cache), lambda: cache)

    def lanes(control):
        inner = jax.vmap(functools.partial(run, control), axis_name="inner")
        trips = np.array([[0, 3, 1], [2, 0, 3]])
        return jax.jit(jax.vmap(inner, axis_name="outer"))(np.stack([CACHES, -CACHES]), trips)

    close(lanes(jax_nki), lanes(lax), 0)


def test_a_custom_vmap_rule_still_says_what_the_lanes_do(path):
    fun = jax.custom_batching.custom_vmap(doubled)
    fun.def_vmap(lambda size, mapped, c: (100 * c, True))
    close(jax.jit(jax.vmap(in_a_counted_loop(fun)))(STARTS), 100 * STARTS)


@pytest.mark.parametrize("update", ["row", "each layer", "in a branch"])
def test_a_large_cache_moves_only_its_rows(update):
    caches = jnp.ones((2, 8192, 256))

    def bytes_moved(n):
        run = jax.vmap(lambda cache, n: decode(jax_nki, UPDATES[update], cache, n))
        return jax_nki.profile(jax.jit(run), caches, np.array([1, n])).hbm_bytes

    assert bytes_moved(4) - bytes_moved(2) < caches.nbytes / 100
