"""Runs a `Program` on CPU devices, through an XLA FFI call into the executor in `csrc/`."""

from jax_nki.backends.cpu.calls import run
from jax_nki.backends.cpu.instrumentation import Checks
from jax_nki.backends.cpu.journal import Run, recorded_runs
from jax_nki.backends.cpu.owners import take_faults

__all__ = ["Checks", "Run", "recorded_runs", "run", "take_faults"]
