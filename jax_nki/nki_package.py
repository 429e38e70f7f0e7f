"""What `import nki` gives when AWS's package is absent: the language, and ways to run a kernel."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jax_nki.ir.errors import KernelError
from jax_nki.lang import nki
from jax_nki.lang.calls import missing_name_handler
from jax_nki.lang.nki import collectives, compiler, dtype, isa, language, lnc, typing
from jax_nki.lang.recorder import is_recording
from jax_nki.ops.simulator import Call, MultiRankExecutionError, run_on_numpy

__all__ = [
    "Kernel",
    "MultiRankExecutionError",
    "collectives",
    "compiler",
    "dtype",
    "execute",
    "isa",
    "jit",
    "language",
    "lnc",
    "multi_rank_execute",
    "multi_rank_simulate",
    "simulate",
    "typing",
]


class Kernel(nki.Kernel):
    """A function marked `@nki.jit`. Under `NKI_SIMULATOR=1`, calling it simulates it."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if is_recording():
            return self.func(*args, **kwargs)
        if os.environ.get("NKI_SIMULATOR") == "1":
            return simulate(self)(*args, **kwargs)
        raise KernelError(
            "AWS's nki package is not installed, so it cannot be called directly; "
            f"call jax_nki.kernel({self.func.__name__})(...)",
            self.func.__name__,
        )


jit = Kernel.jit


def simulate(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` as a function of NumPy arrays, run on the CPU. It changes the inputs that it writes.

    As in AWS's simulator, the target is trn3 unless something names another.
    """

    @functools.wraps(kernel, updated=())
    def simulated(*args: object, **kwargs: object) -> Any:
        return run_on_numpy(kernel, [(args, kwargs)])[0]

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
    return run_on_numpy(kernel, [by_rank[rank] for rank in range(world_size)])


def _needs_a_chip(name: str, alternative: str) -> NoReturn:
    raise KernelError(
        f"nki.{name} runs on a chip, through AWS's nki package, which is not installed; "
        f"use nki.{alternative}"
    )


def execute(kernel: Callable[..., Any], *args: object, **kwargs: object) -> NoReturn:
    """Raises, since only AWS's package can run a kernel on a chip without a framework."""
    _needs_a_chip("execute", "simulate")


def multi_rank_execute(
    kernel: Callable[..., Any], *, world_size: int, per_rank_inputs: Any
) -> NoReturn:
    """Raises, since only AWS's package can run a kernel on a chip without a framework."""
    _needs_a_chip("multi_rank_execute", "multi_rank_simulate")


MODULES = nki.MODULES | {"nki": sys.modules[__name__]}
__getattr__ = missing_name_handler("nki")
