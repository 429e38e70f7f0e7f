"""Printed kernels as modules in real files, which is where AWS's tools look for source."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import tempfile
import types
from pathlib import Path


def load_module(source: str) -> types.ModuleType:
    """The module with this source, backed by a file named after its content."""
    content = source.encode()
    name = f"jax_nki_kernel_{hashlib.sha256(content).hexdigest()[:32]}"
    path = _directory() / f"{name}.py"
    if not path.is_file() or path.read_bytes() != content:
        _write_atomically(path, content)
    module = sys.modules.get(name)
    if module is None or module.__file__ != str(path):
        module = types.ModuleType(name)
        module.__file__ = str(path)
        # What runs is the text in hand, whatever happens to the file.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        sys.modules[name] = module
    return module


def _write_atomically(path: Path, content: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _directory() -> Path:
    """The user's cache directory, or a temporary one if that cannot be had to ourselves."""
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_nki")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory.
        return _temporary_directory()
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    is_usable = is_private and os.access(directory, os.W_OK)
    return directory.absolute() if is_usable else _temporary_directory()


@functools.cache
def _temporary_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="jax_nki_"))
