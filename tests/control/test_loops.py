"""`fori_loop`, `while_loop` and `cond`, against `lax`, Python's own loops, and the maths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import close

import jax_nki
from jax_nki import cond, fori_loop, while_loop

pytestmark = pytest.mark.usefixtures("path")
RANDOM = np.random.default_rng(0)
W, V = (RANDOM.normal(size=shape).astype(np.float32) / 2 for shape in [(4, 4), (3, 4)])


def power(x, n, max_steps=8):
    return fori_loop(0, n, lambda i, product: product * x, 1.0, max_steps=max_steps)


def power_by_while(x, n, max_steps=8):
    def body(state):
        return state[0] + 1, state[1] * x

    return while_loop(lambda state: state[0] < n, body, (0, 1.0), max_steps=max_steps)[1]


both_loops = pytest.mark.parametrize("power", [power, power_by_while])


@both_loops
def test_values_and_gradients_at_each_trip_count(power):
    run = jax.jit(jax.value_and_grad(power))
    table = {3: (8, 12), 0: (1, 0), -1: (1, 0), 8: (256, 1024), 9: (512, np.nan)}
    for n, expected in (table | {20: (1048576, np.nan)}).items():
        np.testing.assert_array_equal(run(2.0, n), expected)


@both_loops
def test_each_lane_stops_and_overruns_on_its_own(power):
    n, x = np.array([0, 1, 3, 20, 8]), np.full(5, 2, np.float32)
    expected = [0, 1, 12, np.nan, 1024]

    @jax.jit
    def run(x, n):
        return (
            jax.vmap(power, (None, 0))(2.0, n),
            jax.vmap(jax.grad(power), (None, 0))(2.0, n),
            jax.grad(lambda x: jax.vmap(power)(x, n).sum())(x),
        )

    np.testing.assert_array_equal(run(x, n), [2.0**n, expected, expected])


@both_loops
def test_derivatives_of_any_order_in_any_mode(power):
    @jax.jit
    def run(x, n):
        f = lambda x: power(x, n)  # noqa: E731
        lanes = lambda x: jax.vmap(power, (None, 0))(x, jnp.stack([n, n - 3])).sum()  # noqa: E731
        forward_only = lambda x: power(x, 5 * n, max_steps=None)  # noqa: E731
        return [
            jax.grad(jax.grad(f))(x),
            jax.jacfwd(jax.grad(f))(x),
            jax.grad(jax.jacfwd(f))(x),
            jax.grad(jax.checkpoint(f))(x),
            jax.linear_transpose(jax.linearize(f, x)[1], x)(1.0)[0],
            jax.grad(jax.grad(lanes))(x),
            jax.jacfwd(jax.jacfwd(forward_only))(x),
        ]

    close(run(2.0, 4), [48, 48, 48, 32, 32, 48, 20 * 19 * 2.0**18])


def test_steps_that_did_not_run_put_no_nan_in_a_gradient():
    def roots(c, weight, n):
        return fori_loop(0, n, lambda i, c: weight * jnp.sqrt(c) - 1, c, max_steps=4)

    def unrolled(c, weight):
        return (weight * jnp.sqrt(c[0]) - 1) + (weight * jnp.sqrt(weight * jnp.sqrt(c[1]) - 1) - 1)

    c, n = np.array([1, 100], np.float32), np.array([1, 2])
    lanes = jax.vmap(roots, (0, None, 0))
    expected = jax.grad(unrolled, (0, 1))(c, 1.0)
    assert lanes(c, 1.0, n)[0] == 0 and expected[0][0] == 0.5
    close(jax.jit(jax.grad(lambda c, w: lanes(c, w, n).sum(), (0, 1)))(c, 1.0), expected)
    of_c, of_weight = jax.jit(jax.vmap(jax.grad(roots, (0, 1)), (0, None, 0)))(c, 1.0, n)
    close((of_c, of_weight.sum()), expected)


def test_an_unused_residual_of_zero_puts_no_nan_in_a_gradient():
    def settle(x):
        def body(state):
            new = jnp.maximum(state[0] / 2, x)
            return new, jnp.sqrt((new - state[0]) ** 2)

        return while_loop(lambda state: state[1] > 0, body, (8.0, 1.0), max_steps=9)[0]

    close(jax.jit(jax.value_and_grad(settle))(1.5), (1.5, 1.0))


def test_an_unused_carry_puts_no_nan_in_a_gradient_through_inner_control_flow():
    def run(x, n):
        def step(i, state):
            x, residual = state[0], jnp.sqrt(state[0] - state[0])
            x, residual = cond(i > 0, lambda: (2 * x, residual), lambda: (3 * x, -residual))
            return fori_loop(0, i, lambda _, s: (2 * s[0], -s[1]), (x, residual), max_steps=2)

        return fori_loop(0, n, step, (x, x), max_steps=2)[0]

    close(jax.jit(jax.grad(run))(1.0, 2), 12)


def test_pytrees_closures_and_shared_weights_under_vmap():
    def model(loop, w, h, n):
        def body(i, state):
            h = jnp.tanh(state["h"] @ w + i.astype(jnp.float32))
            return {"h": h, "seen": (state["seen"][0] + i, None), "positive": h > 0}

        return loop(1, n, body, {"h": h, "seen": (0, None), "positive": h > 0})

    def results(loop, n):
        lanes = lambda w, h: jax.vmap(lambda h: model(loop, w, h, n))(h)  # noqa: E731
        return lanes(W, V), jax.grad(lambda w, h: lanes(w, h)["h"].sum(), (0, 1))(W, V)

    ours = jax.jit(lambda n: results(lambda *args: fori_loop(*args, max_steps=5), n))
    close(ours(5), jax.jit(lambda: results(lax.fori_loop, 5))())


@pytest.mark.parametrize("step", [1, 3, 2**31 - 1])
def test_bounds_and_step_are_those_of_range(step):
    def seen(lower, upper):
        return fori_loop(lower, upper, lambda i, s: (s[0] + 1, i), (0, 7), step=step)

    run, top = jax.jit(seen), 2**31 - 1
    cases = [(0, 0), (2, 9), (-5, 5), (4, -4), (top - 2, top), (top, -top)]
    for lower, upper in cases + [(-top, top)] * (step > 3):
        expected = range(lower, upper, step)
        assert run(lower, upper) == (len(expected), expected[-1] if expected else 7)
    assert seen(2, 9) == run(2, 9)


def test_constant_bounds_need_no_max_steps_and_traced_ones_say_so():
    assert jax.grad(lambda x: power(x, 3, max_steps=None))(2.0) == 12
    np.testing.assert_array_equal(jax.value_and_grad(power)(2.0, 20), (1048576, np.nan))
    with pytest.raises(ValueError, match="pass max_steps="):
        jax.jit(jax.grad(lambda x, n: power(x, n, max_steps=None)))(2.0, 3)


def test_weak_types_and_empty_arrays_behave_as_in_lax():
    half = jnp.ones(2, jnp.bfloat16)

    def results(loop, n):
        return (
            loop(0, n, lambda i, c: c + half[0], 0.0),
            loop(0, n, lambda i, c: c + 1.5, 0),
            loop(0, n, lambda i, c: c + i, jnp.uint32(0)),
            loop(jnp.uint32(1), n.astype(jnp.uint32), lambda i, c: i, jnp.uint32(0)),
            loop(0, n, lambda i, c: (c[0] * 2, c[1] + c[0].sum()), (jnp.ones((0, 3)), 1.0)),
            loop(0, n, lambda i, c: c, ()),
        )

    with jax.numpy_dtype_promotion("standard"):
        found, expected = (
            jax.jit(results, static_argnums=0)(f, 3) for f in (fori_loop, lax.fori_loop)
        )
    close(found, expected)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)


def guarded_root(x, weight):
    return cond(x > 0, lambda x: weight * jnp.sqrt(x), lambda x: 3 * x, x)


def test_the_branch_not_taken_affects_no_value_or_gradient():
    x = np.array([-1, 0, 4], np.float32)

    @jax.jit
    def run(x, n):
        lanes = jax.vmap(guarded_root, (0, None))
        looped = lambda x: fori_loop(0, n, lambda i, c: guarded_root(c, 2.0), x, max_steps=1)  # noqa: E731
        return (
            [jax.value_and_grad(guarded_root, (0, 1))(each, 2.0) for each in x],
            jax.grad(lambda x, w: lanes(x, w).sum(), (0, 1))(x, 2.0),
            jax.vmap(jax.grad(jax.grad(guarded_root)), (0, None))(x, 2.0),
            jax.grad(lambda w: jax.vmap(guarded_root, (None, 0))(x[2], w).sum())(x),
            [jax.value_and_grad(looped)(each) for each in x],
        )

    singly, batched, second, shared_pred, looped = run(x, 1)
    close(singly, [(-3, (3, 0)), (0, (3, 0)), (4, (0.5, 2))])
    close(batched, (np.array([3, 3, 0.5]), 2))
    close(second, np.array([0, 0, -1 / 16]))
    close(shared_pred, np.full(3, 2))
    close(looped, [(-3, 3), (0, 3), (4, 0.5)])


def test_nested_loops_and_a_loop_in_a_branch():
    def triangle(x, n):
        outer = lambda i, total: total + power(x, i)  # noqa: E731
        return cond(n, lambda: fori_loop(0, n, outer, 0.0, max_steps=4), lambda: -x)

    run = jax.jit(jax.value_and_grad(triangle))
    close([run(2.0, 4), run(2.0, 0)], [(15, 1 + 4 + 12), (-2, -1)])


def test_custom_rules_in_a_body_under_lanes_that_part():
    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def loop(x, n):
        return fori_loop(0, n, lambda i, c: jax.nn.relu(doubled_gradient(c)), x, max_steps=4)

    n = np.array([1, 3])
    close(jax.jit(jax.grad(lambda x: jax.vmap(loop)(x, n).sum()))(np.ones(2, np.float32)), 2.0**n)


def test_a_vmap_axis_name_reaches_the_body():
    def normalise(x, n):
        return fori_loop(0, n, lambda i, c: c / lax.psum(c, "lanes") + 1, x)

    x = expected = np.array([1, 3], np.float32)
    for _ in range(2):
        expected = expected / expected.sum() + 1
    close(jax.jit(jax.vmap(normalise, (0, None), axis_name="lanes"))(x, 2), expected)


def test_eager_calls_with_the_same_functions_compile_once(caplog):
    def body(i, c):
        return c + i

    assert fori_loop(0, 3, body, 0) == 3
    with jax.log_compiles():
        assert [fori_loop(0, n, body, 0) for n in (4, 5)] == [6, 10]
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: fori_loop(0, 3, lambda i, c: c, 0, step=0), "step is 0"),
        (lambda: fori_loop(0, 3, lambda i, c: c, 0, step=jnp.int32(1)), "step is"),
        (lambda: fori_loop(0, 2.5, lambda i, c: c, 0), "upper is 2.5"),
        (lambda: fori_loop(jnp.uint32(0), jnp.int32(1), lambda i, c: c, 0), "one dtype"),
        (lambda: fori_loop(0, 3, lambda i, c: c, 0, max_steps=-1), "max_steps is -1"),
        (lambda: fori_loop(0, 3, lambda i, c: c[1:], V), r"float32\[3, 4\].*float32\[2, 4\]"),
        (lambda: while_loop(lambda c: c, lambda c: (c, c), True), "same structure"),
        (lambda: while_loop(lambda c: c > 0, lambda c: c, V), r"returns bool\[3, 4\]"),
        (lambda: while_loop(None, lambda c: c, 0), "cond_fun is None"),
        (lambda: cond(V > 0, lambda: 1, lambda: 2), r"pred is bool\[3,4\]"),
        (lambda: cond(True, lambda: 1.0, lambda: 2), r"true_fun returns float32\[\]"),
    ],
)
def test_bad_calls(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_the_primitives_are_public():
    (equation,) = jax.make_jaxpr(lambda x: while_loop(lambda c: c, jnp.logical_not, x))(True).eqns
    assert equation.primitive is jax_nki.primitives.loop_p


@both_loops
def test_debug_nans_finds_only_real_ones(power):
    lanes = jax.vmap(jax.grad(power), (None, 0))
    with jax.debug_nans(True):
        close(jax.grad(power)(2.0, jnp.int32(3)), 12)
        close(lanes(2.0, jnp.array([1, 3])), np.array([1, 12]))
        with pytest.raises(FloatingPointError):
            jax.grad(power)(2.0, jnp.int32(20))


def test_the_index_and_a_branchs_results_are_weak_where_lax_makes_them_so():
    def types(control):
        seen = []

        def note(i, carry):
            seen.append(jax.typeof(i))
            return carry

        def run(lower, upper):
            control.fori_loop(lower, upper, lambda i, carry: note(i, carry), 0.0)
            chosen = control.cond(upper > 2, lambda: lower + 0, lambda: upper + 0)
            seen.append(jax.typeof(chosen))

        for bounds in [(0, 3), (0, jnp.int32(3)), (jnp.int32(0), 3)]:
            run(*bounds)
            jax.eval_shape(run, *bounds)
        return seen

    assert types(jax_nki) == types(lax)
