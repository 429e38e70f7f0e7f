"""The ring collectives' results, as references and as simulated kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ring_support import (
    FLOATS,
    arguments_for,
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
from jax_nki import (
    ring_all_gather,
    ring_all_reduce,
    ring_permute,
    ring_permute_reduce,
    ring_reduce_scatter,
    ring_source,
)

REDUCE = {"add": np.add, "min": np.minimum, "max": np.maximum}


@in_every_mode
def test_one_step_of_a_reduction_and_its_gradient(mode):
    step = per_rank(lambda a, b: ring_permute_reduce(a, b, "x"), mesh_of(x=4))
    a = jnp.arange(4.0)
    with running_as(mode, ring_seed=None):
        found, pullback = jax.vjp(step, a, 10 * a)
        assert found.tolist() == [33, 0, 11, 22]
        assert [each.tolist() for each in pullback(a + 1)] == [[2, 3, 4, 1]] * 2


@in_every_mode
def test_a_reduce_scatter_in_any_ring_order(mode):
    scatter = per_rank(lambda x: ring_reduce_scatter(x, "x"), mesh_of(x=4))
    for seed in (None, 0, 1, 2):
        with running_as(mode, ring_seed=seed):
            assert scatter(np.add.outer(10.0 * np.arange(4), range(4))).tolist() == [60, 64, 68, 72]


@in_every_mode
def test_an_all_reduce_stays_on_its_axis_and_is_typed_as_replicated(mode):
    x, mesh = jnp.arange(8.0).reshape(2, 4), mesh_of(x=2, y=4)

    def total(out_specs):
        reduce = functools.partial(ring_all_reduce, axis_name="y")
        return jax.jit(jax.shard_map(reduce, mesh=mesh, in_specs=jax.P("x", "y"), **out_specs))(x)

    with running_as(mode):
        assert total({"out_specs": jax.P("x", "y")}).tolist() == [[6] * 4, [22] * 4]
        assert total({"out_specs": jax.P("x")}).tolist() == [[6], [22]]
        with pytest.raises(ValueError, match="out_specs"):
            total({"out_specs": jax.P()})


@pytest.mark.parametrize(
    "op", [ring_permute, ring_all_gather, lambda x, axis: ring_source(1, axis)]
)
def test_other_results_are_typed_as_varying(op):
    run = jax.shard_map(
        lambda x: op(x, "x"), mesh=mesh_of(x=4), in_specs=jax.P(), out_specs=jax.P()
    )
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(run, jnp.ones(2))


@in_every_mode
def test_two_independent_rings_in_one_jit_and_eagerly(mode):
    def both(a):
        return ring_permute(a, "y"), ring_all_reduce(a, "x") + a, ring_source(1, "y")[None, None]

    spec, a = jax.P("x", "y"), np.arange(8, dtype=np.float32).reshape(2, 4)
    eager = jax.shard_map(both, mesh=mesh_of(x=2, y=4), in_specs=spec, out_specs=spec)
    with running_as(mode):
        sources = from_predecessor(np.arange(4, dtype=np.int32))
        expected = a[:, sources], a.sum(0) + a, np.stack([sources] * 2)
        assert_same(eager(a), expected)
        assert_same(jax.jit(eager)(a), expected)


@in_every_mode
def test_a_pytree_of_any_dtypes_comes_from_one_rank(mode):
    random = np.random.default_rng(0)
    tree = {
        "k": random.normal(size=(8, 3, 5)).astype(jnp.bfloat16),
        "v": random.normal(size=(8, 301)).astype(np.float32),
        "large": random.integers(-(2**31), 2**31, (8, 2), np.int32),
        "others": [
            whole_numbers(random, (8, 3), dtype)
            for dtype in (bool, np.int8, np.uint16, jnp.float8_e4m3fn, jnp.int4)
        ],
        "scalar": np.arange(8, dtype=np.float16),
        "empty": (np.zeros((8, 0, 2), np.float32), None),
    }

    def hop(tree):
        pair = tree["k"], -tree["k"]
        return ring_permute(tree, "x"), ring_permute(pair, "x"), ring_source(1, "x")

    with running_as(mode):
        moved, (k, v), sources = jax.device_get(per_rank(hop, mesh_of(x=8))(tree))
        assert_same(sources, from_predecessor(np.arange(8, dtype=np.int32)))
    assert sources.tolist() != [7, 0, 1, 2, 3, 4, 5, 6]
    assert_same(moved, jax.tree.map(lambda leaf: leaf[sources], tree))
    assert_same((k, v), (tree["k"][sources], -tree["k"][sources]))


@in_every_mode
def test_each_channel_has_its_own_order(mode):
    x = np.arange(24, dtype=np.float32).reshape(8, 3)

    def hops(x):
        pair = [x, {"a": x[:1], "b": x.astype(jnp.int32)}]
        return (
            ring_permute(pair, "x", by_channel=True),
            ring_permute_reduce(pair, pair, "x", by_channel=True),
            ring_permute([(), x], "x", by_channel=True)[1],
            jax.grad(lambda y: ring_permute([x, y], "x", by_channel=True)[1] @ x)(x),
        )

    with running_as(mode):
        moved, doubled, second_alone, returned = per_rank(hops, mesh_of(x=8))(x)
        first, second = from_predecessor(x, 0), from_predecessor(x, 1)
        assert_same(returned, from_predecessor(x, 1, hops=-1))
    assert (first != second).any()
    expected = [first, {"a": second[:, :1], "b": second.astype(np.int32)}]
    assert_same((moved, second_alone), (expected, second))
    assert_same(doubled, jax.tree.map(lambda leaf: 2 * leaf, expected))


@in_every_mode
def test_ring_source_for_any_count_of_hops(mode):
    counts = np.array([0, 1, 2, 3, 7, -1], np.int32)

    def sources(traced):
        static = [ring_source(int(count), "x", channel=1) for count in counts]
        return jnp.stack(static), ring_source(traced, "x", channel=1)

    with running_as(mode):
        found = per_rank(sources, mesh_of(x=3))(np.stack([counts] * 3))
        ranks = np.arange(3, dtype=np.int32)
        expected = np.stack([from_predecessor(ranks, 1, count) for count in counts], 1)
    assert_same(found, (expected, expected))


@in_every_mode
@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_every_op_on_rings_of_each_size(mode, n):
    ops = every_op("x", n)
    (ours, model), arguments = together(ops), arguments_for(ops, n, seed=n)
    with running_as(mode):
        assert_same(per_rank(ours, mesh_of(x=n))(arguments), jax.jit(model)(arguments))


@in_every_mode
@pytest.mark.parametrize("axis, check_vma", [("x", False), (("z", "x"), True)])
def test_some_axes_of_a_larger_mesh(mode, axis, check_vma):
    mesh = mesh_of(x=2, y=2, z=2)
    # Rows are groups, each in the order of its axis index.
    cube = np.arange(8).reshape(2, 2, 2)
    groups = cube.reshape(2, 4).T if axis == "x" else cube.transpose(1, 2, 0).reshape(2, 4)
    ops = without_min(every_op(axis, groups.shape[1]))
    (ours, model), arguments = together(ops), arguments_for(ops, 8)
    with running_as(mode):
        found = jax.device_get(per_rank(ours, mesh, check_vma=check_vma)(arguments))
        grouped = functools.partial(jax.tree.map, lambda leaf: leaf[groups])
        assert_same(grouped(found), jax.jit(jax.vmap(model))(grouped(arguments)))


@in_every_mode
def test_a_mesh_with_an_automatic_axis_too(mode):
    def body(x):
        return ring_permute(x, "y"), ring_all_reduce(x, "y") + x

    x, spec = np.arange(8, dtype=np.float32).reshape(4, 2), jax.P("y")
    mesh = mesh_of(y=4, x=2)
    run = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"y"})
    with running_as(mode), pytest.warns(jax_nki.KernelWarning, match="automatic axes"):
        assert_same(jax.jit(run)(x), (from_predecessor(x), x.sum(0) + x))


def _random_case(random, n):
    """An op with random options, the same from `lax`, and an argument."""
    dtype = (*FLOATS, np.int32, np.int8)[random.integers(5)]
    shape = random.choice([0, 1, 1, 2, 3, 5, 130], random.integers(4)).tolist()
    shape = shape if np.prod(shape) < 10_000 else shape[:1]
    tiled, channels = bool(shape and random.integers(2)), int(random.integers(1, 3))
    dim = int(random.integers(len(shape) + (not tiled)))
    match random.integers(3):
        case 0:
            options = {"axis": dim, "tiled": tiled}
            ours, plain = ring_all_gather, lax.all_gather
        case 1:
            options = {"scatter_dimension": dim, "tiled": tiled}
            ours, plain = ring_reduce_scatter, lax.psum_scatter
            shape[dim : dim + tiled] = [n * shape[dim] if tiled else n]
        case _:
            options, op = {}, ("add", "min", "max")[random.integers(3)]
            ours = functools.partial(ring_all_reduce, op=op)
            plain = {"add": lax.psum, "min": lax.pmin, "max": lax.pmax}[op]
    ours = functools.partial(ours, axis_name="x", channels=channels, **options)
    plain = functools.partial(plain, axis_name="x", **options)
    x = whole_numbers(random, (n, *shape), dtype, most=9)
    return ours, plain, x


@in_every_mode
@pytest.mark.parametrize("n", [2, 3])
def test_random_shapes_dtypes_and_options_match_lax(mode, n):
    random = np.random.default_rng([n, len(mode), ord(mode[-1])])
    cases = [_random_case(random, n) for _ in range(16)]
    with running_as(mode, ring_seed=int(random.integers(100))):
        run = per_rank(
            lambda xs: [f(x) for (f, _, _), x in zip(cases, xs, strict=True)], mesh_of(x=n)
        )
        found = run([x for _, _, x in cases])
    plain = jax.vmap(
        lambda xs: [f(x) for (_, f, _), x in zip(cases, xs, strict=True)], axis_name="x"
    )
    assert_same(found, jax.jit(plain)([x for _, _, x in cases]))


@in_every_mode
def test_arrays_of_many_tiles(mode):
    x = whole_numbers(np.random.default_rng(0), (3, 3, 600_011), np.float16)
    run = per_rank(lambda x: ring_all_reduce(x, "x", op="max"), mesh_of(x=3))
    with running_as(mode):
        assert (np.asarray(run(x)) == x.max(0)).all()


@in_every_mode
def test_empty_arrays(mode):
    def ops(x):
        return (
            ring_permute(x, "x"),
            ring_permute_reduce(x, x, "x"),
            ring_all_gather(x, "x"),
            ring_reduce_scatter(x, "x", tiled=True),
            ring_all_reduce(x, "x"),
            jax_nki.all_gather_matmul(x, jnp.ones((3, 4)), "x"),
            jax_nki.all_gather_matmul(x.T, x, "x"),
            jax_nki.matmul_reduce_scatter(jnp.ones((4, 0)), x, "x"),
            ring_permute({}, "x"),
        )

    shapes = (0, 3), (0, 3), (2, 0, 3), (0, 3), (0, 3), (0, 4), (6, 3), (2, 3)
    with running_as(mode):
        found = per_rank(ops, mesh_of(x=2))(np.ones((2, 0, 3), np.float32))
    assert_same(found, (*(np.zeros((2, *shape), np.float32) for shape in shapes), {}))


@pytest.mark.parametrize(
    "mode, collectives",
    [("reference", "nki"), ("reference", "xla"), ("lnc1", "nki"), ("lnc2", "nki")],
)
def test_integers_are_exact_and_wrap(mode, collectives):
    random = np.random.default_rng(0)
    cases = {
        (op, dtype): random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 3, 5), dtype)
        for op, dtype in [("add", "int32"), ("min", "int32"), ("max", "uint32"), ("add", "int8")]
    }

    def reductions(cases):
        return {
            (op, dtype): (
                ring_reduce_scatter(x, "x", op=op),
                ring_all_reduce(x, "x", op=op),
                ring_permute_reduce(x[0], x[1], "x", op=op),
            )
            for (op, dtype), x in cases.items()
        }

    with running_as(mode, collectives=collectives):
        found = per_rank(reductions, mesh_of(x=3))(cases)
        for (op, dtype), x in cases.items():
            total = REDUCE[op].reduce(x, dtype=dtype)
            step = from_predecessor(REDUCE[op](x[:, 0], x[:, 1]))
            assert_same(found[op, dtype], (total, np.stack([total] * 3), step))


@in_every_mode
def test_booleans_are_counted_or_compared(mode):
    x = np.array([[1, 0, 0], [1, 1, 0]], bool)
    run = per_rank(lambda x: [ring_all_reduce(x, "x", op=op) for op in REDUCE], mesh_of(x=2))
    with running_as(mode):
        found = [np.asarray(each)[1] for each in run(x)]
    assert_same(found, [np.array([2, 1, 0], np.int32), x.all(0), x.any(0)])


@in_every_mode
def test_narrow_floats_are_summed_in_float32(mode):
    # In its own dtype, adding 1 to the large value would leave it unchanged.
    large = {jnp.bfloat16: 256, np.float16: 2048}
    xs = [(np.eye(7) * (value - 1) + 1).astype(dtype) for dtype, value in large.items()]

    def sums(x):
        product = jax_nki.matmul_reduce_scatter(x[:, None], jnp.ones((1, 1), x.dtype), "x")
        return ring_reduce_scatter(x, "x"), ring_all_reduce(x, "x"), product

    with running_as(mode):
        found = per_rank(lambda xs: [sums(x) for x in xs], mesh_of(x=7))(xs)
    for results, (dtype, value) in zip(found, large.items(), strict=True):
        for result in results:
            assert_same(result, np.full(result.shape, value + 6, dtype))


@in_every_mode
def test_an_all_reduce_gives_every_rank_the_same_bits(mode):
    x = np.random.default_rng(0).normal(size=(8, 99)).astype(np.float32)
    with running_as(mode):
        found = np.asarray(per_rank(lambda x: ring_all_reduce(x, "x", channels=2), mesh_of(x=8))(x))
    assert (found == found[0]).all()
    np.testing.assert_allclose(found[0], x.sum(0, np.float64), rtol=0, atol=2e-6)


@in_every_mode
def test_a_nan_on_any_rank_reaches_a_minimum_or_maximum(mode):
    x = np.where(np.eye(3, 6), np.nan, np.arange(3)[:, None]).astype(np.float32)

    def extrema(x):
        scattered = [ring_reduce_scatter(x, "x", op=op, tiled=True) for op in ("min", "max")]
        return scattered + [ring_all_reduce(x, "x", op=op) for op in ("min", "max")]

    with running_as(mode):
        found = [np.ravel(each) for each in per_rank(extrema, mesh_of(x=3))(x)]
    assert_same(found, [x.min(0), x.max(0), np.tile(x.min(0), 3), np.tile(x.max(0), 3)])
