"""Run-time faults that could not be raised when they happened."""

import collections
import concurrent.futures
import contextlib
import sys
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jax_nki.backends.cpu import owners
from jax_nki.ir.errors import KernelError


class KernelFault(KernelError, RuntimeError):
    """A kernel went wrong while it ran."""


_open_blocks: collections.Counter[int] = collections.Counter()  # Of `raising_faults`, by thread.


def fault_recorder() -> Callable[[str], None]:
    """Returns a callback that prints a fault found outside the executor, and records it."""
    owner = owners.current_owner()

    def record(message: str) -> None:
        print(message, file=sys.stderr)
        owners.record_fault(owner, message)

    return record


def check_faults() -> None:
    """Waits for pending work, then raises and clears any recorded run-time fault.

    Under `shard_map`, or a `jit` over several devices, a faulting kernel cannot raise: the other
    devices would wait for it in their next collective until XLA ended the process. It fills its
    outputs with NaN, prints its message, and leaves the fault for this function.

    Inside `simulate` or `profile` it raises only this thread's faults. Outside, it also raises
    those of other threads that are outside, since they share their compiled functions.

    Raises:
      RuntimeError: With each fault's kernel, file, line and values. It is also a `KernelError`.
    """
    wait_for_devices()
    this_thread = owners.thread_number()

    def is_due(owner: owners.Owner) -> bool:
        if owner.thread == this_thread or _open_blocks[owner.thread]:
            return owner.thread == this_thread
        # A block's own calls are exclusive. One that outlives its block was compiled ahead of
        # time, and any thread may have made it.
        return owner.is_exclusive or not _open_blocks[this_thread]

    if faults := owners.take_faults(is_due):
        raise KernelFault("\n".join(dict.fromkeys(faults)))


@contextlib.contextmanager
def raising_faults() -> Iterator[None]:
    """Raises this thread's faults when the block ends, or adds them as a note to its exception."""
    this_thread = owners.thread_number()
    _open_blocks[this_thread] += 1
    try:
        with owners.exclusive_calls():
            yield
    except Exception as error:
        try:
            check_faults()
        except KernelFault as fault:
            error.add_note(f"A kernel had faulted: {fault}")
        raise
    else:
        check_faults()
    finally:
        _open_blocks[this_thread] -= 1


def wait_for_devices() -> None:
    """Returns once all that this thread dispatched to the process's CPU devices has run."""
    # JAX's tracing state and mesh belong to a thread, and the caller may be inside either.
    with concurrent.futures.ThreadPoolExecutor(1) as clean:
        markers = clean.submit(_markers).result()
    # XLA runs one thread's work for a device in order, and so too all work that spans devices.
    with jax.disable_jit(False):
        jax.block_until_ready([marker(operand) for marker, operand in markers])


def _markers() -> list[tuple[jax.stages.Compiled, jax.Array]]:
    try:
        devices = jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves out the CPU, so the executor never ran.
        return []
    everywhere = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, "devices"), jax.P())
    operands = [jax.device_put(np.int32(0), place) for place in (everywhere, *devices)]
    return [(_marker.lower(operand).compile(), operand) for operand in operands]


# XLA would run a cheaper computation at once, ahead of the queue.
_marker = jax.jit(lambda x: x + jax.lax.iota(np.int32, 4096))
