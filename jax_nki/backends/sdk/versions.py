"""Which releases of NKI and JAX go together, and what to do about any other."""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator
from types import ModuleType

import jax

from jax_nki.backends.sdk import modules
from jax_nki.backends.sdk.modules import aws_nki, nki_lock, replace_nki
from jax_nki.ir.errors import KernelError
from jax_nki.ir.program import Program
from jax_nki.lang import nki as our_nki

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


def require() -> Version:
    """The installed NKI release, as (major, minor).

    Raises:
      ImportError: AWS's package is missing, or does not go with this package or this JAX.
    """
    aws = aws_nki()
    if aws is None:
        state = (
            f"fails to import with {modules.import_failure!r}"
            if modules.import_failure
            else "is not installed"
        )
        raise ImportError(
            f"Lowering for Neuron needs AWS's nki package, 0.7 or 0.8, which {state} "
            f"(the one on PyPI is an empty placeholder). Run: {_INSTALL}"
        ) from modules.import_failure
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


def installed_version() -> str | None:
    """The installed NKI release, such as "0.7", if there is one and it is supported."""
    release = _numbers(_version_text(aws))[:2] if (aws := aws_nki()) else ()
    return _dotted(release) if release in SUPPORTED_JAX else None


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
def importing_our_kernels() -> Iterator[None]:
    """Makes `nki` name our package, unless a supported release of AWS's package is installed."""
    aws = modules.import_aws()
    if aws is not None and _numbers(_version_text(aws))[:2] in SUPPORTED_JAX:
        yield
        return
    with nki_lock:
        theirs = replace_nki(our_nki.MODULES)
        try:
            yield
        finally:
            replace_nki(theirs)
