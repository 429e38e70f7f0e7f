"""Run-time faults that could not be raised when they happened."""

from __future__ import annotations

import concurrent.futures
import contextlib

import jax
import numpy as np

from jax_nki.backends import cpu
from jax_nki.ir.errors import KernelError


class KernelFault(KernelError, RuntimeError):
    """A kernel went wrong while it ran."""


def check_faults() -> None:
    """Waits for pending work, then raises and clears any recorded run-time fault.

    Under `shard_map` a faulting kernel cannot raise: the other devices would wait for it in their
    next collective until XLA ended the process. It fills its outputs with NaN, prints its
    message, and leaves the fault for this function.

    Raises:
      RuntimeError: With each fault's kernel, file, line and values. It is also a `KernelError`.
    """
    wait_for_devices()
    if faults := cpu.take_faults():
        raise KernelFault("\n".join(dict.fromkeys(faults)))


def wait_for_devices() -> None:
    """Returns once all that was dispatched to this process's CPU devices has run."""
    # JAX's tracing state and mesh belong to a thread, and the caller may be inside either.
    with concurrent.futures.ThreadPoolExecutor(1) as clean:
        clean.submit(_wait).result()


_increment = jax.jit(lambda x: x + 1)


def _wait() -> None:
    try:
        devices = jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves out the CPU, so the executor never ran.
        return
    for array in jax.live_arrays("cpu"):
        # An array that holds an error raises it for whoever reads it; it may also be donated.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()
    # Work whose results were dropped is still ahead of this in each device's queue.
    mesh = jax.sharding.Mesh(devices, "devices")
    everywhere = jax.sharding.NamedSharding(mesh, jax.P())
    _increment(jax.device_put(np.int32(0), everywhere)).block_until_ready()
