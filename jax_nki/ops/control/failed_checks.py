"""Makes a fault of a run-time check that failed in a generated kernel."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_nki.faults import fault_recorder
from jax_nki.jaxpr.checks import Check, failed_check
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.ops.control.analysis import is_inexact

_POISONED_INTEGER = 4  # As in the executor's faults.


def poisoned_if_failed(
    name: str, checks: Sequence[Check], platform: str, *results: Array
) -> Arrays:
    """Takes a kernel's results, of which the last is its error code, and returns the others."""
    code = results[-1].reshape(())
    if platform == "cpu":
        report = functools.partial(_report, fault_recorder(), name, checks)
        lax.cond(code != 0, lambda: jax.debug.callback(report, code), lambda: None)
    return [
        jnp.where(code != 0, jnp.nan if is_inexact(x) else _POISONED_INTEGER, x)
        for x in results[:-1]
    ]


def _report(record: Callable[[str], None], name: str, checks: Sequence[Check], code: Array) -> None:
    check, exception = failed_check(checks, int(code))
    where = f" at {check.line}" if check.line else ""
    # What follows a blank line is usually advice on catching the exception, which was not raised.
    said = (
        str(exception).partition("\n\n")[0]
        if exception
        else f"it reached {check.callback.primitive.name}, and the chip cannot call the host"
    )
    record(f"kernel '{name}'{where}: a run-time check failed, so the results are poisoned: {said}")
