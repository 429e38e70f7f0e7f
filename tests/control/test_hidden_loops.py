"""`on_chip` leaves no data-dependent loop or branch behind, wherever it is hidden."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import assert_near, foreign
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import jax_nki


def primitive(name, implementation):
    made = Primitive(name)
    made.def_abstract_eval(lambda x, *_: x)
    mlir.register_lowering(made, mlir.lower_fun(implementation, multiple_results=False))
    return made


def _richardson(b, a):
    return lax.while_loop(lambda x: (abs(a * x - b) > 1e-6).any(), lambda x: x + (b - a * x) / 4, b)


# It divides, by iterating. Its derivatives and its batching use it again, as a solver's do.
solve_p = primitive("solve", _richardson)
ad.defjvp2(
    solve_p, lambda db, x, b, a: solve_p.bind(db, a), lambda da, x, b, a: solve_p.bind(-da * x, a)
)
ad.primitive_transposes[solve_p] = lambda ct, b, a: [solve_p.bind(ct, a), None]
batching.primitive_batchers[solve_p] = lambda xs, dims: (
    solve_p.bind(*jax.vmap(lambda *xs: xs, dims)(*xs)),
    0,
)

TRANSFORMS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda b, a: f(b, a).sum(), (0, 1)),
    "hessian": lambda f: jax.hessian(lambda b, a: f(b, a).sum(), 1),
    "vmap": lambda f: lambda b, a: jax.vmap(f, (0, None))(jnp.stack([b, 2 * b]), a),
    "remat": lambda f: jax.grad(lambda b, a: jax.checkpoint(f)(b, a).sum()),
}
B, A = np.float32([1, 0.5]), np.float32([2, 3])


def control_flow_left(fun, *args):
    """Under `simulate`, a kernel with no collective is one custom call, so these are XLA's own."""
    with jax_nki.simulate():
        text = jax.jit(fun).lower(*args).as_text()
    return [name for name in ("stablehlo.while", "stablehlo.case") if name in text]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_loop_in_a_lowering_keeps_its_primitives_rules(name):
    ours = TRANSFORMS[name](jax_nki.on_chip(lambda b, a: jnp.sin(jax.jit(solve_p.bind)(b, a))))
    expected = TRANSFORMS[name](lambda b, a: jnp.sin(b / a))(B, A)
    assert not control_flow_left(ours, B, A)
    assert_near(jax_nki.profile(jax.jit(ours), B, A).result, expected, 1e-4)
    assert_near(ours(B, A), expected, 1e-4)


def test_a_loop_that_only_the_derivative_has():
    divide_p = primitive("divide", jnp.divide)
    ad.defjvp(divide_p, lambda db, b, a: solve_p.bind(db, a), None)
    gradient = jax.grad(jax_nki.on_chip(lambda b: divide_p.bind(b, A).sum()))
    assert not control_flow_left(gradient, B)
    assert_near(jax_nki.profile(jax.jit(gradient), B).result, 1 / A)


def test_gamma_and_its_gradient():
    def draw(a):
        return jax.random.gamma(jax.random.key(0), a).sum()

    ours = jax.value_and_grad(jax_nki.on_chip(draw))
    report = jax_nki.profile(jax.jit(ours), A)
    assert len(report.kernels) > 1
    assert_near(report.result, jax.value_and_grad(draw)(A), 1e-4)


@pytest.mark.usefixtures("numpy_promotion")
def test_on_a_mesh():
    def local(key, b):
        key = jax.random.fold_in(key, lax.axis_index("x"))

        def step(_, x):
            return (
                jnp.linalg.solve(jnp.diag(x + 2), jax.random.normal(key, (2,)))
                + abs(x + 1j)
                + lax.reduce(x, 1.0, lambda a, b: a * b * 1, (0,))
            )

        return lax.fori_loop(0, lax.axis_index("x"), step, solve_p.bind(b, b + 2))

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    fun = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    args = jax.random.key(1), np.float32([1, 0.5, 0.25, 0.75])
    assert_near(jax_nki.profile(jax.jit(jax_nki.on_chip(fun)), *args).result, jax.jit(fun)(*args))


def test_a_loop_that_cannot_be_reached_is_an_error():
    mixed_p = primitive("mixed", lambda b, a: foreign(_richardson(b, a)))
    with pytest.raises(
        jax_nki.KernelError, match=r"test_hidden_loops.py:\d+: mixed .* their_kernel"
    ):
        jax_nki.profile(jax.jit(jax_nki.on_chip(lambda b: mixed_p.bind(b, A))), B)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
@pytest.mark.usefixtures("numpy_promotion")
def test_one_error_lists_all_that_is_unsupported(jit):
    def fun(a, n):
        def first(_, a):
            a = jnp.linalg.eigvals(a).real + a
            return jax.pure_callback(np.sin, a, a)

        a = lax.fori_loop(0, n, first, a)
        return lax.cond(n > 0, lambda: foreign(a), lambda: a)

    with pytest.raises(jax_nki.KernelError) as raised:
        jax_nki.profile(jit(jax_nki.on_chip(fun)), jnp.eye(3), jnp.int32(2))
    start = fun.__code__.co_firstlineno
    lines = str(raised.value).splitlines()
    for line, (offset, name) in zip(
        lines, [(2, "eigvals"), (3, "pure_callback"), (6, "foreign")], strict=True
    ):
        assert f"{__file__}:{start + offset}" in line and name in line
