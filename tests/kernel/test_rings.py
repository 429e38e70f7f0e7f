"""Hand-written ring kernels under `shard_map`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import marked_line, mesh_of, per_rank, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki import KernelError, replica_groups
from jax_nki.kernels.ring_tile_sum import ring_tile_sum

NAMES = (f"buffer_{i}" for i in itertools.count())


def staged(x):
    buffer = nl.ndarray(x.shape, x.dtype, nl.private_hbm, next(NAMES))
    nisa.dma_copy(buffer, x)
    return buffer


@jax_nki.kernel
def step(a, b, groups, op=nl.add):
    received = nl.ndarray(a.shape, a.dtype, nl.private_hbm, "received")
    ncc.collective_permute_implicit_reduce(  # here
        [[staged(a)]], [[staged(b)]], [[received]], ncc.ReplicaGroup(groups), op
    )
    return returned(received)


def ranks(n):
    return np.arange(n, dtype=np.float32).reshape(n, 1, 1)


def step_over(axis, op=nl.add):
    return lambda a, b: step(a, b, replica_groups(axis), op)


@pytest.mark.parametrize("check_vma", [True, False])
def test_one_step_on_four_ranks(check_vma):
    run = per_rank(step_over("x"), mesh_of(x=4), check_vma=check_vma)
    assert run(ranks(4), 10 * ranks(4)).ravel().tolist() == [33, 0, 11, 22]


@pytest.mark.parametrize("op, plain", [(nl.minimum, np.minimum), (nl.maximum, np.maximum)])
@pytest.mark.parametrize("n", [1, 3])
def test_other_operators_and_a_ring_of_one(op, plain, n):
    a, b = np.random.default_rng(n).normal(size=(2, n, 5, 7)).astype(np.float32)
    found = per_rank(step_over("x", op), mesh_of(x=n))(a, b)
    np.testing.assert_array_equal(found, np.roll(plain(a, b), 1, 0))


@pytest.mark.parametrize(
    "axis, expected",
    [
        ("y", [3, 0, 1, 2, 7, 4, 5, 6]),
        ("x", [4, 5, 6, 7, 0, 1, 2, 3]),
        (("x", "y"), [7, 0, 1, 2, 3, 4, 5, 6]),
        (("y", "x"), [7, 4, 5, 6, 0, 1, 2, 3]),
    ],
)
def test_a_ring_stays_on_its_axes(axis, expected):
    found = per_rank(step_over(axis), mesh_of(x=2, y=4))(ranks(8), 0 * ranks(8))
    assert found.ravel().tolist() == expected


def test_eager_shard_map_and_a_partly_manual_mesh():
    a, spec = ranks(4).reshape(4, 1), jax.P("y")
    specs = {"in_specs": spec, "out_specs": spec}
    eager = jax.shard_map(step_over("y"), mesh=mesh_of(y=4), **specs)
    partly = jax.shard_map(step_over("y"), mesh=mesh_of(y=4, x=2), axis_names={"y"}, **specs)
    for run in (eager, jax.jit(partly)):
        assert run(a, 10 * a).ravel().tolist() == [33, 0, 11, 22]


def test_results_vary_along_the_rings_axis_and_the_operands_only():
    mesh, one = mesh_of(x=2, y=4), jnp.ones((1, 1))

    def sharded(out_spec):
        return jax.shard_map(step_over("y"), mesh=mesh, in_specs=jax.P(), out_specs=out_spec)

    assert jax.jit(sharded(jax.P("y")))(one, one).ravel().tolist() == [2] * 4
    with pytest.raises(ValueError, match="out_specs"):
        jax.jit(sharded(jax.P("x")))(one, one)


def test_vmap_scan_and_two_independent_rings():
    def both(a):
        hop = step_over("y")
        stacked = jax.vmap(hop, (0, None))(jnp.stack([a, 2 * a]), a)
        twice = jax.lax.scan(lambda c, _: (hop(c, 0 * c), None), a, length=2)[0]
        return stacked, twice, step_over("x")(a, a)

    a = ranks(8)
    stacked, twice, across = per_rank(both, mesh_of(x=2, y=4))(a)
    grid = a.reshape(2, 4)
    np.testing.assert_array_equal(stacked.reshape(8, 2), np.outer(np.roll(grid, 1, 1), [2, 3]))
    np.testing.assert_array_equal(twice.reshape(2, 4), np.roll(grid, 2, 1))
    np.testing.assert_array_equal(across.reshape(2, 4), 2 * np.roll(grid, 1, 0))


@jax_nki.kernel
def trace_ring(x, groups):
    """For two channels and each hop count: whose data is here, and whom the query names."""
    group, n = ncc.ReplicaGroup(groups), len(groups[0])
    here = [staged(x), staged(x)]
    data, named = nl.ndarray((1, 2, n), x.dtype), nl.ndarray((1, 2, n), nl.int32)
    query = ncc.collective_permute_implicit_current_processing_rank_id
    for hops in range(n):
        for channel in (0, 1):
            nisa.dma_copy(data[:, channel, hops], here[channel])
            nisa.register_store(named[:, channel, hops], query(hops, group, channel))
        there = [nl.empty_like(each, name=next(NAMES)) for each in here]
        ncc.collective_permute_implicit([[t] for t in here], [[t] for t in there], group, [0, 1])
        here = there
    rank = nl.ndarray((1, 1), nl.int32)
    nisa.register_store(rank, ncc.rank_id())
    return returned(data), returned(named), returned(rank)


def test_the_rank_query_follows_each_channels_shuffled_ring():
    run = per_rank(lambda x: trace_ring(x, replica_groups("y")), mesh_of(x=2, y=4))
    orders = set()
    for seed in range(3):
        with jax_nki.simulate(ring_seed=seed):
            data, named, rank = map(np.asarray, run(ranks(8)))
        assert rank.ravel().tolist() == list(range(8))
        np.testing.assert_array_equal(data, named + 4 * (np.arange(8) // 4).reshape(8, 1, 1, 1))
        assert (np.sort(named) == np.arange(4)).all()
        orders |= {tuple(named[0, 0, channel]) for channel in (0, 1)}
    assert len(orders) > 2


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("seed", [None, 1])
def test_run_time_trip_counts_then_a_ring(lnc, seed):
    random = np.random.default_rng(0)
    tiles = random.integers(-9, 9, (8, 5, 3, 4)).astype(np.float32)
    counts = random.integers(0, 6, (8, 1, 1)).astype(np.int32)
    kernel = jax_nki.kernel(ring_tile_sum, lnc=lnc)
    run = per_rank(lambda t, n: kernel(t, n, replica_groups("y")), mesh_of(x=2, y=4))
    with jax_nki.simulate(ring_seed=seed):
        found = run(tiles, counts)
    own = np.stack([t[:n].sum(0) for t, n in zip(tiles, counts.ravel(), strict=True)])
    np.testing.assert_array_equal(found, own.reshape(2, 4, 3, 4).sum(1).repeat(4, 0))


@pytest.mark.filterwarnings("ignore:.*ring inside a dynamic loop")
def test_a_ring_inside_a_dynamic_loop_whose_count_differs_between_groups():
    @jax_nki.kernel
    def rotate(x, hops, groups):
        here, there = staged(x), staged(x)
        for _ in nl.dynamic_range(nisa.scalar_load(nl.load(hops))):
            ncc.collective_permute_implicit([[here]], [[there]], ncc.ReplicaGroup(groups))
            nisa.dma_copy(here, there)
        return returned(here)

    hops = np.repeat([1, 3], 4).astype(np.int32).reshape(8, 1, 1)
    run = per_rank(lambda x, n: rotate(x, n, replica_groups("y")), mesh_of(x=2, y=4))
    assert run(ranks(8), hops).ravel().tolist() == [3, 0, 1, 2, 5, 6, 7, 4]


def permute_reduce(x, changes):
    a, b, c = (staged(x) for _ in range(3))
    arguments = {
        "srcs0_by_channel": [[a]],
        "srcs1_by_channel": [[b]],
        "dsts_by_channel": [[c]],
        "replica_group": ncc.ReplicaGroup([[0, 1], [2, 3]]),
        "op": nl.add,
    }
    ncc.collective_permute_implicit_reduce(**arguments | changes(a))
    return returned(c)


def channels(count, groups):
    def changes(a):
        names = ("srcs0_by_channel", "srcs1_by_channel", "dsts_by_channel")
        lists = {name: [[staged(a)] for _ in range(count)] for name in names}
        return lists | {"channel_ids": range(count), "replica_group": ncc.ReplicaGroup(groups)}

    return changes


@pytest.mark.parametrize(
    "changes, words",
    [
        (lambda a: {"op": nl.multiply}, "op must be one of nl.add, nl.maximum, nl.minimum"),
        (lambda a: {"srcs0_by_channel": [[a, a]]}, r"srcs0_by_channel\[0\] has 2 tensors"),
        (lambda a: {"srcs1_by_channel": [a]}, "srcs1_by_channel must be a list, each entry a list"),
        (lambda a: {"channel_ids": [1]}, r"channel_ids is \[1\]"),
        (lambda a: {"channel_ids": [0, 1]}, "has 1 channel"),
        (lambda a: {"dsts_by_channel": [[staged(a[:1])]]}, "same number of elements"),
        (lambda a: {"dsts_by_channel": [[nl.load(a)]]}, "mix sbuf and HBM"),
        (lambda a: {"replica_group": ncc.ReplicaGroup([[0, 1], [1, 2]])}, "must be disjoint"),
        (lambda a: {"replica_group": ncc.ReplicaGroup([[0, 1]])}, "each of the mesh's 4 ranks"),
        (channels(3, [[0, 1], [2, 3]]), "3 channels, but a group of 2 ranks has at most 2"),
        (channels(5, [range(128)]), "5 channels, but a group of 128 ranks has at most 4"),
    ],
)
def test_each_broken_rule_is_refused_by_name(changes, words):
    run = per_rank(lambda x: jax_nki.kernel(permute_reduce)(x, changes), mesh_of(x=4))
    with pytest.raises(KernelError, match=words):
        run(np.zeros((4, 2, 2), np.float32))


def test_a_whole_node_has_four_channels():
    mesh = jax.sharding.AbstractMesh((64,), ("x",), (jax.sharding.AxisType.Auto,))
    kernel = jax_nki.kernel(permute_reduce, lnc=2)
    run = per_rank(lambda x: kernel(x, channels(4, replica_groups("x"))), mesh)
    assert jax.eval_shape(run, np.zeros((64, 2, 2), np.float32)).shape == (64, 2, 2)


def test_outside_shard_map():
    with pytest.raises(KernelError, match=r"call it inside jax.shard_map") as caught:
        step(ranks(1)[0], ranks(1)[0], ((0, 1),))
    assert str(caught.value.location) == marked_line(step)
    with pytest.raises(ValueError, match=r"axis_name is 'x'.* inside jax.shard_map"):
        replica_groups("x")
