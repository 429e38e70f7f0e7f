"""Derivatives and `vmap`, against JAX's own transforms of each op's meaning."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ring_support import (
    arguments_for,
    assert_close,
    assert_same,
    every_op,
    from_predecessor,
    in_every_mode,
    running_as,
    together,
    whole_numbers,
    without_min,
)
from support import mesh_of, per_rank

import jax_nki


def like(tree, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: whole_numbers(random, leaf.shape), tree)


def first_order(function, arguments):
    def both(arguments):
        results, tangents = jax.jvp(function, (arguments,), (like(arguments, 1),))
        return tangents, jax.vjp(function, arguments)[1](like(results, 2))

    return jax.jit(both)(arguments)


@in_every_mode
def test_tangents_and_cotangents_with_many_ties(mode):
    ops = every_op("x", 3)
    (ours, model), arguments = together(ops), arguments_for(ops, 3)
    with running_as(mode):
        found = first_order(per_rank(ours, mesh_of(x=3)), arguments)
        assert_close(found, first_order(model, arguments))


@pytest.mark.parametrize("n, check_vma", [(4, False), (1, True)])
def test_derivatives_without_varying_types_and_on_one_rank(n, check_vma):
    ops = every_op("x", n)
    (ours, model), arguments = together(ops), arguments_for(ops, n)
    with running_as("reference"):
        found = first_order(per_rank(ours, mesh_of(x=n), check_vma=check_vma), arguments)
        assert_close(found, first_order(model, arguments))


def steepness(function):
    """The squared length of the gradient of a function's sum of squares."""

    def squares(tree):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))

    return lambda x: squares(jax.grad(lambda x: squares(function(x)))(x))


@pytest.mark.parametrize(
    "mode, names",
    [
        ("reference", ["permute", "permute_reduce max", "reduce_scatter max", "all_reduce max"]),
        ("reference", ["all_gather", "all_gather_matmul", "matmul_reduce_scatter"]),
        ("lnc2", ["permute", "all_gather_matmul"]),
    ],
)
def test_forward_over_reverse_over_reverse(mode, names):
    ops = {name: every_op("x", 3)[name] for name in names}
    (ours, model), arguments = together(ops), arguments_for(ops, 3)

    def third_order(function):
        second = jax.grad(steepness(function))
        return jax.jit(lambda x: jax.jvp(second, (x,), (like(x, 1),)))(arguments)

    with running_as(mode):
        assert_close(third_order(per_rank(ours, mesh_of(x=3))), third_order(model))


def test_linear_transpose():
    ops = {name: op for name, op in every_op("x", 4).items() if name.endswith("add")}
    (ours, model), arguments = together(ops), arguments_for(ops, 4)
    with running_as("reference"):
        cotangents = like(jax.eval_shape(model, arguments), 1)
        found, expected = (
            jax.jit(jax.linear_transpose(function, arguments))(cotangents)
            for function in (per_rank(ours, mesh_of(x=4)), model)
        )
    assert_same(found, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_gradient_of_an_all_reduce_inside_shard_map_is_that_of_psum(check_vma):
    def gradient(reduce):
        inside = jax.grad(lambda x: (reduce(x, "x") ** 2).sum())
        return per_rank(inside, mesh_of(x=4), check_vma=check_vma)(jnp.arange(8.0).reshape(4, 2))

    assert_same(gradient(jax_nki.ring_all_reduce), gradient(jax.lax.psum))


def test_a_pullback_keeps_the_ring_of_its_forward_pass():
    x = jnp.arange(8.0)
    with running_as("lnc1"):
        _, pullback = jax.vjp(per_rank(lambda x: jax_nki.ring_permute(x, "x"), mesh_of(x=8)), x)
        expected = from_predecessor(x, hops=-1)
    assert_same(pullback(x), (expected,))


@in_every_mode
def test_a_ring_written_by_hand_under_scan_and_remat(mode):
    def weighted(x):
        @jax.checkpoint
        def step(carry, hops):
            here, total = carry
            weight = jax_nki.ring_source(hops, "x").astype(x.dtype)
            here, count = jax_nki.ring_permute((here, hops), "x")
            return (here, total + weight * carry[0] ** 2), count

        return jax.lax.scan(step, (x, 0 * x), jnp.arange(4))[0][1]

    x, ranks = jnp.arange(1.0, 5), jnp.arange(4.0)
    with running_as(mode):
        found = jax.value_and_grad(lambda x: per_rank(weighted, mesh_of(x=4))(x)[2])(x)
    assert_same(found, (ranks @ x**2, 2 * ranks * x))


def each_way_of_mapping(ops):
    """Every choice of mapped arguments, with the lanes last in each."""
    return {
        (name, mapped): op
        for name, op in ops.items()
        for mapped in itertools.product((True, False), repeat=len(op.shapes))
        if any(mapped)
    }


@in_every_mode
def test_vmap_makes_one_collective_for_all_its_lanes(mode):
    cases, random = each_way_of_mapping(without_min(every_op("x", 3))), np.random.default_rng(0)
    arguments = {
        key: [
            whole_numbers(random, (3, *shape, *[4] * is_mapped))
            for shape, is_mapped in zip(op.shapes, key[1], strict=True)
        ]
        for key, op in cases.items()
    }

    def mapped(side, arguments):
        return {
            key: jax.vmap(getattr(op, side), [-1 if each else None for each in key[1]], -1)(
                *arguments[key]
            )
            for key, op in cases.items()
        }

    ours = per_rank(functools.partial(mapped, "ours"), mesh_of(x=3))
    with running_as(mode):
        assert_same(ours(arguments), jax.jit(functools.partial(mapped, "model"))(arguments))
        assert str(jax.make_jaxpr(ours)(arguments)).count("ring=x:3") == len(cases)


@in_every_mode
def test_gradients_of_each_example_and_vmap_outside_shard_map(mode):
    ops = {name: op for name, op in every_op("x", 2).items() if "matmul" in name}
    (ours, model), arguments = together(ops), arguments_for(ops, 2, lead=(3,))

    def gradients(function):
        def loss(x):
            return sum((leaf**2).sum() for leaf in function(x).values())

        return jax.jit(jax.vmap(jax.grad(loss), 1))(arguments)

    with running_as(mode):
        assert_same(gradients(per_rank(ours, mesh_of(x=2))), gradients(model))


def test_vmap_with_no_lanes():
    ops = without_min(every_op("x", 2))
    (ours, model), arguments = together(ops), arguments_for(ops, 2, lead=(0,))
    with running_as("lnc1"):
        found = per_rank(jax.vmap(ours), mesh_of(x=2))(arguments)
        assert_same(found, jax.jit(jax.vmap(model, 1, 1))(arguments))


def test_a_vmap_axis_as_the_ring():
    ops = every_op("i", 5)
    (ours, model), arguments = together(ops), arguments_for(ops, 5)
    with running_as("lnc1"):
        lanes = jax.vmap(jax.jit(ours), axis_name="i")
        assert_same(jax.jit(lanes)(arguments), jax.jit(model)(arguments))
        assert_close(first_order(lanes, arguments), first_order(model, arguments))


def test_a_vmap_axis_with_unmapped_arguments_and_gradients_inside():
    def lane(x, shared):
        gradient = jax.grad(lambda x: jax_nki.ring_permute(x, "i") * x + reduce(x) ** 2)(x)
        return reduce(shared), jax_nki.ring_all_gather(shared, "i"), gradient

    def plain(x, shared):
        before = [(i, (i + 1) % 4) for i in range(4)]
        loss = lambda x: jax.lax.ppermute(x, "i", before) * x + jax.lax.psum(x, "i") ** 2  # noqa: E731
        return 4 * shared, jnp.full(4, shared), jax.grad(loss)(x)

    reduce, x = functools.partial(jax_nki.ring_all_reduce, axis_name="i"), jnp.arange(4.0)
    found, expected = (jax.vmap(f, (0, None), axis_name="i")(x, x[3]) for f in (lane, plain))
    assert_same(found, expected)


@pytest.mark.parametrize(
    "mode, axes", [("reference", ("x", "i")), ("lnc2", ("i", "x")), ("reference", ("i",))]
)
def test_a_ring_over_mesh_and_vmap_axes(mode, axes):
    # Arrays are [x, i, ...]; `as_rings` makes them [rings, ranks, ...].
    def as_rings(leaf):
        if axes == ("i",):
            return leaf
        return (leaf if axes[0] == "x" else leaf.swapaxes(0, 1)).reshape(1, 6, *leaf.shape[2:])

    ops = without_min(every_op(axes, 3 if axes == ("i",) else 6))
    (ours, model), arguments = together(ops), arguments_for(ops, 2, lead=(3,))
    run = per_rank(jax.vmap(ours, axis_name="i"), mesh_of(x=2))

    def values_and_gradient(function):
        def loss(x):
            results = function(x)
            return sum((leaf**2).sum() for leaf in results.values()), results

        return jax.jit(jax.grad(loss, has_aux=True))(arguments)

    with running_as(mode):
        found = values_and_gradient(lambda x: jax.tree.map(as_rings, run(x)))
        expected = values_and_gradient(lambda x: jax.vmap(model)(jax.tree.map(as_rings, x)))
    assert_close(found, expected)


def test_a_ring_over_two_vmap_axes():
    ops = without_min(every_op(("j", "i"), 6))
    (ours, model), arguments = together(ops), arguments_for(ops, 6)
    grid = jax.tree.map(lambda leaf: leaf.reshape(2, 3, *leaf.shape[1:]), arguments)
    nested = jax.vmap(jax.vmap(ours, axis_name="j"), 1, 1, axis_name="i")
    with running_as("reference"):
        found = jax.tree.map(lambda leaf: leaf.reshape(6, *leaf.shape[2:]), jax.jit(nested)(grid))
        assert_same(found, jax.jit(model)(arguments))
