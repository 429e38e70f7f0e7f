"""Times two functions side by side."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_ROUNDS = 5
_SECONDS_A_ROUND = 0.3


class Comparison(NamedTuple):
    """`ours` should match `plain` within `tolerance`, in at most `goal` times its time."""

    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: Sequence[Any]
    goal: float
    tolerance: float = 0


def measure(comparison: Comparison) -> tuple[float, float]:
    """The median seconds a call of `ours` and of `plain`, both jitted and already compiled.

    They take turns, so that a busy machine slows both, but each turn is several calls long, so
    that one's idle threads do not spin through the other's time.
    """
    functions = jax.jit(comparison.ours), jax.jit(comparison.plain)
    arguments = jax.device_put(comparison.arguments)

    def check(found: jax.Array, expected: jax.Array) -> None:
        pair = np.asarray(found, np.float64), np.asarray(expected, np.float64)
        np.testing.assert_allclose(*pair, rtol=0, atol=comparison.tolerance, equal_nan=False)

    jax.tree.map(check, *(function(*arguments) for function in functions))
    samples: tuple[list[float], list[float]] = [], []
    for _ in range(_ROUNDS):
        for function, seconds in zip(functions, samples, strict=True):
            deadline = time.perf_counter() + _SECONDS_A_ROUND
            while (start := time.perf_counter()) < deadline:
                jax.block_until_ready(function(*arguments))
                seconds.append(time.perf_counter() - start)
    return statistics.median(samples[0]), statistics.median(samples[1])
