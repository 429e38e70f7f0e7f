"""Times functions side by side."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import clear_backends

_ROUNDS = 5
_SECONDS_A_ROUND = 0.3


class Comparison(NamedTuple):
    """`ours` should match `plain` within `tolerance`, in at most `goal` times its time.

    Attributes:
      pallas: The same tiling, on Pallas's interpreter.
      compiling: For how many of `ours` and `plain` to time tracing and compiling, not running.
    """

    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: Sequence[Any]
    goal: float
    tolerance: float = 0
    pallas: Callable[..., Any] | None = None
    compiling: int = 0


def measure(comparison: Comparison) -> list[float]:
    """The median seconds a call of `ours`, of `plain` and of any `pallas`, each jitted.

    They take turns, so that a busy machine slows all, but each turn is several calls long, so
    that one's idle threads do not spin through another's time.
    """
    given = comparison.ours, comparison.plain, comparison.pallas
    functions = [jax.jit(function) for function in given if function is not None]
    arguments = jax.device_put(comparison.arguments)

    def check(found: jax.Array, expected: jax.Array) -> None:
        pair = np.asarray(found, np.float64), np.asarray(expected, np.float64)
        np.testing.assert_allclose(*pair, rtol=0, atol=comparison.tolerance, equal_nan=False)

    def compile_anew(function: Callable[..., Any], *arguments: Any) -> None:
        jax.jit(lambda *arguments: function(*arguments)).lower(*arguments).compile()

    for function in functions[::2]:
        jax.tree.map(check, function(*arguments), functions[1](*arguments))
    timed = [functools.partial(compile_anew, each) for each in given[: comparison.compiling]]
    timed += functions[comparison.compiling :]
    samples: list[list[float]] = [[] for _ in timed]
    for _ in range(_ROUNDS):
        for function, seconds in zip(timed, samples, strict=True):
            deadline = time.perf_counter() + _SECONDS_A_ROUND
            while (start := time.perf_counter()) < deadline:
                jax.block_until_ready(function(*arguments))
                seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]


@contextlib.contextmanager
def devices(count: int) -> Iterator[None]:
    """Restarts the CPU back end, since the other benchmarks want all its threads for one device."""
    before = jax.config.jax_num_cpu_devices
    try:
        clear_backends()
        jax.config.update("jax_num_cpu_devices", count)
        yield
    finally:
        clear_backends()
        jax.config.update("jax_num_cpu_devices", before)
