"""Other people's libraries, unchanged and with their run-time checks on."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
from codegen_support import assert_near

import jax_nki


def decay(rate, max_steps=64):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    controller = diffrax.PIDController(rtol=1e-5, atol=1e-7)
    solution = diffrax.diffeqsolve(
        term,
        diffrax.Tsit5(),
        0.0,
        2.0,
        0.1,
        3.0,
        rate,
        stepsize_controller=controller,
        max_steps=max_steps,
    )
    return solution.ys[0]


def test_diffrax_and_its_gradient():
    report = jax_nki.profile(jax.jit(jax.value_and_grad(jax_nki.on_chip(decay))), 0.7)
    np.testing.assert_allclose(report.result, [3 * np.exp(-1.4), -6 * np.exp(-1.4)], rtol=1e-3)


def test_a_failed_solve_is_a_fault_at_the_users_line():
    with pytest.raises(
        RuntimeError, match=r"test_libraries.py:\d+: .*maximum number of solver steps"
    ):
        jax_nki.profile(jax.jit(jax_nki.on_chip(lambda rate: decay(rate, max_steps=2))), 9.0)


def test_optimistix_under_vmap():
    def cube_root(a):
        return optimistix.root_find(
            lambda x, a: x**3 - a, optimistix.Newton(1e-5, 1e-5), jnp.ones(()), a
        ).value

    a = np.float32([0.5, 8, 90])
    assert_near(
        jax_nki.profile(jax.jit(jax.vmap(jax_nki.on_chip(cube_root))), a).result, np.cbrt(a)
    )


def test_lineax_hides_its_loop_in_a_primitive():
    def solve(a, b):
        operator = lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, lineax.CG(1e-5, 1e-5)).value.sum()

    a, b = np.float32([[4, 1, 0], [1, 3, 1], [0, 1, 2]]), np.float32([1, 2, 3])
    report = jax_nki.profile(jax.jit(jax.grad(jax_nki.on_chip(solve), 1)), a, b)
    assert any("nl.while_loop" in each.source for each in report.kernels)
    assert_near(report.result, np.linalg.solve(a, np.ones_like(b)), 1e-4)
