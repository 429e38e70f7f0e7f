"""Makes the double's functions from the table of signatures."""

import contextlib
import functools
import os
import re
import threading
from inspect import Parameter, Signature

VERSION = os.environ.get("NKI_DOUBLE_VERSION", "0.8.0")
IS_08 = not VERSION.startswith("0.7")

# These only compute with Python values, so they also work outside a kernel.
_PURE = ("affine_range", "ds", "sequential_range", "static_range")
_state = threading.local()


def is_tracing():
    return getattr(_state, "tracing", False)


@contextlib.contextmanager
def tracing():
    _state.tracing = True
    try:
        yield
    finally:
        _state.tracing = False


def signatures(table, is_08=IS_08):
    def present(word):
        return is_08 or not word.startswith("+")

    def parameter(word):
        default = None if word.endswith("=") else Parameter.empty
        return Parameter(word.strip("+="), Parameter.POSITIONAL_OR_KEYWORD, default=default)

    return {
        name.lstrip("+"): Signature([parameter(word) for word in words.split() if present(word)])
        for name, words in re.findall(r"(\+?\w+)\(([^)]*)\)", table)
        if present(name)
    }


def functions(module, table):
    return {name: _function(module, name, each) for name, each in signatures(table).items()}


def recorder_module(name):
    from jax_nki.lang.nki import MODULES  # Late, since importing jax_nki imports this package.

    return MODULES[name]


def _function(module, name, signature):
    def call(*args, **kwargs):
        if not is_tracing() and name not in _PURE:
            raise RuntimeError(f"AWS's {module}.{name} was called outside AWS's tracer")
        given = signature.bind(*args, **kwargs).arguments
        if "replica_group" in given:
            group = recorder_module("nki.collectives").ReplicaGroup
            given["replica_group"] = group(given["replica_group"]._value)
        if body := given.get("body_fun"):
            given["body_fun"] = lambda value: body(_without_arithmetic(value))
        return _without_arithmetic(getattr(recorder_module(module), name)(**given))

    call.__module__, call.__name__, call.__qualname__ = module, name, name
    call.__signature__ = signature
    return call


def _without_arithmetic(value):
    if type(value) is recorder_module("nki.isa").VirtualRegister:
        value.__class__ = _strict_register()
    return value


@functools.cache
def _strict_register():
    def refuse(self, *args):
        raise TypeError("a VirtualRegister has no arithmetic, and no value in Python")

    names = ["bool", "index", "neg", "add", "radd", "sub", "rsub", "mul", "rmul", "lt", "gt"]
    methods = {f"__{name}__": refuse for name in names}
    return type("VirtualRegister", (recorder_module("nki.isa").VirtualRegister,), methods)
