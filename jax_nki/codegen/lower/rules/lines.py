"""Finds the user's line to blame for an equation."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_nki.ir.errors import Location

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LIBRARIES = tuple(folder + os.sep for folder in (os.path.dirname(jax.__file__), _PACKAGE))
_LIBRARIES += (functools.__file__, contextlib.__file__)


def line_of(equation: JaxprEqn) -> Location | None:
    """Within a function of JAX's own there is none, and the caller's serves."""
    return _user_line(equation.source_info.traceback)


def current_line() -> Location:
    """The line of the equation that JAX is transforming or lowering, or else of the caller."""
    return _user_line(source_info_util.current().traceback) or _calling_line()


def line_near(jaxpr: Any) -> Location:
    """The first line within a jaxpr, or else the call that is having it compiled."""
    return _first_line(jaxpr) or _calling_line()


def _user_line(frames: Any) -> Location | None:
    if frames is None:
        return None
    for code, instruction in zip(*frames.raw_frames(), strict=True):
        if not code.co_filename.startswith(_LIBRARIES):
            return Location(code.co_filename, frames.code_addr2line(code, instruction))
    return None


def _calling_line() -> Location:
    frames = traceback.walk_stack(None)
    calls = [Location(frame.f_code.co_filename, line) for frame, line in frames]
    return next((call for call in calls if not call.file.startswith(_LIBRARIES)), calls[-1])


def _first_line(jaxpr: Any) -> Location | None:
    for equation in jaxpr.eqns:
        inside = map(_first_line, jaxprs_in_params(equation.params))
        if location := next(filter(None, inside), None) or line_of(equation):
            return location
    return None
