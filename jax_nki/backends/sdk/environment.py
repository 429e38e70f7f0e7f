"""Reads and sets the chip and LNC degree, which AWS's tools take from the environment."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jax_nki.backends.sdk.modules import nki_lock
from jax_nki.ir.chips import Target

_CHIP_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
_LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_CHIP_BY_SETTING = {
    **dict.fromkeys(("trn1", "inf2", "gen2"), "trn1"),
    **dict.fromkeys(("trn2", "gen3"), "trn2"),
    **dict.fromkeys(("trn3", "gen4"), "trn3"),
}


def device_target() -> tuple[str | None, int | None]:
    """The chip and LNC degree of the Neuron device, or else of AWS's environment variables."""
    try:
        kind = jax.devices("neuron")[0].device_kind
    except RuntimeError:  # There is no such back end.
        kind = ""
    if match := re.fullmatch(r"nc_v([234])(d?)", kind, re.IGNORECASE):
        return _CHIP_BY_SETTING[f"gen{match[1]}"], 2 if match[2] else 1
    with nki_lock:
        return _setting(_CHIP_VARIABLE, _CHIP_BY_SETTING), _setting(_LNC_VARIABLE, {"1": 1, "2": 2})


def _setting(variable: str, meanings: Mapping[str, Any]) -> Any:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in meanings:
        raise ValueError(
            f"{variable} is {os.environ[variable]!r}; unset it, or use one of {', '.join(meanings)}"
        )
    return meanings.get(value)


@contextlib.contextmanager
def using_aws(target: Target) -> Iterator[None]:
    """While this lasts, `nki` is AWS's package on every thread, and compiles for `target`."""
    if os.environ.get("NKI_SIMULATOR") == "1":
        raise ValueError(
            "NKI_SIMULATOR is '1', which sends kernels to AWS's simulator, outside XLA; "
            "unset it to lower for Neuron"
        )
    with nki_lock:
        before = os.environ.get(_CHIP_VARIABLE)
        os.environ[_CHIP_VARIABLE] = target.chip.name  # nki.jit takes the chip in no other way.
        try:
            yield
        finally:
            if before is None:
                del os.environ[_CHIP_VARIABLE]
            else:
                os.environ[_CHIP_VARIABLE] = before
