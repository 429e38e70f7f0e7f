"""A probe is one test of the self-test. These are its type and the helpers that probes share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from jax_nki.selftest import suspects


class Probe(NamedTuple):
    """`run` returns what it found, or raises.

    If `is_question`, AWS does not promise that it works, so a chip's refusal only means "no".
    `variables` are added to the environment of its process.
    """

    run: Callable[[], str]
    is_question: bool = False
    variables: tuple[tuple[str, str], ...] = ()


class Skip(Exception):
    """The probe cannot run on these devices; the message says why."""


class WrongResult(Exception):
    """The devices gave a wrong result."""


def devices() -> Sequence[Any]:
    """The Neuron devices, or failing those the CPU's."""
    return jax.devices() if jax.default_backend() == "neuron" else jax.devices("cpu")


def mesh_of(**sizes: int) -> Mesh:
    """A mesh of every device. One size may be -1."""
    known = abs(math.prod(sizes.values()))
    if len(devices()) < 2 or len(devices()) % known:
        wanted = f"a multiple of {known}" if known > 1 else "2 or more"
        raise Skip(f"it needs {wanted} devices, not {len(devices())}")
    grid = np.array(devices()).reshape(tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def expect(found: Any, expected: Any, what: str, tolerance: float = 0) -> float:
    """The largest difference, relative to the largest value, if it is within `tolerance`."""
    worst = 0.0
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        if a.shape != b.shape:
            raise WrongResult(f"{what} has the shape {a.shape}, not {b.shape}")
        error = np.abs(a - b).max() / max(np.abs(b).max(), 1e-30)
        if not error <= tolerance:
            raise WrongResult(f"{what} is off by {error:.1e} of its largest value")
        worst = max(worst, float(error))
    suspects.clear()
    return worst


def compare(
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    *args: np.ndarray,
    gradient: bool = True,
    tolerance: float = 1e-4,
) -> str:
    """Compares an op, its `vmap` and its gradient on the devices with plain JAX on the CPU."""
    floats = tuple(i for i, arg in enumerate(args) if arg.dtype == np.float32)
    lanes = [np.stack([arg, -arg if i in floats else arg // 2]) for i, arg in enumerate(args)]

    def differentiated(function: Callable[..., Any]) -> Any:
        return jax.grad(lambda *args: jnp.square(function(*args)).sum(), floats)

    forms: dict[str, Any] = {"value": (lambda function: function, args), "vmap": (jax.vmap, lanes)}
    if gradient:
        forms["gradient"] = (differentiated, args)
    worst = 0.0
    for name, (transform, operands) in forms.items():
        found = jax.jit(transform(ours))(*operands)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.jit(transform(plain))(*operands)
        worst = max(worst, expect(found, expected, f"the {name}", tolerance=tolerance))
    return f"{', '.join(forms)}: {f'off by {worst:.0e} at most' if worst else 'exact'}"
