"""Rings of 64 ranks, and across processes."""

import concurrent.futures
import socket
from pathlib import Path

from support import run_python

SCRIPT = str(Path(__file__).with_name("many_devices.py"))


def test_64_ranks():
    finished = run_python(SCRIPT, "64")
    assert "checked 64 ranks" in finished.stdout, finished.stderr


def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def process(index):
        return run_python(SCRIPT, "2", coordinator, "2", index, timeout=180)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for finished in pool.map(process, "01"):
            assert "checked 4 ranks" in finished.stdout, finished.stderr
