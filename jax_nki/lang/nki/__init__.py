"""The `nki` package as a kernel sees it while it is recorded.

`jax_nki/nki_package.py` adds the functions that run a kernel, such as `nki.simulate`.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

from jax_nki.ir.errors import KernelError, KernelWarning
from jax_nki.lang.calls import missing_name_handler
from jax_nki.lang.nki import collectives, compiler, dtype, isa, language, lnc, typing

_OPTIONS = {"compile_config", "specialization_config", "mode"}  # AWS ignores `mode`.


class Kernel:
    """A function marked `@nki.jit`. Another kernel may call it, which inlines it."""

    def __init__(self, func: Callable[..., Any], lnc: int | None = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc
        self._options: dict[str, object] = {}

    def __getitem__(self, lnc: int) -> Self:
        """Returns this kernel with its LNC degree set."""
        if lnc not in (1, 2):
            raise KernelError(f"the LNC degree is {lnc!r}; use 1 or 2", self.func.__name__)
        kernel = copy.copy(self)
        kernel.lnc = lnc
        return kernel

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.func(*args, **kwargs)

    @classmethod
    def jit(cls, fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        """Marks a function as a kernel. Options are kept for AWS's compiler."""
        if refused := sorted(kwargs.keys() - _OPTIONS):
            warnings.warn(
                f"NKI 0.7 and later refuse nki.jit's {', '.join(refused)}; leave that out, and "
                "choose the chip and the LNC degree with jax_nki.target",
                KernelWarning,
                stacklevel=2,
            )
        kwargs = {name: x for name, x in kwargs.items() if name in _OPTIONS - {"mode"}}
        if fn is None:
            return functools.partial(cls.jit, **kwargs)
        if isinstance(fn, Kernel) and not kwargs:
            return fn
        kernel = copy.copy(fn) if isinstance(fn, Kernel) else cls(fn)
        kernel._options = kernel._options | kwargs
        return kernel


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
