"""No fault crashes, hangs or aborts the process, and the next call works."""

import os
from pathlib import Path

import pytest
from support import run_python

needs_plain_malloc = pytest.mark.skipif(
    "ASAN_OPTIONS" in os.environ, reason="AddressSanitizer aborts where `new` would throw"
)


@pytest.mark.parametrize(
    "names",
    [
        "faults_on_a_mesh faults_under_plain_jit trips_are_limited",
        "ctrl_c_on_one_device ctrl_c_on_a_mesh",
        "ctrl_c_inline",
        pytest.param("memory_runs_out", marks=needs_plain_malloc),
    ],
)
def test_the_process_survives(names):
    done = run_python(Path(__file__).with_name("scenarios.py"), *names.split(), timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, names.split()), done.stderr
