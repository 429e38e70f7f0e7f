"""A rule handles each parameter of its primitive, or refuses it by name."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import as_kernel, check, exactly
from jax import lax
from jax.extend.core import primitives

import jax_nki
from jax_nki import compat
from jax_nki.codegen.lower.registry import RULES
from jax_nki.jaxpr.decompositions.registry import DECOMPOSITIONS


def in_a_loop(function, x):
    with jax_nki.simulate():
        return jax_nki.fori_loop(0, 1, lambda _, c: function(c), x)


def test_apply_with_a_function_that_has_no_equations():
    ids = np.array([1, 1, 7])
    cases = {
        "identity": lambda x: x.at[1].apply(lambda v: v),
        "constant": lambda x: x.at[ids].apply(lambda v: 9.0),
        "slice": lambda x: x.at[1:].apply(lambda v: v),
    }
    check(cases, np.float32([1, 2, 3]), ulps=0)
    with pytest.raises(jax_nki.KernelError, match=r"x\.at\[i\]\.apply"):
        in_a_loop(lambda x: x.at[1].apply(jnp.sin), jnp.ones(3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_reduce_precision_bit_for_bit(dtype):
    rng = np.random.default_rng(0)
    edges = [
        0,
        3e-5,
        6.1e-5,
        6.103e-5,
        65504,
        65519,
        65520,
        1 + 2**-8,
        1 + 3 * 2**-8,
        3.4e38,
        np.inf,
    ]
    x = np.concatenate(
        [edges, [np.nan, 1e-40], rng.uniform(1, 2, 300) * 2.0 ** rng.integers(-30, 20, 300)]
    )
    with np.errstate(over="ignore"):
        x = np.concatenate([x, -x]).astype(jnp.dtype(dtype))

    def every_format(x):
        formats = itertools.product([1, 4, 5, 8, 11], [1, 3, 7, 10, 23])
        return [lax.reduce_precision(x, *bits) for bits in formats]

    for found, expected in zip(
        as_kernel(every_format, x)(x), exactly(every_format, x), strict=True
    ):
        found, expected = found.astype("float32"), np.asarray(expected).astype("float32")
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(
            np.signbit(found[found == 0]), np.signbit(expected[found == 0])
        )


@pytest.mark.filterwarnings("ignore:Input type is incompatible")  # JAX 0.12, of the integer.
def test_the_dtypes_that_a_product_computes_in():
    x = np.float32([[1 + 2**-9, 1 + 2**-12], [3 + 2**-8, -1]])
    presets = lax.DotAlgorithmPreset
    cases = {
        "float16": lambda x: lax.dot(x, jnp.eye(2), precision=presets.F16_F16_F16),
        "float32": lambda x: lax.dot(x, x, precision=presets.F32_F32_F32),
        "highest": lambda x: lax.dot(x, x, precision="highest"),
        "mixed": lambda x: lax.dot(
            x - 1 / 3, jnp.ones((2, 2), "bfloat16"), preferred_element_type="bfloat16"
        ),
        "integer": lambda x: lax.dot(x * 2.5, x, preferred_element_type="int32"),
        "narrower": lambda x: lax.mul(x, x, out_dtype="bfloat16"),
        "wider": lambda x: lax.mul(*[x.astype("bfloat16")] * 2, out_dtype="float32"),
    }
    check(cases, x, ulps=0.001)
    with pytest.raises(jax_nki.KernelError, match="precision=F64_F64_F64"):
        in_a_loop(lambda x: lax.dot(x, x, precision=presets.F64_F64_F64), x)


def test_a_tolerance_that_the_chip_may_miss_is_refused():
    for accuracy in (lax.AccuracyMode.HIGHEST, lax.Tolerance(rtol=0.01)):
        assert in_a_loop(functools.partial(lax.exp, accuracy=accuracy), 0.0) == 1
    for function in (lax.exp, lax.tanh, lax.sin):
        with pytest.raises(jax_nki.KernelError, match=r"accuracy is .*ulps=1"):
            in_a_loop(functools.partial(function, accuracy=lax.Tolerance(ulps=1)), 0.0)


@pytest.mark.parametrize(
    "primitive, function",
    [
        (primitives.add_p, lambda x: x + x),
        (primitives.cumsum_p, lax.cumsum),
        (primitives.scatter_p, lambda x: x.at[jnp.array([1])].set(2.0)),
        (primitives.scan_p, lambda x: lax.fori_loop(0, 2, lambda _, c: c.at[0].set(c[1]), x)),
        (primitives.while_p, lambda x: lax.while_loop(lambda c: c[0] < 0, jnp.abs, x)),
    ],
)
def test_a_parameter_that_a_later_jax_adds_is_refused(monkeypatch, primitive, function):
    x = jnp.arange(16.0)
    traced = jax.make_jaxpr(function)(x)
    abstract_eval = primitive.abstract_eval
    monkeypatch.setattr(
        primitive, "abstract_eval", lambda *xs, novel=None, **params: abstract_eval(*xs, **params)
    )

    def later(value):
        equations = [
            each.replace(params=each.params | {"novel": value})
            if each.primitive is primitive
            else each
            for each in traced.jaxpr.eqns
        ]
        jaxpr = traced.jaxpr.replace(eqns=equations)
        return lambda x: jax.core.eval_jaxpr(jaxpr, traced.consts, x)[0]

    with pytest.raises(jax_nki.KernelError, match=f"{primitive}.*novel='saturate'"):
        in_a_loop(later("saturate"), x)


def test_the_table_names_no_primitive_that_has_no_rule():
    assert set(compat.PARAMETERS) <= {*RULES, *DECOMPOSITIONS, *compat.CALL_PARAMETERS}
