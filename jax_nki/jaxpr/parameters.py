"""Detects parameters that we do not account for, since a later JAX may add one that matters."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from jax_nki import compat

_PLACEMENT = ("sharding", "out_sharding")  # A kernel sees only one device's data.


def unknown_parameter(
    name: str, params: Mapping[str, object], known: Collection[str] | None = None
) -> str | None:
    """Returns a message about the first parameter of a primitive that is not `known`, if any.

    `known` defaults to the entry in `compat.PARAMETERS`; with neither, nothing is checked. A
    parameter that is None is accepted, because JAX uses None to keep a primitive's old meaning.
    """
    known = compat.PARAMETERS.get(name, params) if known is None else known
    for key, value in params.items():
        if key not in known and key not in _PLACEMENT and value is not None:
            return (
                f"{name} has the parameter {key}={value!r}, which jax_nki does not know; leave "
                "that option out, or compute this outside the loop or branch"
            )
    return None
