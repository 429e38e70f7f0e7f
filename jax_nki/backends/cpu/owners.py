"""The faults that kernels on a mesh have recorded, and the threads that they belong to."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jax_nki.backends.cpu import library


class Owner(NamedTuple):
    """Identifies the thread to which a call's faults belong. XLA does not say who is calling.

    Attributes:
      thread: The `thread_number` of the thread that lowered the call.
      is_exclusive: Whether that was under `exclusive_calls`.
    """

    thread: int
    is_exclusive: bool

    @property
    def encoded(self) -> np.int64:
        """The `owner` attribute of an FFI call, which the executor hands back with each fault."""
        return np.int64(2 * self.thread + self.is_exclusive)


_exclusive_to = jax.make_user_context(None)  # A user context is part of jit's cache key.
_faults_lock = threading.Lock()
_faults: list[tuple[Owner, str]] = []


def record_fault(owner: Owner, message: str) -> None:
    """Keeps a fault that was found outside the executor."""
    with _faults_lock:
        _faults.append((owner, message))


def take_faults(of_owner: Callable[[Owner], bool] = lambda _: True) -> list[str]:
    """Returns and clears the faults that kernels on a mesh have recorded, for some owners."""
    with _faults_lock:
        for fault in library.take_faults():
            number, message = fault.decode(errors="replace").split(" ", 1)
            _faults.append((Owner(int(number) // 2, int(number) % 2 == 1), message))
        owners = {owner for owner, _ in _faults if of_owner(owner)}
        taken = [message for owner, message in _faults if owner in owners]
        _faults[:] = (fault for fault in _faults if fault[0] not in owners)
    return taken


_thread = threading.local()
_thread_numbers = itertools.count(1)


def thread_number() -> int:
    """0 for the main thread, and for any other a number that is never given out again."""
    if not hasattr(_thread, "number"):
        is_main = threading.current_thread() is threading.main_thread()
        _thread.number = 0 if is_main else next(_thread_numbers)
    return _thread.number


def exclusive_calls() -> contextlib.AbstractContextManager[None]:
    """A context in which `jit` shares no compiled function with another thread."""
    return _exclusive_to(thread_number())


def current_owner() -> Owner:
    return Owner(thread_number(), _exclusive_to.value is not None)
