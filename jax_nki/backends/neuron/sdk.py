"""The adapter to AWS's Neuron SDK. Importing it starts no JAX back end."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax

from jax_nki.backends.neuron.redirection import Redirection, belongs_to_aws, is_under_nki
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType, bool_
from jax_nki.ir.enums import MemoryRegion, Token, nc_version
from jax_nki.ir.errors import KernelError
from jax_nki.ir.program import Program
from jax_nki.lang import nki as our_nki
from jax_nki.lang.operations import Operation

Version = tuple[int, ...]

# For each NKI release, the oldest and newest JAX that its SDK supports.
SUPPORTED_JAX: dict[Version, tuple[Version, Version]] = {
    (0, 7): ((0, 10, 0), (0, 10, 0)),
    (0, 8): ((0, 10, 0), (0, 11, 2)),
}
_INSTALL = (
    "pip install 'jax_nki[neuron]' --extra-index-url=INDEX, where INDEX is the package index "
    "in AWS's Neuron setup guide"
)
_CHIP_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
_LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_CHIP_BY_SETTING = {
    **dict.fromkeys(("trn1", "inf2", "gen2"), "trn1"),
    **dict.fromkeys(("trn2", "gen3"), "trn2"),
    **dict.fromkeys(("trn3", "gen4"), "trn3"),
}

# Held while `nki` means our facade, and while AWS's tracer runs, which needs it to mean theirs.
_lock = threading.RLock()
_redirection: Redirection | None = None
_import_failure: Exception | None = None


def install_nki() -> None:
    """Makes `import nki` resolve to our facade, unless AWS's package is installed."""
    global _import_failure
    try:
        if hasattr(importlib.import_module("nki"), "jit"):
            return
    except Exception as failure:  # A broken SDK must not stop CPU runs; `require` reports it.
        is_absent = isinstance(failure, ModuleNotFoundError) and failure.name == "nki"
        _import_failure = None if is_absent else failure
    _replace_nki(our_nki.MODULES)


def _replace_nki(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """Makes `modules` all that is imported of `nki`, and returns what was."""
    before = {name: sys.modules.pop(name) for name in list(sys.modules) if is_under_nki(name)}
    sys.modules.update(modules)
    return before


@contextlib.contextmanager
def importing_our_kernels() -> Iterator[None]:
    """Hides an unsupported NKI, which may lack what our kernels import, behind our facade."""
    aws = _aws_nki()
    if aws is None or _numbers(_version_text(aws))[:2] in SUPPORTED_JAX:
        yield
        return
    with _lock:
        theirs = _replace_nki(our_nki.MODULES)
        try:
            yield
        finally:
            _replace_nki(theirs)


def _aws_nki() -> ModuleType | None:
    with _lock:
        module = _redirection.aws if _redirection else sys.modules.get("nki")
    return module if module is not our_nki and hasattr(module, "jit") else None


def unwrap(fn: Callable[..., Any]) -> tuple[Callable[..., Any], int | None]:
    """The function under any `@nki.jit`, ours or AWS's, and the LNC degree in its brackets."""
    if isinstance(fn, our_nki.Kernel):
        inner, lnc = fn.func, fn.lnc
    elif belongs_to_aws(type(fn)) and hasattr(fn, "func"):
        inner, lnc = fn.func, getattr(fn, "lnc", None)
        # AWS's default degree is not a choice that the user made.
        aws = _aws_nki()
        if aws is not None and lnc == getattr(aws.jit(inner), "lnc", None):
            lnc = None
    else:
        return fn, None
    function, inner_lnc = unwrap(inner)
    return function, lnc or inner_lnc


@contextlib.contextmanager
def recording_with_our_nki(function: Callable[..., Any]) -> Iterator[Callable[[Any], Any]]:
    """While this lasts, `function` and its helpers call our facade, though they imported AWS's.

    Yields:
      A function that does the same for a value, such as the kernel's static arguments.
    """
    global _redirection
    aws = _aws_nki()
    if aws is None:
        yield lambda value: value
        return
    with _lock:
        if _redirection is not None:
            _redirection.reach(function)
            yield _redirection.reach
            return
        _redirection = Redirection(aws)
        try:
            with _redirection.applied():
                _redirection.reach(function)
                yield _redirection.reach
        finally:
            _redirection = None


def to_aws(value: Any) -> Any:
    """AWS's counterpart of one of our dtypes, enumerators, operators or groups; else `value`."""
    if isinstance(value, DType):
        return getattr(_module("language"), "bool_" if value is bool_ else value)
    if isinstance(value, MemoryRegion):
        return getattr(_module("language"), value.name)
    if isinstance(value, Token | nc_version):
        return getattr(getattr(_module("isa"), type(value).__name__), value.name)
    if isinstance(value, Operation):
        return getattr(_module("language"), value.__name__)
    if isinstance(value, our_nki.MODULES["nki.collectives"].ReplicaGroup):
        return _module("collectives").ReplicaGroup([list(group) for group in value._groups])
    return value


def _module(name: str) -> ModuleType:
    with _lock:
        return importlib.import_module(f"nki.{name}")


def device_target() -> tuple[str | None, int | None]:
    """The chip and LNC degree of the Neuron device, or else of AWS's environment variables."""
    try:
        kind = jax.devices("neuron")[0].device_kind
    except RuntimeError:  # There is no such back end.
        kind = ""
    if match := re.fullmatch(r"nc_v([234])(d?)", kind, re.IGNORECASE):
        return _CHIP_BY_SETTING[f"gen{match[1]}"], 2 if match[2] else 1
    with _lock:
        return _setting(_CHIP_VARIABLE, _CHIP_BY_SETTING), _setting(_LNC_VARIABLE, {"1": 1, "2": 2})


def _setting(variable: str, meanings: Mapping[str, Any]) -> Any:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in meanings:
        raise ValueError(
            f"{variable} is {os.environ[variable]!r}; unset it, or use one of {', '.join(meanings)}"
        )
    return meanings.get(value)


def require() -> Version:
    """The installed NKI release, as (major, minor).

    Raises:
      ImportError: AWS's package is missing, or does not go with this package or this JAX.
    """
    aws = _aws_nki()
    if aws is None:
        state = (
            f"fails to import with {_import_failure!r}" if _import_failure else "is not installed"
        )
        raise ImportError(
            f"Lowering for Neuron needs AWS's nki package, 0.7 or 0.8, which {state} "
            f"(the one on PyPI is an empty placeholder). Run: {_INSTALL}"
        ) from _import_failure
    found = _version_text(aws)
    release = _numbers(found)[:2]
    if release not in SUPPORTED_JAX:
        raise ImportError(
            f"Lowering for Neuron needs NKI 0.7 or 0.8, but the version installed is {found}. "
            f"Run: {_INSTALL}"
        )
    oldest, newest = SUPPORTED_JAX[release]
    if not oldest <= _numbers(jax.__version__) <= newest:
        wanted = _dotted(newest) if oldest == newest else f"{_dotted(oldest)} to {_dotted(newest)}"
        raise ImportError(
            f"The Neuron SDK with NKI {found} supports JAX {wanted}, not {jax.__version__}. "
            f"Run: pip install jax=={_dotted(newest)} jaxlib=={_dotted(newest)}"
        )
    return release


def check_features(program: Program) -> None:
    """Refuses a program that the installed NKI is too old for, at the line that makes it so."""
    if require() < (0, 8):
        for feature, location in program.needs_nki_08.items():
            raise KernelError(
                f"{feature} needs NKI 0.8, but NKI 0.7 is installed; "
                "install Neuron SDK 2.34, or do without it",
                program.name,
                location,
            )


def _version_text(aws: ModuleType) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return str(getattr(aws, "__version__", None) or importlib.metadata.version("nki"))
    return "unknown"


def _numbers(version: str) -> Version:
    match = re.match(r"\d+(\.\d+){0,2}", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


@contextlib.contextmanager
def using_aws(target: Target) -> Iterator[None]:
    """While this lasts, `nki` is AWS's package on every thread, and compiles for `target`."""
    if os.environ.get("NKI_SIMULATOR") == "1":
        raise ValueError(
            "NKI_SIMULATOR is '1', which sends kernels to AWS's simulator, outside XLA; "
            "unset it to lower for Neuron"
        )
    with _lock:
        before = os.environ.get(_CHIP_VARIABLE)
        os.environ[_CHIP_VARIABLE] = target.chip.name  # nki.jit takes the chip in no other way.
        try:
            yield
        finally:
            if before is None:
                del os.environ[_CHIP_VARIABLE]
            else:
                os.environ[_CHIP_VARIABLE] = before


def launch(
    function: Callable[..., Any], target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[jax.Array]:
    """Calls a plain function through AWS's `nki.jit`, and flattens whatever that returns."""
    with using_aws(target):
        kernel = importlib.import_module("nki").jit(function)
        return jax.tree.leaves(kernel[target.lnc](*args, **kwargs))
