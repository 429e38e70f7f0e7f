"""A fault on a mesh is raised in the thread whose call it was."""

import concurrent.futures
import contextlib

import jax
import numpy as np
import pytest
from support import mesh_of, per_rank, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl


@jax_nki.kernel
def row(x, index):
    return returned(nl.load(x[nl.ds(nisa.scalar_load(nl.load(index)), 1), :]))


read_rows = per_rank(row, mesh_of(x=2))


def read(index):
    x, indices = np.ones((2, 3, 4), np.float32), np.full((2, 1, 1), index, np.int32)
    return jax.block_until_ready(read_rows(x, indices))


@pytest.fixture
def elsewhere():
    """Calls functions on one other thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def innocent():
    with jax_nki.simulate():
        assert (read(0) == 1).all()
        jax_nki.check_faults()
    jax_nki.profile(read, 1)


def test_other_threads_leave_a_blocks_fault_alone(elsewhere):
    with pytest.raises(RuntimeError, match="index 7"), jax_nki.simulate():
        assert np.isnan(read(7)).all()
        elsewhere(innocent)
        elsewhere(jax_nki.check_faults)


def test_two_open_blocks_each_raise_their_own(elsewhere):
    theirs = contextlib.ExitStack()
    elsewhere(theirs.enter_context, jax_nki.simulate())
    with pytest.raises(RuntimeError, match="index 7") as raised, jax_nki.simulate():
        read(7)
        elsewhere(read, 9)
    assert "index 9" not in str(raised.value)
    with pytest.raises(RuntimeError, match="index 9"):
        elsewhere(theirs.close)


def test_a_function_compiled_ahead_of_time_faults_in_the_thread_that_calls_it(elsewhere):
    arguments = np.ones((2, 3, 4), np.float32), np.full((2, 1, 1), 7, np.int32)
    with jax_nki.simulate():
        compiled = read_rows.lower(*arguments).compile()

    def call():
        with jax_nki.simulate():
            compiled(*arguments)

    with pytest.raises(RuntimeError, match="index 7"):
        elsewhere(call)
    innocent()


def test_a_fault_outside_any_block_waits_for_check_faults(elsewhere):
    read(0)
    for fault in (lambda: read(7), lambda: elsewhere(read, 7)):
        fault()
        elsewhere(innocent)
        with pytest.raises(RuntimeError, match="index 7"):
            elsewhere(jax_nki.check_faults)
