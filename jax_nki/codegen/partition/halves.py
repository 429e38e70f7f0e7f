"""Which of an equation's ways suit two cores."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_nki.codegen import tuning
from jax_nki.codegen.lower.narrowing import has_wide_values
from jax_nki.codegen.ways import COMBINERS, SEARCH, Way, types_in, ways_of


def halving_ways(equation: JaxprEqn) -> list[Way]:
    """An equation that has none is computed by both cores."""
    if has_wide_values(equation):
        return []
    types = types_in(equation)
    return [way for way in ways_of(equation) if has_halves(way, types) and _suits(equation, way)]


def has_halves(way: Way, types: Sequence[ShapedArray]) -> bool:
    pairs = zip(types, way.operands + way.results, strict=True)
    return way.fits(types, 2) and all(aval.size for aval, axis in pairs if axis is not None)


def _suits(equation: JaxprEqn, way: Way) -> bool:
    types, params = types_in(equation), equation.params
    if way.combines is None:
        return True
    if way.combines == SEARCH:
        length = types[0].shape[way.operands[0] or 0]
        return bool(length >= max(tuning.LONG_ROW, 8 * params.get("k", 1)))
    if equation.primitive is lax.dot_general_p:
        rounds_sums = isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        is_plain = types[0].dtype == types[1].dtype and not rounds_sums
        return is_plain and all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in types)
    # Other dtypes would round twice.
    return way.combines in COMBINERS.values() and types[0].dtype in (np.float32, np.int32)
