"""`on_chip`, and whole algorithms: their values, their Neuron modules and their profiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import foreign
from jax import lax
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron
from support import close, marked_line, mesh_of, per_rank

import jax_nki
from jax_nki import KernelError, KernelWarning, on_chip


def lax_power(x, n):
    return lax.fori_loop(0, n, lambda i, product: product * x, 1.0)


def for_neuron(fun, *args):
    with installed():
        text = lower_for_neuron(fun, *args)
    assert_neuron_accepts(text)
    return text


@jax.custom_jvp
def loop_in_jvp_rule(x, n):
    return x


loop_in_jvp_rule.defjvps(lambda t, _, x, n: t * lax_power(x, n), None)


@jax.custom_vjp
def loop_in_vjp_rule(x, n):
    return x


loop_in_vjp_rule.defvjp(lambda x, n: (x, (x, n)), lambda saved, g: (g * lax_power(*saved), None))


def switched(x, n):
    return lax.switch(n - 1, [jnp.sin, jnp.cos, lambda x: x**3], x)


@pytest.mark.parametrize(
    "fun, value, gradient",
    [
        (lax_power, 8, 12),
        (jax.jit(jax.checkpoint(jax.jit(lax_power))), 8, 12),
        (lambda x, n: jax.vmap(lax_power, (None, 0))(x, jnp.stack([n, 1])).sum(), 10, 13),
        (lambda x, n: lax.cond(n > 2, lambda: x * x, lambda: jnp.sqrt(-x)), 4, 4),
        (switched, 8, 12),
        (loop_in_jvp_rule, 2, 8),
        (jax.jit(loop_in_vjp_rule), 2, 8),
    ],
)
def test_on_chip_reaches_loops_wherever_they_are(path, fun, value, gradient):
    run = jax.value_and_grad(on_chip(fun, max_steps=4))
    close(jax.jit(run)(2.0, 3), (value, gradient))
    if path == "reference":
        assert kernel_calls(for_neuron(run, 2.0, 3))


def test_static_loops_stay_and_static_arguments_pass(path):
    def repeated(x, n, *, mode):
        assert mode == "sum"
        return lax.scan(lambda total, k: (total + lax_power(x, n + k), None), 0.0, jnp.arange(2))[0]

    run = jax.value_and_grad(lambda x, n: on_chip(repeated, max_steps=4)(x, n, mode="sum"))
    close(jax.jit(run)(2.0, 3), (8 + 16, 12 + 32))
    text = str(jax.make_jaxpr(run)(2.0, 3))
    assert "scan[" in text and " while[" not in text


def test_on_chip_around_shard_map(path):
    run = on_chip(per_rank(lax_power_varying, mesh_of(x=2)), max_steps=4)
    x, n = np.array([2, 3], np.float32), np.array([3, 2])
    close(jax.jit(jax.grad(lambda x: run(x, n).sum()))(x), np.array([12, 6]))


def lax_power_varying(x, n):
    return lax.fori_loop(0, n, lambda i, product: product * x, jnp.ones_like(x))


def test_conjugate_gradients(path):
    random = np.random.default_rng(0)
    root = random.normal(size=(200, 200)) / 40
    a, b = (np.eye(200) + root @ root.T).astype(np.float32), random.normal(size=200).astype("f")

    @on_chip
    def solve(a, b):
        return jax.scipy.sparse.linalg.cg(a, b, tol=1e-7)[0]

    def run(a, b):
        return solve(a, b), jax.grad(lambda a, b: solve(a, b).sum(), (0, 1))(a, b)

    x, adjoint = np.linalg.solve(a.astype(float), np.stack([b, np.ones(200)], 1)).T
    close(jax.jit(run)(a, b), (x, (-np.outer(adjoint, x), adjoint)), 1e-5)
    if path == "reference":
        assert "custom_linear_solve" in str(jax.make_jaxpr(solve)(a, b))
        assert kernel_calls(for_neuron(run, a, b))


def test_sinkhorn_to_a_tolerance(path):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(n, 2)).astype(np.float32) for n in (130, 200))

    def transport(x, loop):
        cost = ((x[:, None] - y[None]) ** 2).sum(-1)
        gibbs = jnp.exp(-cost)

        def step(state):
            steps, u, _, _ = state
            v = (1 / 200) / (gibbs.T @ u)
            new = (1 / 130) / (gibbs @ v)
            return steps + 1, new, v, jnp.abs(new / u - 1).max()

        steps, u, v, _ = loop(step, (0, jnp.ones(130), jnp.ones(200), jnp.float32(1)))
        return (u[:, None] * gibbs * v[None] * cost).sum(), steps

    def until_settled(step, state):
        return jax_nki.while_loop(lambda state: state[3] > 1e-3, step, state, max_steps=100)

    def run(loop):
        return jax.jit(jax.value_and_grad(lambda x: transport(x, loop), has_aux=True))(x)

    found = run(until_settled)
    steps = int(found[0][1])
    assert 3 < steps < 100
    close(
        found, run(lambda step, state: lax.fori_loop(0, steps, lambda _, s: step(s), state)), 1e-5
    )


def test_greedy_decoding_stops_at_the_end_token(path):
    random = np.random.default_rng(3)
    table, mix, head = (random.normal(size=s).astype("f") for s in [(150, 16), (16, 16), (16, 150)])

    def decode(loop, first, end):
        def step(state):
            i, tokens, h = state
            h = jnp.tanh(h @ mix + jnp.asarray(table)[tokens[i]])
            return i + 1, tokens.at[i + 1].set(jnp.argmax(h @ head)), h

        start = (0, jnp.zeros(24, jnp.int32).at[0].set(first), jnp.zeros(16))
        return loop(lambda s: (s[0] < 23) & (s[1][s[0]] != end), step, start)[:2]

    def lanes(loop):
        return jax.jit(jax.vmap(lambda first, end: decode(loop, first, end), (0, None)))

    firsts = np.array([1, 77, 149])
    end = lanes(lax.while_loop)(firsts, -1)[1][0, 6]
    expected = lanes(lax.while_loop)(firsts, end)
    assert expected[0].min() <= 6 < expected[0].max()
    close(lanes(jax_nki.while_loop)(firsts, end), expected, 0)
    single = jax.jit(lambda first: decode(jax_nki.while_loop, first, end))(1)
    close(single, jax.tree.map(lambda x: x[0], expected), 0)


def iterate(x, n, max_steps=8):
    return jax_nki.fori_loop(0, n, lambda i, c: jnp.tanh(c @ x), x, max_steps=max_steps).sum()


X = np.eye(8, dtype=np.float32)


def test_lowered_for_neuron_each_is_kernels_with_one_loop_each():
    lanes = jax.vmap(iterate, (None, 0))
    for fun, n, calls in [(iterate, 3, 1), (lanes, np.arange(3), 1), (jax.grad(iterate), 3, 2)]:
        with installed() as double:
            text = lower_for_neuron(fun, X, n)
        assert_neuron_accepts(text)
        assert len(kernel_calls(text)) == calls
        for call in double.calls:
            assert sum(bool(each.blocks) for each in call.program.statements()) == 1


def test_a_nested_loop_warns_on_neuron_with_the_flag_it_needs():
    def nested(x, n):
        return jax_nki.fori_loop(0, n, lambda i, c: c + iterate(x, i) * iterate(x, n), 0.0)

    with pytest.warns(KernelWarning, match="--enable-nested-dynamic-loop"):
        for_neuron(nested, X, 3)


def test_work_follows_the_steps_taken_and_nothing_else_does():
    run = jax.jit(iterate)
    short, long = (jax_nki.profile(run, X, n) for n in (2, 50))
    assert (short.instructions, short.hbm_bytes) == (long.instructions, long.hbm_bytes)
    assert long.macs == 25 * short.macs
    gradient = jax.jit(jax.grad(iterate), static_argnums=2)
    one, few, roomy = (jax_nki.profile(gradient, X, *each) for each in [(1, 8), (3, 8), (3, 4096)])
    assert (few.executed, few.hbm_bytes) == (roomy.executed, roomy.hbm_bytes)
    assert roomy.macs == 3 * one.macs


def test_a_branch_not_taken_is_skipped():
    run = jax.jit(lambda p, x: jax_nki.cond(p, lambda: x @ x, lambda: x))
    assert [jax_nki.profile(run, p, X).macs for p in (True, False)] == [8**3, 0]


def doubles(x, n):
    return jax_nki.fori_loop(0, n, lambda i, c: 2 * foreign(c), x)  # here


def test_what_cannot_be_compiled_warns_on_a_laptop_and_raises_for_the_chip():
    with pytest.warns(KernelWarning, match="foreign"):
        close(jax.jit(doubles)(X, 1), 2 * X)
    with pytest.raises(KernelError, match="foreign") as simulated, jax_nki.simulate():
        jax.jit(doubles)(X, 1)
    with pytest.raises(KernelError, match="foreign") as lowered:
        for_neuron(doubles, X, 1)
    assert marked_line(doubles) in str(simulated.value)
    assert marked_line(doubles) in str(lowered.value)


def draws(key):
    return jax.random.gamma(key, 2.0)  # here


def test_what_a_library_cannot_compile_is_reported_at_the_line_that_called_it():
    with pytest.raises(KernelError, match="rbg") as error, jax_nki.simulate():
        jax.jit(on_chip(draws))(jax.random.key(0, impl="rbg"))
    assert marked_line(draws) in str(error.value)


def test_an_error_with_no_line_of_its_own_names_the_call():
    def narrow():
        return jax_nki.fori_loop(0, 3, lambda i, x: x, jnp.float8_e4m3fn(1))  # here

    def eager():
        return on_chip(jax.random.gamma)(jax.random.key(0, impl="rbg"), 2.0)  # here

    for call, remedy in [(narrow, "cast that to"), (eager, "threefry2x32")]:
        with pytest.raises(KernelError, match=remedy) as error, jax_nki.simulate():
            call()
        assert marked_line(call) in str(error.value)


def test_on_chip_reaches_a_loop_in_a_custom_vmap_rule(path):
    fun = jax.custom_batching.custom_vmap(lambda x, n: x ** n.astype(x.dtype))
    fun.def_vmap(lambda size, mapped, x, n: (jax.vmap(lax_power, (0, None))(x, n), True))
    lanes, x = jax.vmap(on_chip(fun), (0, None)), np.float32([2, 3])
    close(jax.jit(lanes)(x, 3), x**3)
    close(jax.jit(lambda n: jax_nki.fori_loop(0, n, lambda i, c: fun(c, n), x))(2), x**4)
    if path == "reference":
        assert kernel_calls(for_neuron(lanes, x, 3))


def test_on_chip_lends_max_steps_only_to_a_loop_that_has_none():
    def power(max_steps, x, n):
        return jax_nki.fori_loop(0, n, lambda i, product: product * x, 1.0, max_steps=max_steps)

    for own, expected in [(None, 12), (2, np.nan)]:
        run = on_chip(jax.jit(lambda x, n, own=own: power(own, x, n)), max_steps=4)
        np.testing.assert_array_equal(jax.jit(jax.grad(run))(2.0, 3), expected)


def test_a_choice_by_platform_is_neurons_on_the_chip(path):
    def step(i, c):
        chosen = lax.platform_dependent(c, cpu=jnp.negative, default=jnp.square)
        return chosen + jnp.diag(jnp.outer(c, c))

    found = jax.jit(lambda n: jax_nki.fori_loop(0, n, step, jnp.array([2.0, 3.0])))(1)
    close(found, np.array([2, 6] if path == "reference" else [8, 18]))
