"""What the executor reports while it runs: counters, and faults."""

import jax
import numpy as np
import pytest
from support import marked_line, mesh_of, per_rank, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.kernels.ring_tile_sum import ring_tile_sum

TILES = np.ones((10, 16, 32), np.float32)


@jax_nki.kernel
def grams(tiles, n):
    total = nl.zeros((32, 32), nl.float32)
    for i in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
        tile = nl.load(tiles[i])  # here
        nisa.tensor_tensor(total, total, nl.matmul(tile, tile, transpose_x=True), nl.add)
    return returned(total)


def counts(*values):
    return np.array(values, np.int32).reshape(-1, 1, 1)


def test_counters_follow_the_trips_taken_by_a_cached_function():
    run = jax.jit(grams)
    for n in (0, 3, 7):
        report = jax_nki.profile(run, TILES, counts(n)[0])
        np.testing.assert_array_equal(report.result, np.full((32, 32), 16 * n))
        assert (report.instructions, report.executed) == (7, 4 + 3 * n)
        assert report.hbm_bytes == 4 + n * 16 * 32 * 4 + 32 * 32 * 4
        assert (report.macs, report.ring_bytes) == (n * 16 * 32 * 32, 0)
        assert report.sbuf_bytes == 4 * (32 + 32)
        assert report.estimated_seconds > 0
        assert [kernel.name for kernel in report.kernels] == ["grams"]
        assert "nl.fori_loop(" in report.kernels[0].source


def test_lanes_count_and_what_xla_removed_does_not():
    batched = jax_nki.profile(jax.vmap(grams, (None, 0)), TILES, counts(1, 4))
    assert batched.macs == 5 * 16 * 32 * 32
    unused = jax_nki.profile(jax.jit(lambda t, n: (grams(t, n), n)[1]), TILES, counts(3)[0])
    assert (unused.kernels, unused.executed) == ((), 0)


def ring_job(lnc=1):
    kernel = jax_nki.kernel(ring_tile_sum, lnc=lnc)
    run = per_rank(lambda t, n: kernel(t, n, jax_nki.replica_groups("x")), mesh_of(x=4))
    return lambda *values: run(np.stack([TILES] * 4), counts(*values))


@pytest.mark.parametrize("lnc", [1, 2])
def test_counters_are_the_busiest_devices(lnc):
    report, tile = jax_nki.profile(ring_job(lnc), 1, 9, 0, 2), 16 * 32 * 4
    assert report.ring_bytes == 3 * tile
    assert report.hbm_bytes == lnc * (4 + (9 + 3) * tile)


def test_on_one_device_a_fault_raises_and_the_next_call_works():
    with pytest.raises((RuntimeError, ValueError), match=r"'grams'.* 10") as caught:
        grams(TILES, counts(11)[0]).block_until_ready()
    assert marked_line(grams) in str(caught.value)
    assert grams(TILES, counts(10)[0])[0, 0] == 160
    jax_nki.check_faults()


def test_under_shard_map_a_fault_poisons_prints_and_is_raised_later(capfd):
    found = per_rank(grams, mesh_of(x=2))(np.stack([TILES] * 2), counts(11, 2))
    assert np.isnan(found[0]).all() and (found[1] == 32).all()
    assert marked_line(grams) in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="'grams'"):
        jax_nki.check_faults()
    jax_nki.check_faults()


@pytest.mark.parametrize("within", [jax_nki.profile, lambda f: jax_nki.simulate()(f)()])
def test_a_block_that_raises_leaves_no_fault_for_the_next(within):
    def job():
        found = per_rank(grams, mesh_of(x=2))(np.stack([TILES] * 2), counts(11, 2))
        assert not np.isnan(found).any()

    with pytest.raises(AssertionError, match="had faulted: kernel 'grams'"):
        within(job)
    jax_nki.check_faults()


def test_a_fault_ahead_of_a_ring_hangs_nobody():
    job = ring_job()
    with pytest.raises(RuntimeError, match="'ring_tile_sum'"), jax_nki.simulate():
        found = job(1, 11, 1, 1)
    assert np.isnan(found).all()
    with pytest.raises(RuntimeError, match="'ring_tile_sum'"):
        jax_nki.profile(job, 1, 1, 1, 11)
    assert (job(1, 2, 3, 4) == 10).all()


@pytest.mark.parametrize("devices", [1, 2])
def test_check_faults_waits_for_work_whose_results_were_dropped(devices):
    @jax_nki.kernel
    def slow_to_fault(tiles, n):
        tile, count = nl.load(tiles[0]), nisa.scalar_load(nl.load(n))
        for _ in nl.dynamic_range(count):
            nisa.activation(tile, nl.tanh, tile)
        return returned(nl.load(tiles[count]))

    run = per_rank(slow_to_fault, mesh_of(x=devices))
    tiles = np.ones((devices, 1, 128, 512), np.float32)
    for _ in range(2):
        run(tiles, counts(*[10_000] * devices))
        with pytest.raises(RuntimeError, match="'slow_to_fault'"):
            jax_nki.check_faults()
