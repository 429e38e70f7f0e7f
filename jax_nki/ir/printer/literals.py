"""Constants, as NKI source."""

import enum
import json
import math
import textwrap
from collections.abc import Iterable

import numpy as np

from jax_nki.ir.dtypes import DType, bool_
from jax_nki.ir.enums import MemoryRegion
from jax_nki.ir.operators import Operator
from jax_nki.ir.values import Tensor


def literal(value: object) -> str:
    """An expression for exactly `value`."""
    if isinstance(value, DType):
        return "nl.bool_" if value is bool_ else f"nl.{value}"
    if isinstance(value, Operator):
        return f"nl.{value}"
    if isinstance(value, MemoryRegion):
        return f"nl.{value.name}"
    if isinstance(value, enum.Enum):
        return f"nisa.{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and not math.isfinite(value):
        sign = "-" if math.copysign(1, value) < 0 else ""
        return f"{sign}math.{'nan' if math.isnan(value) else 'inf'}"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, list):
        return list_of(map(literal, value))
    if value is None or isinstance(value, int | float):
        return repr(value)
    raise TypeError(f"the printer has no spelling for {value!r}")


def list_of(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def constant_array(tensor: Tensor) -> str:
    """A NumPy array with the bits of a constant tensor."""
    assert tensor.constant is not None
    name = tensor.dtype.storage.name
    lines = textwrap.wrap(tensor.constant.hex(), 88)
    digits = "".join(f'        "{line}"\n' for line in lines)
    return (
        f"np.frombuffer(\n    bytearray.fromhex(\n{digits}    ),\n"
        f"    dtype={'np' if hasattr(np, name) else 'ml_dtypes'}.{name},\n"
        f").reshape({literal(tensor.shape)})"
    )
