"""Holds a kernel's derived derivatives to those that JAX gives for the same maths."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir.printer import function_name, print_program
from jax_nki.jaxpr.calls import all_equations, callee
from jax_nki.ops.kernel import kernel_p


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def stored(tile, dtype=None):
    if tile.buffer == nl.psum:
        tile = nl.copy(tile)
    out = nl.ndarray(tile.shape, dtype or tile.dtype, nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def tile(*shape, dtype=nl.float32, buffer=nl.sbuf):
    return nl.ndarray(shape, dtype, buffer)


def assert_close(found, expected, tolerance):
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(
            got, want, rtol=0, atol=tolerance * max(np.abs(want).max(), 1e-3)
        )


def both_modes(function, args):
    """The results, their tangents, and the gradients, for the same seeds whatever the function."""
    floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]

    def of_floats(*values):
        given = dict(zip(floats, values, strict=True))
        return jax.tree.leaves(function(*(given.get(i, x) for i, x in enumerate(args))))

    def run(*point):
        seeds = tuple(normal(*x.shape, seed=9 + i, dtype=x.dtype) for i, x in enumerate(point))
        results, tangents = jax.jvp(of_floats, point, seeds)
        weights = [normal(*x.shape, seed=5 + i, dtype=x.dtype) for i, x in enumerate(results)]
        return results, tangents, jax.vjp(of_floats, *point)[1](weights)

    return jax.jit(run), [args[i] for i in floats]


def derived_programs(jaxpr):
    for equation in all_equations(jaxpr.eqns):
        if equation.primitive is kernel_p and equation.params["kernel"].is_generated:
            yield equation.params["kernel"].program
        elif equation.primitive.name == "nki_tangent":
            yield from derived_programs(callee(equation))


def assert_prints_as_valid_nki(program):
    """Records the print again, so that every rule of the chip is checked, and none may warn."""
    namespace = {}
    exec(print_program(program), namespace)
    op = jax_nki.kernel(namespace[function_name(program.name)], lnc=program.target.lnc)
    with jax_nki.target(program.target.chip.name):
        jax.eval_shape(
            op, *(jax.ShapeDtypeStruct(x.shape, x.dtype.storage) for x in program.inputs)
        )


def assert_derivatives(op, maths, *args, tolerance=2e-5, prints=True):
    run, point = both_modes(op, args)
    with jax_nki.simulate(check_races=True, ring_seed=1):
        found = run(*point)
        programs = list(derived_programs(run.trace(*point).jaxpr)) if prints else []
    assert_close(found, both_modes(maths, args)[0](*point), tolerance)
    for program in programs:
        assert_prints_as_valid_nki(program)
