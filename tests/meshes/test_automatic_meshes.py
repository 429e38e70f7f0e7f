"""On a mesh of automatic axes, nothing is gathered in silence."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support import close, mesh_of, returned

import jax_nki
import nki.language as nl
from jax_nki import KernelWarning, fori_loop

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


@jax_nki.kernel
def double(x):
    return returned(nl.multiply(nl.load(x), 2.0))


DOUBLING = {
    "kernel 'double'": lambda x: double(x),
    "jax_nki.fori_loop": lambda x: fori_loop(0, 1, lambda _, y: double(y), x),
    "jax_nki.cond": lambda x: jax_nki.cond(True, lambda: x + x, lambda: x),
    "load_tile": lambda x: jax_nki.load_tile(x + x, (0, 0), x.shape),
    "ragged_dot": lambda x: jax_nki.ragged_dot(x, 2 * jnp.eye(4)[None], [8]),
}


@pytest.mark.parametrize("name", DOUBLING)
@pytest.mark.parametrize("form", ["reference", "lnc1"], indirect=True)
def test_each_op_warns_once_at_its_line(form, name):
    sharding, function = jax.NamedSharding(mesh_of(x=4), P("x")), DOUBLING[name]
    for run in (
        lambda: jax.jit(lambda x: function(x))(jax.device_put(X, sharding)),
        lambda: jax.jit(lambda x: function(x), in_shardings=sharding)(X),
    ):
        with pytest.warns(KernelWarning, match="gathers .* explicit .* jax.shard_map") as caught:
            close(run(), 2 * X)
        (warning,) = caught
        assert str(warning.message).startswith(name)
        assert (warning.filename, warning.lineno) == (__file__, function.__code__.co_firstlineno)


def test_the_remedies_work(form):
    def loop(x):
        return fori_loop(0, 2, lambda _, y: y + y.sum(1, keepdims=True), x)

    expected = (X + X.sum(1, keepdims=True)) + 5 * X.sum(1, keepdims=True)
    with jax.set_mesh(mesh_of(x=4)):
        x = jax.device_put(X, P("x"))
        mapped = jax.shard_map(loop, in_specs=P("x"), out_specs=P("x"))
        for function in (mapped, jax.sharding.explicit_axes(loop, in_sharding=P("x"))):
            found = jax.jit(function)(x)
            close(found, expected, 1e-5)
            assert found.addressable_shards[0].data.shape == (2, 4)
        assert jax.jit(lambda n: fori_loop(0, n, lambda _, y: 2 * y, 1))(3) == 8  # No array.


def test_an_automatic_axis_beside_an_explicit_one(form):
    mesh = jax.make_mesh((2, 4), ("a", "e"), (AxisType.Auto, AxisType.Explicit))
    with jax.set_mesh(mesh), pytest.warns(KernelWarning, match="automatic axes"):
        found = fori_loop(0, 1, lambda _, y: y - y.max(), jax.device_put(X, P("e", "a")))
    close(found, X - X.max())


@pytest.mark.parametrize("form", ["reference", "lnc2"], indirect=True)
def test_what_a_shard_map_in_the_body_leaves_open(form):
    sine = jax.shard_map(jnp.sin, mesh=mesh_of(x=4), in_specs=P("x"), out_specs=P("x"))

    def caught(step):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            result = jax.jit(lambda x, w: fori_loop(0, 2, lambda _, y: step(y, w), x))(X, X.T)
        close(result, step(step(X, X.T), X.T), 1e-5)
        return " ".join(str(each.message) for each in found)

    assert not caught(lambda y, w: sine(y) + w.T)
    assert "gathers float32[4,8] onto" in caught(lambda y, w: sine(y) + w.max())
    assert "cumsum needs all of dimension 0" in caught(lambda y, w: jnp.cumsum(sine(y), 0))


def test_the_gradient_of_a_loop_of_shard_maps_gathers_nothing(form):
    scaled = jax.shard_map(jnp.multiply, mesh=mesh_of(x=4), in_specs=P("x"), out_specs=P("x"))
    loss = lambda w, x: fori_loop(0, 2, lambda _, y: scaled(y, w), x).sum()  # noqa: E731
    close(jax.jit(jax.grad(loss))(X, X), 2 * X * X, 1e-5)  # A warning would be an error.
