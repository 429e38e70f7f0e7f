"""`profile`: what the kernels in a function really did, counted by the executor as it ran."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jax_nki.backends import cpu
from jax_nki.faults import raising_faults, wait_for_devices
from jax_nki.modes import current_mode
from jax_nki.profiling.report import Report, report_of
from jax_nki.profiling.stand_ins import stand_in

__all__ = ["Report", "profile"]


def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fun(*args, **kwargs)` simulated, on CPU, and reports what its kernels did.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> import nki.language as nl
    >>> @jax_nki.kernel
    ... def double(x):
    ...     out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    ...     nl.store(out, nl.multiply(nl.load(x), 2.0))
    ...     return out
    >>> report = jax_nki.profile(double, jnp.ones((128, 4096)))
    >>> report.executed, report.hbm_bytes, report.bound
    (3, 4194304, 'DMA')

    The executor counts as it runs, so a kernel that XLA removed from a jitted `fun` is not in the
    report, and a loop counts for the trips that it took. Kernels that other threads run meanwhile
    are counted too.

    An argument, or a leaf of one, may be a `jax.ShapeDtypeStruct`. It stands for zeros, with its
    sharding if it has one, and takes no memory.

    Raises:
      RuntimeError: A kernel faulted.
    """
    wait_for_devices()
    args, kwargs = _with_stand_ins(args), _with_stand_ins(kwargs)
    simulated = dataclasses.replace(current_mode(), simulate=True)
    with cpu.recorded_runs() as runs, simulated.restored(), raising_faults():
        result = fun(*args, **kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
            raise TypeError(
                "profile runs its function, so it cannot be traced; call it outside jit"
            )
        jax.block_until_ready(result)
    return report_of(result, runs)


def _with_stand_ins(tree: Any) -> Any:
    """Rebuilds only those containers that hold an abstract array, since `fun` may mutate others."""

    def is_concrete(node: Any) -> bool:
        return not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(node))

    return jax.tree.map(stand_in, tree, is_leaf=is_concrete)
