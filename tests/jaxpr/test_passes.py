"""Each jaxpr pass by itself: what it removes, and that the values stay the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import as_kernel
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun

import jax_nki
from jax_nki import codegen
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.control_flow import loop_p
from jax_nki.jaxpr.decompositions import registry
from jax_nki.jaxpr.inlining import inline_calls
from jax_nki.jaxpr.predication import predicate_nested_conds
from jax_nki.jaxpr.source_info import line_of

X = np.linspace(-2, 2, 32, dtype=np.float32)


def names(jaxpr):
    return [each.primitive.name for each in all_equations(jaxpr.eqns)]


def test_inlining_leaves_no_call_and_no_dead_code():
    def fun(x):
        jnp.cos(x)
        return jax_nki.fori_loop(0, 2, lambda _, c: jax.checkpoint(jax.nn.relu)(c) - 1, x)

    inlined = inline_calls(jax.make_jaxpr(fun)(X))
    assert names(inlined) == [loop_p.name, "max", "sub"]
    np.testing.assert_allclose(
        jaxpr_as_fun(inlined)(X)[0], np.maximum(X - 2, -1).clip(-1), 1e-6, 1e-6
    )


def test_an_inlined_equation_has_the_line_of_its_call():
    fun = lambda x: jax.nn.softplus(x)  # noqa: E731
    lines = {line_of(each) for each in inline_calls(jax.make_jaxpr(fun)(X)).eqns}
    assert lines == {(__file__, fun.__code__.co_firstlineno)}


def test_a_decomposition_is_one_registered_function(monkeypatch):
    cube_p = Primitive("cube")
    cube_p.def_abstract_eval(lambda x: x)
    monkeypatch.setitem(registry.DECOMPOSITIONS, "cube", None)  # This undoes the registration.

    @registry.decomposition(registry.Section.ARITHMETIC, "cube")
    def cube(_, x):
        return x * x * x

    with jax_nki.simulate():
        found = jax.jit(lambda x: jax_nki.fori_loop(0, 1, lambda _, c: cube_p.bind(c), x))(X)
    np.testing.assert_allclose(found, X**3, rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_becomes_a_loop(reverse):
    def fun(x):
        return lax.scan(lambda c, y: (c + y, c + y), 0.0, x, reverse=reverse)[1]

    rolled = registry.decompose(jax.make_jaxpr(fun)(X), "cpu", codegen.has_rule)
    assert "scan" not in names(rolled) and loop_p.name in names(rolled)
    expected = np.cumsum(X[::-1])[::-1] if reverse else np.cumsum(X)
    np.testing.assert_allclose(as_kernel(jaxpr_as_fun(rolled), X)(X)[0], expected, atol=1e-5)


def test_predication_updates_in_place_and_ends_an_idle_loop():
    def step(i, x):
        def double_until_large(x):  # From a number that is not positive, this would never end.
            return x.at[i].set(jax_nki.while_loop(lambda v: v < 10, lambda v: 2 * v, x[i]))

        return jax_nki.cond(x[i] > 0, double_until_large, lambda x: x, x)

    jaxpr = inline_calls(jax.make_jaxpr(lambda x: jax_nki.fori_loop(0, 32, step, x))(X))
    predicated = predicate_nested_conds(jaxpr, lambda _: False)
    assert "nki_cond" in names(jaxpr) and "nki_cond" not in names(predicated)
    selects = [e for e in all_equations(predicated.eqns) if e.primitive.name == "select_n"]
    assert all(each.outvars[0].aval.size == 1 for each in selects)
    expected = np.where(X > 0, X * 2 ** np.ceil(np.log2(10 / np.abs(X))), X)
    np.testing.assert_array_equal(jaxpr_as_fun(predicated)(X)[0], expected)
