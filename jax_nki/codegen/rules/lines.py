"""Finds the user's line to blame for an equation."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_nki.ir.errors import Location

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LIBRARIES = tuple(folder + os.sep for folder in (os.path.dirname(jax.__file__), _PACKAGE))
_LIBRARIES += (functools.__file__, contextlib.__file__)


def line_of(equation: JaxprEqn) -> Location | None:
    """Within a function of JAX's own there is none, and the caller's serves."""
    frames = equation.source_info.traceback
    if frames is None:
        return None
    for code, instruction in zip(*frames.raw_frames(), strict=True):
        if not code.co_filename.startswith(_LIBRARIES):
            return Location(code.co_filename, frames.code_addr2line(code, instruction))
    return None


def line_near(jaxpr: Any) -> Location | None:
    """The first line within a jaxpr, or else the call that is having it compiled."""
    frames = traceback.walk_stack(None)
    calls = (Location(frame.f_code.co_filename, line) for frame, line in frames)
    outside = (call for call in calls if not call.file.startswith(_LIBRARIES))
    return _first_line(jaxpr) or next(outside, None)


def _first_line(jaxpr: Any) -> Location | None:
    for equation in jaxpr.eqns:
        inside = map(_first_line, jaxprs_in_params(equation.params))
        if location := next(filter(None, inside), None) or line_of(equation):
            return location
    return None
