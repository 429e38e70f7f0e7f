"""The `nki` package as a kernel sees it while it is recorded.

`jax_nki/nki_package.py` adds the functions that run a kernel, such as `nki.simulate`.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

from jax_nki.ir.errors import KernelError
from jax_nki.lang.calls import missing_name_handler
from jax_nki.lang.nki import collectives, compiler, dtype, isa, language, lnc, typing


class Kernel:
    """A function marked `@nki.jit`. Another kernel may call it, which inlines it."""

    def __init__(self, func: Callable[..., Any], lnc: int | None = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc

    def __getitem__(self, lnc: int) -> Self:
        """Returns this kernel with its LNC degree set."""
        if lnc not in (1, 2):
            raise KernelError(f"the LNC degree is {lnc!r}; use 1 or 2", self.func.__name__)
        return type(self)(self.func, lnc)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.func(*args, **kwargs)

    @classmethod
    def jit(cls, fn: Callable[..., Any] | None = None, **kwargs: object) -> Any:
        """Marks a function as a kernel. Options are for AWS's compiler, and do nothing here."""
        if fn is None:
            return cls.jit
        return fn if isinstance(fn, Kernel) else cls(fn)


jit = Kernel.jit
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
__getattr__ = missing_name_handler("nki")
