"""Runs JAX functions as generated kernels, and holds them to JAX's own results."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_nki
from jax_nki import codegen
from jax_nki.modes import current_mode

# For each float type, the relative error allowed: a few units in its last place.
TOLERANCES = {"float32": 2e-6, "bfloat16": 2.0**-7, "float16": 2.0**-10}


def as_kernel(fun, *args):
    """`fun`, of flat arrays and returning a list of them, compiled to one kernel."""
    jaxpr = jax.make_jaxpr(fun)(*args)
    kernel = jax_nki.kernel(codegen.kernel_body(jaxpr, current_mode().target, "cpu"))

    def as_tensor(x):
        x = np.asarray(x)
        return (x.view(np.uint8) if x.dtype == bool else x).reshape(x.shape or (1, 1))

    def run(*operands):
        results = kernel(*map(as_tensor, operands))
        pairs = zip(results, jaxpr.out_avals, strict=True)
        return [np.asarray(x).reshape(aval.shape).view(aval.dtype) for x, aval in pairs]

    return run


@functools.cache
def _keeping_nan():
    """The library to which some releases of XLA hand a large maximum drops NaN."""
    options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(jnp.max, compiler_options=options)(0.0)
    except jax.errors.JaxRuntimeError:  # This release has no such option.
        return {}
    return options


def exactly(fun, *args):
    """XLA's results, with no excess precision kept between 16-bit operations."""
    options = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # See `--quick-xla` in conftest.py.
        options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(fun, compiler_options=options | _keeping_nan())(*args)


def assert_same(actual, expected, label="", *, ulps=1, scale=0):
    """Integers must be equal. Floats may differ by `ulps` tolerances, of `scale` at least."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    relative = ulps * TOLERANCES[expected.dtype.name]
    # XLA flushes subnormals to zero, but not in every operation.
    absolute = max(relative * scale, float(jnp.finfo(expected.dtype).tiny))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=relative, atol=absolute, err_msg=label)


def check(cases, *args, **tolerance):
    """Compiles all `cases`, a dict of functions of `args`, into one kernel, and checks each."""

    def together(*operands):
        return [case(*operands) for case in cases.values()]

    results = as_kernel(together, *args)(*args)
    failures = []
    for name, actual, expected in zip(cases, results, exactly(together, *args), strict=True):
        try:
            assert_same(actual, expected, str(name), **tolerance)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)


_foreign_p = Primitive("foreign")
_foreign_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_foreign_p, jax.ffi.ffi_lowering("their_kernel"))
mlir.register_lowering(_foreign_p, lambda _, x: [x], platform="cpu")
foreign = (
    _foreign_p.bind
)  # The identity on a CPU, but for Neuron a custom call, and so unsupported.


def in_a_loop(fun):
    """`fun`, of any pytrees, as the one step of a simulated on-chip loop."""

    def loop(trips, *args):
        start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fun, *args))
        return jax_nki.fori_loop(np.int32(0), trips, lambda *_: fun(*args), start)

    def run(*args):
        with jax_nki.simulate():
            return jax.jit(loop)(np.int32(1), *args)

    return run


def assert_near(actual, expected, tolerance=1e-5):
    """Each pair of leaves agrees within `tolerance` of its scale. Integers and keys are equal."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), path
        if jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            np.testing.assert_array_equal(x, y, err_msg=str(path))
            continue
        x, y = (np.asarray(each).astype(np.complex128) for each in (x, y))
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, err_msg=str(path))


def check_in_a_loop(fun, *args, tolerance=1e-5):
    assert_near(in_a_loop(fun)(*args), jax.jit(fun)(*args), tolerance)


def whole_numbers(rng, shape, dtype="float32", size=4):
    """Small integers, on which every order of summation agrees."""
    return rng.integers(-size, size + 1, shape).astype(dtype)


@contextlib.contextmanager
def splitting_at_random(seed, share=0.8):
    """Any choice of ways must give the right results, however little it gains."""
    rng = np.random.default_rng(seed)

    def choose_ways(sites):
        chosen = (site for site in sites if site.savings and rng.random() < share)
        return {site.key: list(site.savings)[rng.integers(len(site.savings))] for site in chosen}

    with mock.patch("jax_nki.codegen.partition.choose_ways", choose_ways):
        yield
