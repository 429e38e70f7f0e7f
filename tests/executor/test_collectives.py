"""How the executor and XLA carry out transfers, between ranks and between cores."""

import jax
import numpy as np
import pytest
from on_chip import integers
from support import mesh_of, per_rank, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends import cpu
from jax_nki.ir.enums import engine
from jax_nki.ir.kinds import DmaIn, DmaOut, Group
from jax_nki.ir.spec import Spec
from jax_nki.ir.transfers import CollectivePattern, Route, Transfer
from jax_nki.lang.calls import recording

pytestmark = pytest.mark.filterwarnings("ignore:.*(ring inside a dynamic loop|has no name)")

ALL, HALVES = ((0, 1, 2, 3),), ((0, 1), (2, 3))


def describe(src: DmaIn, dst: DmaOut, replica_group: Group):
    yield from ()


def collective(pattern, fold=None):
    def transfers(**given):
        route = Route(pattern, given["replica_group"])
        return [Transfer(route, (given["src"],), given["dst"], fold=fold)]

    return recording(Spec(describe, "collectives", engine.sync, transfers=transfers))


def hop(tile, groups):
    received = nl.ndarray(tile.shape, tile.dtype, tile.buffer)
    ncc.collective_permute_implicit([[tile]], [[received]], ncc.ReplicaGroup(groups))
    nisa.dma_copy(tile, received)


def column(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(-1, 1, 1)


@pytest.mark.parametrize(
    "pattern, fold, expected",
    [
        (CollectivePattern.GATHER, None, lambda xs, i: np.concatenate(xs)),
        (CollectivePattern.GATHER, "add", lambda xs, i: xs.sum(0)),
        (CollectivePattern.SCATTER, None, lambda xs, i: xs[:, i]),
        (CollectivePattern.SCATTER, "maximum", lambda xs, i: xs[:, i].max(0, keepdims=True)),
        (CollectivePattern.PAIRS, None, lambda xs, i: xs[0] * i),
    ],
)
def test_each_pattern_follows_the_order_of_its_groups(pattern, fold, expected):
    x, groups = integers(4, 2, 3000, dtype="bfloat16"), ((3, 0), (1, 2))
    wanted = {
        rank: expected(x[list(group)].astype(np.float32), i)
        for group in groups
        for i, rank in enumerate(group)
    }

    @jax_nki.kernel
    def kernel(x):
        out = nl.ndarray(wanted[0].shape, x.dtype, nl.sbuf)
        collective(pattern, fold)(nl.load(x), out, ncc.ReplicaGroup(groups))
        return returned(out)

    found = np.asarray(per_rank(kernel, mesh_of(x=2, y=2))(x), np.float32)
    np.testing.assert_array_equal(found, [wanted[rank] for rank in range(4)])


def test_the_module_does_not_grow_with_hops():
    @jax_nki.kernel
    def kernel(x, hops):
        small, large = nl.load(x[:, :1]), nl.load(x)
        for _ in range(hops):
            hop(small, HALVES)
            hop(large, ALL)
        return returned(small), returned(large)

    x = integers(4, 1, 5)
    run = per_rank(lambda x: kernel(x, 7), mesh_of(x=4))
    small, large = run(x)
    np.testing.assert_array_equal(small, x[[1, 0, 3, 2], :, :1])
    np.testing.assert_array_equal(large, np.roll(x, 7, 0))
    text = run.lower(x).as_text()
    assert text.count("@jax_nki_execute") == text.count('collective_permute"') == 2
    assert "all_gather" not in text


@jax_nki.kernel
def hop_in_a_loop(table, row, trips, groups):
    tile = nl.load(table[nl.ds(nisa.scalar_load(nl.load(row)), 1), :])
    for _ in nl.dynamic_range(nisa.scalar_load(nl.load(trips))):
        hop(tile, groups)
    return returned(tile)


def run_hops(rows, trips, groups):
    run = per_rank(lambda *args: hop_in_a_loop(*args, groups), mesh_of(x=4))
    return run(column(0, 1, 2, 3), column(*rows, dtype="i4"), column(*trips, dtype="i4")).ravel()


def test_groups_may_loop_different_counts_in_each_lane():
    trips = np.array([[1, 2, 0], [1, 2, 0], [4, 0, 3], [4, 0, 3]], np.int32).reshape(4, 3, 1, 1)
    lanes = jax.vmap(lambda *args: hop_in_a_loop(*args, HALVES), (None, None, 0))
    found = per_rank(lanes, mesh_of(x=4))(column(0, 1, 2, 3), np.zeros((4, 1, 1), "i4"), trips)
    assert np.reshape(found, (4, 3)).tolist() == [[1, 0, 0], [0, 1, 1], [2, 2, 3], [3, 3, 2]]
    jax_nki.check_faults()


def test_ranks_that_disagree_fault_instead_of_hanging():
    np.testing.assert_array_equal(run_hops([0] * 4, [1, 2, 3, 3], HALVES), [1, np.nan, 3, 2])
    (fault,) = cpu.take_faults()
    assert "ranks disagree" in fault
    assert "on device 1" in fault


def test_a_rank_that_faults_ahead_of_a_loop_sends_poison():
    np.testing.assert_array_equal(run_hops([0, 5, 0, 0], [1] * 4, ALL), [3, np.nan, np.nan, 2])
    (fault,) = cpu.take_faults()
    assert "index 5, dimension 0 of size 1" in fault


def test_poison_cannot_keep_a_while_loop_going():
    @jax_nki.kernel
    def kernel(flags, row):
        flag = nl.load(flags[nl.ds(nisa.scalar_load(nl.load(row)), 1), :])

        def body(_):
            hop(flag, HALVES)
            return nisa.scalar_load(flag)

        nl.while_loop(nisa.register_alloc(1), body)
        return returned(flag)

    found = per_rank(kernel, mesh_of(x=4))(
        np.zeros((4, 1, 1), "i4"), column(0, 0, 0, 1, dtype="i4")
    )
    assert found.ravel().tolist() == [0, 0, 4, 4]
    assert ["might never end" in fault for fault in cpu.take_faults()] == [False, True]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_cores_share_a_transfer_in_shared_hbm_but_not_one_in_sbuf(is_dynamic):
    @jax_nki.kernel(lnc=2)
    def kernel(x):
        core = nl.program_id(0)
        sent, received = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
        for _ in (nl.dynamic_range if is_dynamic else range)(1):
            tile = nl.load(x[core : core + 1, :])
            hop(tile, ALL)
            nisa.dma_copy(sent[core : core + 1, :], tile)
            ncc.collective_permute_implicit([[sent]], [[received]], ncc.ReplicaGroup(ALL))
        return returned(nl.load(received))

    x = integers(4, 2, 3)
    with cpu.recorded_runs() as runs:
        np.testing.assert_array_equal(per_rank(kernel, mesh_of(x=4))(x), np.roll(x, 2, 0))
    assert sorted((run.device, run.sent_bytes) for run in runs) == [(i, 48) for i in range(4)]


@jax_nki.kernel(lnc=2)
def swap_rows(x, barriers):
    core = nl.program_id(0)
    middle, out = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
    nisa.dma_copy(middle[core], x[core])
    for _ in range(barriers[core]):
        nisa.core_barrier(middle, (0, 1))
    nisa.dma_copy(out[core], middle[1 - core])
    return out


def test_core_barrier():
    x = integers(2, 3)
    np.testing.assert_array_equal(swap_rows(x, (1, 1)), x[::-1])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="core 1 waits here"):
        swap_rows(x, (1, 2)).block_until_ready()
