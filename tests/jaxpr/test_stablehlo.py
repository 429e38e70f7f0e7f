"""Reading StableHLO back: any JAX function, lowered with no placeholders, keeps its values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import assert_near, check_in_a_loop, foreign, in_a_loop
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import chlo, stablehlo
from jax.interpreters import mlir

import jax_nki
from jax_nki.jaxpr.stablehlo.reader import Reader

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
INDICES = np.int32([3, 0, 9, 0])

FUNCTIONS = {
    "elementwise": lambda x, i: [
        jnp.where(x > 0, jnp.log1p(abs(x)) ** x, jnp.expm1(-x) % 2),
        [
            jnp.round(x),
            lax.round(x),
            jnp.arctan2(x, 1),
            lax.clamp(0.0, x, 1.0),
            lax.reduce_precision(x, 5, 3),
        ],
        [
            (i << 2 ^ ~i) // 3,
            lax.clz(i),
            lax.population_count(i),
            x.view(np.int32) >> 3,
            (x > 0) | (x < -1),
        ],
    ],
    "constants": lambda x, i: [
        jnp.asarray(np.resize(values, size).astype(dtype))
        for size in (3, 200)
        for values, dtype in [
            ([1, 0, 0], bool),
            ([1], bool),
            ([1.5, -np.inf, np.nan], jnp.bfloat16),
            ([1j, 2], "complex64"),
            ([7, 200], "uint8"),
        ]
    ],
    "shapes": lambda x, i: [
        jnp.concatenate([x.T[::-2], x.reshape(6, 4)]),
        lax.pad(x, 1.0, [(1, -1, 1), (0, 2, 0)]),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, i[:2], (2, 2)), i[2:]),
        jnp.arange(6) + i[:, None],
    ],
    "indexing": lambda x, i: [
        x[i],
        x.at[i].add(x),
        x.at[i[:3]].set(1),
        jax.vmap(lambda r, j: r.at[j].max(r[0]))(x, i),
    ],
    "reductions": lambda x, i: [
        x.sum(0),
        x.argmax(1),
        jnp.cumsum(x, 1),
        jnp.argsort(x.round()),
        jnp.searchsorted(x[0], x[1], method="compare_all"),
    ],
    "products": lambda x, i: [
        jnp.einsum("ab,ac->abc", x, x) @ x.T,
        lax.conv_general_dilated(x[None], x[None, :, :2], (2,), [(1, 2)], (2,), (2,)),
        lax.linalg.triangular_solve(
            jnp.linalg.cholesky(x @ x.T), x, left_side=True, lower=True, transpose_a=True
        ),
        jnp.fft.rfft(x),
    ],
    "control flow": lambda x, i: [
        lax.while_loop(lambda c: c.max() < 50, lambda c: c * 2 + x, x),
        lax.switch(i[0], [jnp.sin, jnp.cos], x),
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.usefixtures("numpy_promotion")
def test_a_module_reads_back_as_the_same_function(name):
    def fun():
        return jax.tree.leaves(FUNCTIONS[name](jnp.asarray(X), jnp.asarray(INDICES)))

    module = mlir.ir.Module.parse(
        jax.export.export(jax.jit(fun), platforms=["neuron"])().mlir_module(),
        mlir.make_ir_context(),
    )
    with module.context:
        found = jax.jit(Reader(module, {}).run_main)()
    assert_near(found, jax.jit(fun)())


def primitive(rule):
    made = Primitive("someone_elses")
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, rule)
    return made.bind


def test_a_primitive_that_lowers_to_jax_code():
    def fun(x):
        return lax.scan(lambda c, row: (c + row, jnp.sort(c * row)), x[0], x)[1]

    inner = primitive(mlir.lower_fun(fun, multiple_results=False))
    outer = primitive(mlir.lower_fun(lambda x: inner(x) + 1, multiple_results=False))
    check_in_a_loop(outer, X)


def test_a_primitive_that_emits_stablehlo_and_chlo():
    emitted = primitive(lambda _, x: [stablehlo.multiply(chlo.erf(x), x)])
    assert_near(in_a_loop(emitted)(X), jax.scipy.special.erf(X) * X)


def test_a_custom_call_is_refused_by_name():
    with pytest.raises(
        jax_nki.KernelError,
        match=r"test_stablehlo.py:\d+: foreign .* custom call their_kernel",
    ):
        in_a_loop(lambda x: foreign(x))(X)
