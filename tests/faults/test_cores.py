"""Two cores that disagree on their control flow, or race on shared HBM."""

import jax
import numpy as np
import pytest
from support import marked_line, mesh_of, per_rank, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends import cpu

pytestmark = pytest.mark.filterwarnings("ignore::jax_nki.KernelWarning")

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def fault_of(kernel, *args, **options):
    with pytest.raises((RuntimeError, ValueError)) as caught, jax_nki.simulate(**options):
        jax.block_until_ready(kernel(*args))
    return str(caught.value)


def own(values):
    core = nl.program_id(0)
    return nl.load(values[core : core + 1, :])


@jax_nki.kernel(lnc=2)
def counted(bounds):
    tile, trips = own(bounds), nl.zeros((1, 1), nl.int32)
    lower, upper = nisa.scalar_load(tile[:, :1]), nisa.scalar_load(tile[:, 1:])
    for _ in nl.dynamic_range(lower, upper, 2):  # here
        nisa.tensor_scalar(trips, trips, nl.add, 1)
    return returned(trips)


@jax_nki.kernel(lnc=2)
def count_down(start):
    tile = own(start)

    def body(_):
        nisa.tensor_scalar(tile, tile, nl.subtract, 1)
        return nisa.scalar_load(tile)

    nl.while_loop(nisa.scalar_load(tile), body)  # here
    return returned(tile)


@jax_nki.kernel(lnc=2)
def branch(flags):
    tile = own(flags)
    nl.if_else(nisa.scalar_load(tile), lambda: nisa.memset(tile, 7), lambda: None)  # here
    return returned(tile)


@pytest.mark.parametrize(
    "kernel, values, words",
    [
        (counted, [[0, 5], [0, 9]], "it is 3 on core 0 and 5 on core 1"),
        (counted, [[0, 1], [4, -4]], "it is 1 on core 0 and 0 on core 1"),
        (count_down, [[5], [2]], "it is 2 on core 1 and more on core 0"),
        (count_down, [[0], [2]], "it is 0 on core 0 and more on core 1"),
        (branch, [[0], [3]], "true on core 1 and false on core 0"),
    ],
)
def test_cores_that_disagree(kernel, values, words):
    message = fault_of(kernel, np.int32(values))
    assert f"kernel '{kernel.__name__}' at {marked_line(kernel)}: the cores disagree" in message
    assert words in message


def test_cores_need_only_agree_on_counts_and_choices():
    assert counted(np.int32([[0, 5], [10, 16]])).item() == 3
    assert branch(np.int32([[1], [-3]])).item() == 7
    assert jax.vmap(count_down)(np.int32([[[3], [3]], [[0], [0]]])).tolist() == [[[0]], [[0]]]


def test_comparing_the_cores_does_not_make_a_long_loops_record_long():
    with cpu.recorded_runs() as runs:
        count_down(np.int32([[5000], [5000]])).block_until_ready()
    assert len(runs[0].ranges) < 10


def test_a_collective_that_only_one_core_reaches():
    @jax_nki.kernel(lnc=2)
    def kernel(x):
        tile = nl.load(x)
        if nl.program_id(0) == 1:
            group = ncc.ReplicaGroup([[0, 1]])
            ncc.collective_permute_implicit([[nl.load(x)]], [[tile]], group)  # here
        return returned(tile)

    message = fault_of(per_rank(kernel, mesh_of(x=2)), np.stack([X, X]))
    assert f"{marked_line(kernel)}: core 1 waits here, but the other has finished" in message


@jax_nki.kernel(lnc=2)
def swap(x, meet):
    core, shared = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(shared[core : core + 1, :], own(x))  # writes
    meet(shared)
    theirs = nl.load(shared[1 - core : 2 - core, :])  # reads
    nl.store(out[core : core + 1, :], theirs)
    return out


def barrier(shared):
    nisa.core_barrier(shared, (0, 1))


def sendrecv(_):
    other = 1 - nl.program_id(0)
    nisa.sendrecv(nl.zeros((1, 1), nl.int32), nl.ndarray((1, 1), nl.int32), other, other, 0)


def loop(_):
    for _ in nl.dynamic_range(2):
        nl.zeros((1, 1), nl.int32)


@pytest.mark.parametrize("meet", [lambda _: None, loop])
def test_reading_what_the_other_core_writes(meet):
    message = fault_of(swap, X, meet, check_races=True)
    assert "kernel 'swap': its cores race on element [0, 0] of float32[2, 4]" in message
    assert f"core 0 writes it at {marked_line(swap, '# writes')}" in message
    assert f"core 1 reads it at {marked_line(swap, '# reads')}" in message


@pytest.mark.parametrize("meet", [barrier, sendrecv])
def test_meeting_in_between_is_no_race_and_the_profile_is_unchanged(meet):
    plain = jax_nki.profile(swap, X, meet)
    with jax_nki.simulate(check_races=True, check_uninitialized=True, max_trips=9):
        checked = jax_nki.profile(swap, X, meet)
    np.testing.assert_array_equal(checked.result, X[::-1])
    for counter in ("executed", "hbm_bytes", "estimated_seconds"):
        assert getattr(checked, counter) == getattr(plain, counter) > 0


def test_both_cores_may_write_and_read_back_the_same_values():
    @jax_nki.kernel(lnc=2)
    def kernel(x):
        shared = returned(own(x))
        return returned(nl.load(shared))

    same = np.stack([X[1], X[1]])
    with jax_nki.simulate(check_races=True):
        np.testing.assert_array_equal(kernel(same), X[1:])
    same[1, 2] = -1
    message = fault_of(kernel, same, check_races=True)
    assert "element [0, 2]" in message and "core 1 writes a different value" in message


def test_both_cores_adding_to_one_element_race():
    @jax_nki.kernel(lnc=2)
    def kernel(x):
        nl.store(x, nl.add(nl.load(x), 0.0))
        return x

    assert "reads it" in fault_of(kernel, X, check_races=True)


def test_races_follow_run_time_addresses_skips_and_narrow_types():
    @jax_nki.kernel(lnc=2)
    def scatter(table, rows):
        dst = table.ap([[3, 1], [1, 3]], scalar_offset=own(rows))
        nisa.dma_copy(dst, nl.full((1, 3), 1 + nl.program_id(0), nl.int8), oob_mode=SKIP)
        return table

    SKIP, table = nisa.oob_mode.skip, np.zeros((3, 3), np.int8)
    with jax_nki.simulate(check_races=True):
        assert scatter(table, np.int32([[1], [2]]))[:, 0].tolist() == [0, 1, 2]
        assert not scatter(table, np.int32([[9], [9]])).any()
    assert "element [2, 0]" in fault_of(scatter, table, np.int32([[2], [2]]), check_races=True)
