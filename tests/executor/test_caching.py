"""Kernels never share a trace by mistake, and JAX's persistent cache works across processes."""

import hashlib
import json

import jax
import numpy as np
import pytest
from support import marked_line, mesh_of, per_rank, returned, run_python

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.kernels.ring_tile_sum import ring_tile_sum


def scaling(factor):
    def kernel(x):
        return returned(nl.multiply(nl.load(x), factor))

    return jax_nki.kernel(kernel)


def test_two_kernels_with_one_name_and_one_kernel_at_several_sizes():
    double, triple = scaling(2.0), scaling(3.0)
    arrays = [np.ones(shape, np.float32) for shape in [(2, 3), (3, 2), (1, 6), (2, 3)]]

    def both():
        return [(double(x), triple(x)) for x in arrays]

    for results in (both(), jax.jit(both)()):
        for x, (doubled, tripled) in zip(arrays, results, strict=True):
            np.testing.assert_array_equal(doubled, 2 * x, strict=True)
            np.testing.assert_array_equal(tripled, 3 * x, strict=True)


@jax_nki.kernel
def read_row(table, row):
    return returned(nl.load(table[nl.ds(nisa.scalar_load(nl.load(row)), 1), :]))  # here


def observe():
    """Prints what a process sees of the same few kernels, and how often it missed the cache."""
    misses = []
    jax.monitoring.register_event_listener(lambda name, **_: misses.append("cache_misses" in name))
    kernel, table = jax_nki.kernel(ring_tile_sum, lnc=2), np.ones((10, 16, 32), np.float32)
    ring = per_rank(lambda t, n: kernel(t, n, jax_nki.replica_groups("x")), mesh_of(x=2))
    arguments = np.stack([table, table]), np.int32([[[2]], [[3]]])
    texts = [ring.lower(*arguments).as_text()]
    with jax_nki.simulate(check_uninitialized=True, check_races=True, max_trips=9):
        texts.append(ring.lower(*arguments).as_text())
    report = jax_nki.profile(ring, *arguments)
    with pytest.raises((RuntimeError, ValueError)) as caught:
        read_row(table[:, 0], np.int32([[10]])).block_until_ready()
    seen = {
        "modules": hashlib.sha256("".join(texts).encode()).hexdigest(),
        "sums": np.unique(report.result).tolist(),
        "ring_bytes": report.ring_bytes,
        "executed": report.executed,
        "fault": str(caught.value),
    }
    print(json.dumps([sum(misses), seen]))


def test_another_process_lowers_alike_and_hits_the_persistent_cache(tmp_path):
    def observed(seed):
        done = run_python(
            "-c",
            f"import runpy; runpy.run_path({__file__!r})['observe']()",
            PYTHONHASHSEED=seed,
            JAX_NUM_CPU_DEVICES="2",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="-1",
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    (cold_misses, cold), (warm_misses, warm) = observed("1"), observed("2")
    assert cold_misses >= 2 and warm_misses == 0
    assert warm == cold
    assert (warm["sums"], warm["ring_bytes"]) == ([5], 16 * 32 * 4)
    assert f"kernel 'read_row' at {marked_line(read_row)}: " in warm["fault"]
    assert "index 10, dimension 0 of size 10" in warm["fault"]
