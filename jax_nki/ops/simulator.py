"""Runs kernels on NumPy arrays, for `nki.simulate` and `nki.multi_rank_simulate`."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_nki.backends import sdk
from jax_nki.faults import KernelFault, check_faults
from jax_nki.jaxpr.masks import merge_by_mask
from jax_nki.lang.tensor import NkiTensor
from jax_nki.modes import current_mode, target
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.sharding import per_rank
from jax_nki.ops.statics import by_value

Call = tuple[tuple[Any, ...], dict[str, Any]]  # One rank's `(args, kwargs)`.


class MultiRankExecutionError(Exception):
    """Some ranks failed; `rank_failures` holds the exception of each."""

    def __init__(self, rank_failures: dict[int, Exception]) -> None:
        super().__init__("\n".join(f"rank {rank}: {why}" for rank, why in rank_failures.items()))
        self.rank_failures = rank_failures


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and value.ndim > 0


@functools.lru_cache(maxsize=64)
def _returning_inputs(function: Callable[..., Any], lnc: int | None) -> Callable[..., Any]:
    """A JAX function that gives the kernel's results, and its tensors as it left them."""

    @functools.wraps(function)
    def with_inputs(*args: Any, **kwargs: Any) -> tuple[Any, list[NkiTensor]]:
        tensors = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, NkiTensor)]
        return function(*args, **kwargs), tensors

    return kernel(with_inputs, lnc=lnc)


def _arrays_by_rank(calls: Sequence[Call]) -> list[list[Any]]:
    def outline(call: Call) -> Any:
        leaves, tree = jax.tree.flatten(call)
        return tree, by_value([(x.shape, x.dtype) if _is_array(x) else x for x in leaves])

    for rank, call in enumerate(calls[1:], 1):
        if outline(call) != outline(calls[0]):
            raise ValueError(
                f"the arguments of rank {rank} differ from those of rank 0; give every rank "
                "arrays of the same shapes and dtypes, and the same other arguments"
            )
    return [list(filter(_is_array, jax.tree.leaves(call))) for call in calls]


def _on_mesh(run: Callable[..., Any], arrays: list[list[Any]]) -> Any:
    """Calls `run` on each rank's arrays, with a device for each rank, and stacks the results."""
    devices = jax.devices("cpu")[: len(arrays)]
    if len(devices) < len(arrays):
        raise RuntimeError(
            f"world_size is {len(arrays)}, but JAX has {len(devices)} CPU device(s); before using "
            f"JAX, call jax.config.update('jax_num_cpu_devices', {len(arrays)})"
        )
    mesh = jax.sharding.Mesh(np.array(devices), "ranks")
    return per_rank(run, mesh)(*map(np.stack, zip(*arrays, strict=True)))


def _raise_faults() -> None:
    try:
        check_faults()
    except KernelFault as fault:
        failures: dict[int, Exception] = {}
        for line in str(fault).splitlines():
            if found := re.search(r"\(on device (\d+)\)", line):
                failures[int(found[1])] = KernelFault(line)
        raise MultiRankExecutionError(dict(sorted(failures.items()))) from fault


def run_on_numpy(fn: Callable[..., Any], calls: Sequence[Call]) -> list[Any]:
    """Each rank's results. The NumPy arrays that the kernel wrote to are updated."""
    arrays = _arrays_by_rank(calls)
    function = _returning_inputs(*sdk.unwrap(fn))
    leaves, tree = jax.tree.flatten(calls[0])

    def run(*tensors: Any) -> Any:
        merged = merge_by_mask([_is_array(x) for x in leaves], tensors, leaves)
        args, kwargs = jax.tree.unflatten(tree, merged)
        return function(*args, **kwargs)

    with target(current_mode().chip or "trn3"), jax.default_device(jax.devices("cpu")[0]):  # type: ignore[arg-type]
        if len(calls) == 1:
            by_rank = [jax.tree.map(np.array, run(*map(np.asarray, arrays[0])))]
        else:
            stacked = jax.tree.map(np.array, _on_mesh(run, arrays))
            _raise_faults()
            by_rank = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(calls))]
    for before, (_, after) in zip(arrays, by_rank, strict=True):
        # All are compared first, since one array may have been passed twice.
        pairs = zip(before, after, strict=True)
        changed = [(x, new) for x, new in pairs if x.astype(new.dtype).tobytes() != new.tobytes()]
        for array, new in changed:
            if isinstance(array, np.ndarray):
                array[...] = new
    return [results for results, _ in by_rank]
