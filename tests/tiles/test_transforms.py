"""The tile ops under `vmap`, differentiation and `shard_map`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support import mesh_of
from tiles import oracle
from tiles.oracle import INT32_MAX, INT32_MIN, assert_same, numbered

import jax_nki
from jax_nki import load_tile, store_tile

XS, TILES = numbered((4, 5, 6)), -numbered((4, 3, 4))
STARTS = np.array([[3, -1], [2, 1], [INT32_MIN, 0], [-1, 4]], np.int32)
BOUNDS = np.array([[4, INT32_MAX], [5, 3], [2, 2], [9, 5]], np.int32)
SHAPE = (3, 4)


def both(x, tile, start, bounds):
    return load_tile(x, start, SHAPE, bounds=bounds), store_tile(x, tile, start, bounds=bounds)


def both_in_numpy(x, tile, start, bounds):
    return oracle.load(x, start, SHAPE, bounds), oracle.store(x, tile, start, bounds)


def looped(fun, axes):
    """`jax.vmap`, as a Python loop."""

    def each(*args):
        size = next(
            arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None
        )
        results = [
            fun(
                *(
                    a if axis is None else a.take(i, axis)
                    for a, axis in zip(args, axes, strict=True)
                )
            )
            for i in range(size)
        ]
        return jax.tree.map(lambda *parts: np.stack(parts), *results)

    return each


def batches(axes):
    arrays = XS, TILES, STARTS, BOUNDS
    return [
        array[0] if axis is None else np.moveaxis(array, 0, axis)
        for array, axis in zip(arrays, axes, strict=True)
    ]


def pullback_in_numpy(x, tile, start, bounds, loaded, stored):
    """The cotangents of `x` and `tile`, from those of `both`'s results."""
    from_load = oracle.store(np.zeros_like(x), loaded, start, bounds)
    from_store = oracle.store(stored, np.zeros_like(tile), start, bounds)
    return from_load + from_store, oracle.load(stored, start, SHAPE, bounds)


def test_vmap_over_any_arguments(form):
    choices = list(itertools.product([None, 2], [None, 1], [None, 0], [None, 1]))[1:]
    run = jax.jit(lambda: [jax.vmap(both, axes)(*batches(axes)) for axes in choices])
    for axes, actual in zip(choices, run(), strict=True):
        jax.tree.map(assert_same, actual, looped(both_in_numpy, axes)(*batches(axes)))


def test_nested_vmaps(form):
    data, indices, everything = (0, 0, None, None), (None, None, 0, 0), (0, 0, 0, 0)
    arrays = XS[:3], TILES[:3], STARTS[:2], BOUNDS[:2]
    square = [array.reshape(2, 2, *array.shape[1:]) for array in batches(everything)]
    for outer, inner, args in (
        (data, indices, arrays),
        (indices, data, arrays),
        (everything, everything, square),
    ):
        actual = jax.jit(jax.vmap(jax.vmap(both, inner), outer))(*args)
        jax.tree.map(assert_same, actual, looped(looped(both_in_numpy, inner), outer)(*args))


def test_vmap_of_nothing_of_scalars_and_of_the_fill(form):
    loaded, stored = jax.vmap(both)(XS[:0], TILES[:0], STARTS[:0], BOUNDS[:0])
    assert (loaded.shape, stored.shape) == ((0, 3, 4), (0, 5, 6))
    assert_same(jax.vmap(lambda x: load_tile(x, (), ()))(XS[0, 0]), XS[0, 0])
    filled = jax.vmap(lambda fill: load_tile(XS[0, 0], 5, 2, fill=fill))(jnp.array([7.0, 8.0]))
    assert filled.tolist() == [[6, 7], [6, 8]]


def test_load_and_store_are_each_others_transposes(form):
    x, tile, start, bounds = batches([None] * 4)
    zeros = np.zeros_like(x)
    load_t = jax.linear_transpose(lambda x: load_tile(x, start, SHAPE, bounds=bounds), x)
    assert_same(load_t(tile)[0], oracle.store(zeros, tile, start, bounds))
    store_t = jax.linear_transpose(lambda tile: store_tile(zeros, tile, start, bounds=bounds), tile)
    assert_same(store_t(x)[0], oracle.load(x, start, SHAPE, bounds))
    assert "store_tile" in str(jax.make_jaxpr(load_t)(tile))
    assert "load_tile" in str(jax.make_jaxpr(store_t)(x))


def test_tangents_ignore_the_fill(form):
    x, tile, start, bounds = batches([None] * 4)

    def fun(x, tile):
        return load_tile(x, start, SHAPE, fill=-np.inf), store_tile(x, tile, start, bounds=bounds)

    _, (loaded, stored) = jax.jvp(fun, (x, tile), (XS[1], TILES[1]))
    assert_same(loaded, oracle.load(XS[1], start, SHAPE))
    assert_same(stored, oracle.store(XS[1], TILES[1], start, bounds))


def test_a_traced_fill_has_a_gradient(form):
    total = jax.grad(lambda x, fill: load_tile(x, 3, 5, fill=fill).sum(), (0, 1))
    x_grad, fill_grad = total(numbered((5,)), 2.0)
    assert (x_grad.tolist(), fill_grad) == ([0, 0, 0, 1, 1], 3)


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (None, None, 0, 0), (0, None, None, None)], ids=str)
def test_gradients_of_a_vmap_and_a_vmap_of_gradients(form, axes):
    args, cotangents = batches(axes), (TILES * 2, XS * 3)

    def pullback(fun):
        return lambda x, tile, start, bounds, *cotangents: jax.vjp(
            lambda x, tile: fun(x, tile, start, bounds), x, tile
        )[1](cotangents)

    each = looped(pullback_in_numpy, (*axes, 0, 0))(*args, *cotangents)
    jax.tree.map(
        assert_same, jax.jit(jax.vmap(pullback(both), (*axes, 0, 0)))(*args, *cotangents), each
    )
    summed = [g.sum(0) if axis is None else g for g, axis in zip(each, axes, strict=False)]
    actual = jax.jit(pullback(jax.vmap(both, axes)))(*args, *cotangents)
    jax.tree.map(np.testing.assert_array_equal, list(actual), summed)


def test_derivatives_of_any_order_through_overlapping_tiles(form):
    x, starts = numbered((6,)), np.array([-1, 1, 2, 4])
    uses = sum(oracle.store(np.zeros(6), np.ones(3), [at]) for at in starts)

    def total(x):
        cubed = store_tile(x, load_tile(x, 1, 9) ** 3, 1)  # All but the first element.
        return (jax.vmap(lambda at: load_tile(cubed, at, 3))(starts) ** 2).sum()

    first = np.arange(6) == 0
    second = uses * np.where(first, 2, 30 * x**4)
    np.testing.assert_array_equal(jax.jit(jax.hessian(total))(x), np.diag(second))
    np.testing.assert_array_equal(jax.jit(jax.jacrev(jax.grad(total)))(x), np.diag(second))
    third = jax.grad(
        lambda x: jax.grad(lambda x: jax.grad(jax.checkpoint(total))(x).sum())(x).sum()
    )
    np.testing.assert_array_equal(jax.jit(third)(x), uses * np.where(first, 0, 120 * x**3))


def test_nan_cotangents_out_of_bounds_are_dropped(form):
    starts, cotangent = np.array([2, 3]), np.array([[1, 2, np.nan], [4, np.nan, np.nan]], "float32")
    tiles = jax.vmap(lambda x, at: load_tile(x, at, 3, bounds=4), (None, 0))
    _, pullback = jax.vjp(lambda x: tiles(x, starts), numbered((6,)))
    assert pullback(cotangent)[0].tolist() == [0, 0, 1, 6, 0, 0]


def test_a_pullback_keeps_the_mode_it_was_made_in():
    with jax_nki.simulate():
        _, pullback = jax.vjp(lambda x: load_tile(x, 2, 3), numbered((4,)))
    assert "custom_call" in jax.jit(pullback).lower(numbered((3,))).as_text()


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [(None, None, 0, None), (0, None, None, None)], ids=str)
def test_shard_map_sums_the_gradients_of_replicated_operands(form, axes, check_vma):
    def on_rank(*blocks):
        own = (
            block if axis is None else block[0] for block, axis in zip(blocks, axes, strict=True)
        )
        return jax.tree.map(lambda result: result[None], both(*own))

    specs = tuple(jax.P() if axis is None else jax.P("i") for axis in axes)
    mapped = jax.shard_map(
        on_rank, mesh=mesh_of(i=4), in_specs=specs, out_specs=jax.P("i"), check_vma=check_vma
    )
    args, cotangents = batches(axes), (TILES * 2, XS * 3)

    @jax.jit
    def run(x, tile, *indices):
        results, pullback = jax.vjp(lambda x, tile: mapped(x, tile, *indices), x, tile)
        return results, list(pullback(cotangents))

    results, gradients = run(*args)
    jax.tree.map(assert_same, results, looped(both_in_numpy, axes)(*args))
    each = looped(pullback_in_numpy, (*axes, 0, 0))(*args, *cotangents)
    summed = [g.sum(0) if axis is None else g for g, axis in zip(each, axes, strict=False)]
    jax.tree.map(np.testing.assert_array_equal, gradients, summed)


def test_a_vmap_and_its_gradient_inside_shard_map(form):
    def on_rank(x):
        starts = 2 * jax.lax.axis_index("i") + jnp.arange(2)
        return jax.lax.psum(jax.vmap(lambda at: load_tile(x, at, 2))(starts).sum(), "i")

    total = jax.shard_map(on_rank, mesh=mesh_of(i=2), in_specs=jax.P(), out_specs=jax.P())
    value, gradient = jax.jit(jax.value_and_grad(total))(numbered((4,)))
    assert (value, gradient.tolist()) == (19, [1, 2, 2, 2])


def test_a_tile_at_a_varying_start_is_not_replicated():
    def on_rank(x):
        return load_tile(x, jax.lax.axis_index("i"), 2)

    with pytest.raises(ValueError, match="replicat"):
        jax.shard_map(on_rank, mesh=mesh_of(i=2), in_specs=jax.P(), out_specs=jax.P())(XS[0, 0])


def test_explicit_meshes_are_never_gathered_silently(form):
    mesh = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Explicit,))
    split, whole = (jax.device_put(XS[0, 0], NamedSharding(mesh, s)) for s in (jax.P("i"), jax.P()))
    with pytest.raises(ValueError, match=r"load_tile: .* is sharded"):
        load_tile(split, 1, 2)
    with pytest.raises(ValueError, match=r"store_tile: .* is sharded"):
        jax.jit(store_tile)(whole, split, 1)
    total = jax.jit(jax.grad(lambda x: load_tile(store_tile(x, x[:2], 5), 4, 3).sum()))
    with jax.set_mesh(mesh):
        assert total(whole).tolist() == [1, 0, 0, 0, 1, 0]
    assert load_tile(whole, 5, 2).tolist() == [6, 0]
