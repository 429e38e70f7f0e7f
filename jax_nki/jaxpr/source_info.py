"""Finds what the user wrote to get an equation: the line, and the JAX function that it calls."""

import contextlib
import functools
import inspect
import os
import re
import sys
import threading
import traceback
import types
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.source_info_util import SourceInfo

_PACKAGES = (os.path.dirname(jax.__file__), os.path.dirname(os.path.dirname(__file__)))
_PLUMBING = (functools.__file__, contextlib.__file__, threading.__file__)
_LIBRARIES = (*(folder + os.sep for folder in _PACKAGES), *_PLUMBING)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_STANDARD = ("<frozen", os.path.dirname(os.__file__) + os.sep)
_PUBLIC_MODULE = re.compile(r"jax\.(debug|image|lax|nn|numpy|ops|random|scipy)(\.[a-z]\w*)*")


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_users(self) -> bool:
        """Whether it is outside Python's own library and all installed packages."""
        return not (self.file.startswith(_STANDARD) or _INSTALLED.search(self.file))


def line_of(equation: JaxprEqn) -> SourceLine | None:
    """Returns the user's line. Inside a function that JAX has jitted, an equation has none."""
    return _read(equation.source_info.traceback)[0]


def function_of(equation: JaxprEqn) -> str | None:
    """Names the JAX function that the user's line called, such as "jax.random.key"."""
    source = equation.source_info
    inlined = _PUBLIC_MODULE.search(str(source.name_stack))
    return _read(source.traceback)[1] or (inlined[0] if inlined else None)


def has_own_line(source: SourceInfo, caller: SourceInfo) -> bool:
    """Whether `source` has a line that is at least as useful as its caller's."""
    line, _ = _read(source.traceback)
    if line is None or line.is_users:
        return line is not None
    outer, _ = _read(caller.traceback)
    return outer is None or not outer.is_users


def inherit(source: SourceInfo, caller: SourceInfo | None) -> SourceInfo:
    """Gives an equation with no line of the user's the line of the equation that encloses it.

    That replaces its traceback, so the name stack takes note of the JAX function that it is in.
    """
    if caller is None or has_own_line(source, caller):
        return source
    _, function = _read(source.traceback)
    names = caller.name_stack + source.name_stack
    return caller.replace(name_stack=names.extend(function) if function else names)


@functools.cache
def no_line() -> Any:
    """Returns a traceback with no line of the user's, as that of a new thread is."""
    found: list[object] = []
    thread = threading.Thread(target=lambda: found.append(source_info_util.current().traceback))
    thread.start()
    thread.join()
    return found[0]


def current_line() -> SourceLine:
    """Returns the line of the equation that JAX is transforming or lowering, or the caller's."""
    return _read(source_info_util.current().traceback)[0] or _calling_line()


def line_near(jaxpr: Jaxpr) -> SourceLine:
    """Returns the first line within a jaxpr, or else the line that is having it compiled."""
    return _first_line(jaxpr) or _calling_line()


@functools.lru_cache(maxsize=4096)
def _read(frames: Any) -> tuple[SourceLine | None, str | None]:
    """Returns a traceback's innermost user line, and the JAX function that it leads to.

    A line of an installed library, which the user cannot mend, is taken only if there is no other.
    """
    function, nearest = None, None
    for code, instruction in zip(*frames.raw_frames(), strict=True) if frames else ():
        if not code.co_filename.startswith(_LIBRARIES):
            line = SourceLine(code.co_filename, frames.code_addr2line(code, instruction))
            if line.is_users:
                return line, function
            nearest = nearest or line
        elif nearest is None:
            function = _public_name(code) or function
    return nearest, function


@functools.cache
def _public_name(code: types.CodeType) -> str | None:
    """Returns the name under which JAX exports a function, unless it only runs other functions."""
    if code.co_name.startswith("_") or "control_flow" in code.co_filename:
        return None
    for module in _public_modules(len(sys.modules)):
        exported = vars(module).get(code.co_name)
        if callable(exported) and getattr(inspect.unwrap(exported), "__code__", None) is code:
            return f"{module.__name__}.{code.co_name}"
    return None


@functools.lru_cache(maxsize=1)
def _public_modules(_modules_imported: int) -> list[types.ModuleType]:
    return [sys.modules[name] for name in sorted(filter(_PUBLIC_MODULE.fullmatch, [*sys.modules]))]


def _calling_line() -> SourceLine:
    frames = traceback.walk_stack(None)
    calls = [SourceLine(frame.f_code.co_filename, line) for frame, line in frames]
    return next((call for call in calls if not call.file.startswith(_LIBRARIES)), calls[-1])


def _first_line(jaxpr: Jaxpr) -> SourceLine | None:
    for equation in jaxpr.eqns:
        inside = map(_first_line, jaxprs_in_params(equation.params))
        if line := next(filter(None, inside), None) or line_of(equation):
            return line
    return None
