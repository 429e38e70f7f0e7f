"""The compiled executor, loaded on first use. Its side of these calls is `csrc/api/c_api.cc`."""

import ctypes
import functools
import os
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from pathlib import Path

import jax

FFI_TARGET = "jax_nki_execute"
REPORT_TARGET = "jax_nki_report"
# `make sanitize` builds a library of its own, and names it in this variable.
PATH = Path(os.environ.get("JAX_NKI_EXECUTOR") or Path(__file__).with_name("libexecutor.so"))

_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_int64)


def cpu_level() -> str:
    """The vector instructions in use: the CPU's best, unless `JAX_NKI_CPU_LEVEL` names less."""
    return _load()[1]


def validate(encoded: bytes) -> int:
    """Decodes a program without running it, and returns how many bytes of workspace it needs.

    Raises:
      ValueError: The program is malformed.
    """
    return _call(_load()[0], "jax_nki_validate", encoded, c_size_t(len(encoded)))[0]


def run_standalone(encoded: bytes, budget: int) -> None:
    """Decodes a program and runs it briefly on zeros, without XLA, as fuzzing needs.

    Raises:
      ValueError: The program is malformed, faults, or has a buffer or operand over `budget`.
    """
    _call(_load()[0], "jax_nki_run_standalone", encoded, c_size_t(len(encoded)), c_int64(budget))


def take_faults() -> list[bytes]:
    if not _load.cache_info().currsize:  # Nothing has run, and a Neuron user may never load it.
        return []
    return _call(_load()[0], "jax_nki_take_faults")[1]


def take_segments(keep_recording: bool) -> bytes:
    """What has run since the last call, as `csrc/runtime/journal.h` lays it out."""
    return _call(_load()[0], "jax_nki_take_segments", c_bool(keep_recording))[1][0]


def _call(functions: ctypes.CDLL, name: str, *arguments: object) -> tuple[int, list[bytes]]:
    given: list[bytes] = []
    sink = _Sink(lambda data, size: given.append(ctypes.string_at(data, size) if size else b""))
    function = getattr(functions, name)
    function.restype = c_int64
    result = function(sink, *arguments)
    if result < 0:
        raise ValueError(given[-1].decode(errors="replace"))
    return result, given


@functools.cache
def _load() -> tuple[ctypes.CDLL, str]:
    """Returns the library, and the CPU level that it chose."""
    if not PATH.exists():
        raise ImportError(
            f"jax_nki's CPU executor has not been built ({PATH} is missing); "
            "run `pip install -e .` in the source tree"
        )
    functions = ctypes.CDLL(str(PATH))
    _, (level,) = _call(functions, "jax_nki_initialize", c_void_p(_sgemm()))
    for name in (FFI_TARGET, REPORT_TARGET):
        handler = jax.ffi.pycapsule(getattr(functions, name))
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return functions, level.decode()


def _sgemm() -> int:
    """The address of SciPy's `sgemm`, which is also where jaxlib finds its BLAS."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sgemm"]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
