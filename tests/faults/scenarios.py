"""Faults that could end or hang a process, for `test_survival.py` to run in one of their own."""

import os
import resource
import signal
import sys
import threading

import jax
import numpy as np
import pytest
from support import marked_line, mesh_of, per_rank, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)


def scalars(*values):
    return np.int32(values).reshape(-1, 1, 1)


def hop(tile):
    sent, group = nl.copy(tile), ncc.ReplicaGroup([[0, 1, 2, 3]])
    ncc.collective_permute_implicit([[sent]], [[tile]], group)  # here


@jax_nki.kernel
def read_row(table, row):
    return returned(nl.load(table[nl.ds(nisa.scalar_load(nl.load(row)), 1), :]))  # here


@jax_nki.kernel
def hop_rows(table, first, trips):
    """Each trip adds a row, and passes the sum on."""
    total, start = nl.zeros((1, 4), nl.float32), nisa.scalar_load(nl.load(first))
    for i in nl.dynamic_range(start, start + nisa.scalar_load(nl.load(trips))):
        nisa.tensor_tensor(total, total, nl.load(table[nl.ds(i, 1), :]), nl.add)
        hop(total)
    return returned(total)


@jax_nki.kernel
def count_down(start, step, hops=False):
    tile, by = nl.load(start), nl.load(step)

    def body(_):
        nisa.tensor_tensor(tile, tile, by, nl.subtract)
        if hops:
            hop(tile)
        return nisa.scalar_load(tile)

    nl.while_loop(nisa.scalar_load(tile), body)  # here
    return returned(tile)


def fault_of(function, *args, **options):
    with pytest.raises((RuntimeError, ValueError)) as caught, jax_nki.simulate(**options):
        jax.block_until_ready(function(*args))
    return str(caught.value)


def faults_on_a_mesh():
    mesh, zeros = mesh_of(x=4), scalars(0, 0, 0, 0)
    ring = per_rank(lambda first, trips: hop_rows(TABLE, first, trips), mesh)
    for first in (10, 8):  # Ahead of the first collective, and between two.
        assert "index 10" in fault_of(ring, scalars(0, first, 0, 0), zeros + 3)
    message = fault_of(ring, zeros, scalars(3, 3, 2, 3))
    assert f"{marked_line(hop)}: ranks disagree" in message
    assert "in its collective number 3, for rank 2, which has finished" in message
    assert (ring(zeros, zeros + 3) == TABLE[:3].sum(0)).all()

    lanes = per_rank(jax.vmap(lambda first: hop_rows(TABLE, first, scalars(2)[0])), mesh)
    firsts = np.zeros((4, 3, 1, 1), np.int32)
    assert (lanes(firsts) == TABLE[:2].sum(0)).all()
    firsts[3, 1] = 9
    assert "(in lane 1 of vmap) (on device 3)" in fault_of(lanes, firsts)

    summed = per_rank(lambda row: jax.lax.psum(read_row(TABLE, row), "x"), mesh)
    assert "index 10" in fault_of(summed, scalars(0, 10, 0, 0))
    assert (summed(zeros) == 4 * TABLE[0]).all()


def faults_under_plain_jit():
    x = jax.device_put(np.ones((4, 4), np.float32), jax.NamedSharding(mesh_of(x=4), jax.P("x")))
    run = jax.jit(lambda x, row: (read_row(TABLE, row) * x).sum() + x.sum())
    assert marked_line(read_row) in fault_of(run, x, scalars(10)[0])
    assert np.isnan(run(x, scalars(10)[0]))
    with pytest.raises(RuntimeError, match="index 10"):
        jax_nki.check_faults()
    assert run(x, scalars(1)[0]) == 4 * TABLE[1].sum() + 16


def memory_runs_out():
    @jax_nki.kernel(check="off")
    def kernel(x, is_greedy, by_xla=False):
        def overlapping_copy():  # The executor stages 64 GiB.
            nisa.dma_copy(x.ap([[0, 2**32], [1, 4]], 1), x.ap([[0, 2**32], [1, 4]]))

        if by_xla:
            huge = nl.ndarray((2**32, 4), nl.float32, nl.private_hbm)
            nl.store(huge[:10, :], nl.load(x))
        nl.if_else(nisa.scalar_load(nl.load(is_greedy)), overlapping_copy, lambda: None)
        return x

    resource.setrlimit(resource.RLIMIT_AS, (48 << 30, resource.getrlimit(resource.RLIMIT_AS)[1]))
    summed = per_rank(lambda flag: jax.lax.psum(kernel(TABLE, flag), "x"), mesh_of(x=4))
    assert "ran out of the host's memory" in fault_of(kernel, TABLE, scalars(1)[0])
    assert "ran out of the host's memory" in fault_of(summed, scalars(0, 0, 1, 0))
    assert "memory" in fault_of(kernel, TABLE, scalars(0)[0], True)
    assert (summed(scalars(0, 0, 0, 0)) == 4 * TABLE).all()


def interrupt(run, endless, finite):
    """Sends this process SIGINT while `run(*endless)` loops."""
    assert not np.any(run(*finite))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As Jupyter does for each cell.
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        try:
            jax.block_until_ready(run(*endless))
        except (RuntimeError, ValueError) as error:
            threading.Event().wait(1)  # Python gets to its handler.
            raise AssertionError from error
    assert not np.any(run(*finite))
    jax_nki.check_faults()


def ctrl_c_on_one_device():
    interrupt(count_down, scalars(3, 0), scalars(3, 1))


def ctrl_c_inline():
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    ctrl_c_on_one_device()


def ctrl_c_on_a_mesh():
    mesh, threes, ones = mesh_of(x=4), scalars(3, 3, 3, 3), scalars(1, 1, 1, 1)

    def many_calls(start, step):
        steps = jax.numpy.stack([step] * 1000)
        return jax.lax.psum(jax.lax.map(lambda step: count_down(start, step), steps), "x")

    interrupt(per_rank(many_calls, mesh), (threes, scalars(1, 0, 1, 1)), (threes, ones))
    ring = per_rank(lambda start, step: count_down(start, step, hops=True), mesh)
    interrupt(ring, (threes, 0 * ones), (threes, ones))


def trips_are_limited():
    with jax_nki.simulate(max_trips=3):
        assert not jax.vmap(count_down)(scalars(3, 3), scalars(1, 1)).any()
    expected = f"'count_down' at {marked_line(count_down)}: this loop has not ended after max_trips"
    assert expected in fault_of(count_down, *scalars(4, 1), max_trips=3)
    ring = per_rank(lambda start, step: count_down(start, step, hops=True), mesh_of(x=4))
    assert expected in fault_of(ring, scalars(3, 3, 3, 3), scalars(0, 0, 0, 0), max_trips=50)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for name in sys.argv[1:]:
        globals()[name]()
        print(name, flush=True)
