"""How far the chip's activation functions may be from the truth, and where they are valid.

Errors are in units of float32's last place. Where a third party has measured a band of inputs on
trn2, that figure stands, and elsewhere AWS's bound. `docs/accuracy.md` has the sources.
"""

import math
from typing import NamedTuple

from jax_nki.ir.enums import engine


class Band(NamedTuple):
    """The inputs from `low` to `high`, and the largest error on them."""

    low: float
    high: float
    ulps: int


def _everywhere(ulps: int) -> tuple[Band, ...]:
    return (Band(-math.inf, math.inf, ulps),)


def _by_exponent(*rows: tuple[int, int, int]) -> tuple[Band, ...]:
    return tuple(Band(2.0**low, 2.0**high, ulps) for low, high, ulps in rows)


# The first band that holds an input applies. An input that none holds is invalid.
SCALAR_ENGINE = {
    **dict.fromkeys(("gelu", "tanh", "mish", "erf"), _everywhere(4)),
    **dict.fromkeys(("silu", "silu_dx"), _everywhere(32)),
    **dict.fromkeys(
        ("sigmoid", "gelu_dx", "gelu_apprx_tanh", "gelu_apprx_sigmoid", "softplus"), _everywhere(40)
    ),
    "gelu_apprx_sigmoid_dx": _everywhere(4096),
    "erf_dx": _everywhere(400),
    "exp": _everywhere(22),
    "sin": (Band(-math.pi, math.pi, 4),),
    "arctan": (Band(-math.pi / 2, math.pi / 2, 4),),
    # The measurement says only "near 1". This takes the binade on each side.
    "log": _by_exponent((-1, 1, 8445), (-64, 64, 396)),
    "sqrt": _by_exponent((-52, 52, 7), (-84, -52, 185), (-116, 118, 65536)),
    "rsqrt": _by_exponent(
        (-32, 32, 7),
        (32, 52, 1044),
        (52, 80, 21408),
        (80, 97, 32878),
        (-64, -32, 10904),
        (-87, -64, 349157),
    ),
    "reciprocal": (Band(-(2.0**42), -(2.0**-42), 122), Band(2.0**-42, 2.0**42, 122)),
}
# GpSimd's other functions are within a unit, as the executor's are.
GPSIMD = {
    **dict.fromkeys(("sigmoid", "softplus"), _everywhere(3)),
    **dict.fromkeys(("log", "log1p"), _everywhere(2)),
    "silu": _everywhere(4),
}


def bands(function: str, unit: object) -> tuple[Band, ...]:
    """The errors of an activation function on that engine; none if it is accurate there."""
    return (GPSIMD if unit is engine.gpsimd else SCALAR_ENGINE).get(function, ())
