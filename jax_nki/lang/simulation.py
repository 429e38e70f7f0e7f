"""AWS's ways of running a kernel without a framework. `ops/simulator.py` does the running."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jax_nki.ir.errors import KernelError

Call = tuple[tuple[Any, ...], dict[str, Any]]

# Takes a kernel and a call for each rank, and gives each rank's results. It needs JAX.
runner: Callable[[Callable[..., Any], Sequence[Call]], list[Any]]


class MultiRankExecutionError(Exception):
    """Some ranks failed; `rank_failures` holds the exception of each."""

    def __init__(self, rank_failures: dict[int, Exception]) -> None:
        super().__init__("\n".join(f"rank {rank}: {why}" for rank, why in rank_failures.items()))
        self.rank_failures = rank_failures


def simulate(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` as a function of NumPy arrays, run on the CPU. It changes the inputs that it writes.

    As in AWS's simulator, the target is trn3 unless something names another.
    """

    @functools.wraps(kernel, updated=())
    def simulated(*args: Any, **kwargs: Any) -> Any:
        return runner(kernel, [(args, kwargs)])[0]  # noqa: F821

    return simulated


def multi_rank_simulate(
    kernel: Callable[..., Any],
    *,
    world_size: int,
    per_rank_inputs: Mapping[int, Call] | Sequence[Call],
) -> list[Any]:
    """Simulates `kernel` on each rank's `(args, kwargs)`, and returns each rank's results.

    The ranks' arrays must agree in shape and dtype, and their other arguments in value. It takes a
    CPU device for each rank.
    """
    calls = per_rank_inputs if isinstance(per_rank_inputs, Mapping) else enumerate(per_rank_inputs)
    by_rank = dict(calls)
    if not by_rank or by_rank.keys() != set(range(world_size)):
        raise ValueError(
            f"per_rank_inputs is for ranks {sorted(by_rank)}, but world_size is {world_size}; "
            "give one (args, kwargs) pair for each rank"
        )
    return runner(kernel, [by_rank[rank] for rank in range(world_size)])  # noqa: F821


def _needs_a_chip(name: str, alternative: str) -> NoReturn:
    raise KernelError(
        f"nki.{name} runs on a chip, through AWS's nki package, which is not installed; "
        f"use nki.{alternative}"
    )


def execute(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
    """Raises, since only AWS's package can run a kernel on a chip without a framework."""
    _needs_a_chip("execute", "simulate")


def multi_rank_execute(
    kernel: Callable[..., Any], *, world_size: int, per_rank_inputs: Any
) -> NoReturn:
    """Raises, since only AWS's package can run a kernel on a chip without a framework."""
    _needs_a_chip("multi_rank_execute", "multi_rank_simulate")
