"""What `import nki` gives when AWS's package is absent, and what kernels see while recorded."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jax_nki.ir.errors import KernelError
from jax_nki.lang.missing import refusing_other_names
from jax_nki.lang.nki import collectives, compiler, dtype, isa, language, lnc, typing
from jax_nki.lang.recorder import is_recording
from jax_nki.lang.simulation import (
    MultiRankExecutionError,
    execute,
    multi_rank_execute,
    multi_rank_simulate,
    simulate,
)

__all__ = [
    "Kernel",
    "MultiRankExecutionError",
    "collectives",
    "compiler",
    "dtype",
    "execute",
    "isa",
    "jit",
    "language",
    "lnc",
    "multi_rank_execute",
    "multi_rank_simulate",
    "simulate",
    "typing",
]


class Kernel:
    """A function marked `@nki.jit`. Another kernel may call it, which inlines it."""

    def __init__(self, func: Callable[..., Any], lnc: int | None = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc

    def __getitem__(self, lnc: int) -> Kernel:
        """This kernel at an LNC degree."""
        if lnc not in (1, 2):
            raise KernelError(f"the LNC degree is {lnc!r}; use 1 or 2", self.func.__name__)
        return Kernel(self.func, lnc)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_recording():
            if os.environ.get("NKI_SIMULATOR") == "1":
                return simulate(self)(*args, **kwargs)
            name = self.func.__name__
            raise KernelError(
                f"AWS's nki package is not installed, so it cannot be called directly; "
                f"call jax_nki.kernel({name})(...)",
                name,
            )
        return self.func(*args, **kwargs)


def jit(fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Marks a function as a kernel. The options are for AWS's compiler, and do nothing here."""
    if fn is None:
        return jit
    return fn if isinstance(fn, Kernel) else Kernel(fn)


MODULES: dict[str, ModuleType] = {
    "nki": sys.modules[__name__],
    "nki.collectives": collectives,
    "nki.compiler": compiler,
    "nki.dtype": dtype,
    "nki.isa": isa,
    "nki.isa.constants": isa.constants,
    "nki.language": language,
    "nki.lnc": lnc,
    "nki.typing": typing,
}

__getattr__ = refusing_other_names("nki")
