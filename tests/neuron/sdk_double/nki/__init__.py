"""A test double of AWS's `nki` package, as releases 0.7 and 0.8 are documented to behave.

`NKI_DOUBLE_VERSION` picks the release. It really runs the kernel that it is handed, holds each call
to `_signatures`, and borrows jax_nki's recorder to work out shapes. It compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable

from nki import _tracer, collectives, compiler, isa, language

if _tracer.IS_08:
    from nki import lnc  # noqa: F401

__all__ = ["collectives", "compiler", "isa", "jit", "language"]
__version__ = _tracer.VERSION


@dataclasses.dataclass(frozen=True)
class Kernel:
    func: Callable
    lnc: int = 1
    options: dict = dataclasses.field(default_factory=dict, compare=False)

    def __getitem__(self, lnc):
        if lnc not in (1, 2):
            raise ValueError(f"lnc must be 1 or 2, not {lnc!r}")
        return dataclasses.replace(self, lnc=lnc)

    def __call__(self, *args, **kwargs):
        if _tracer.is_tracing():
            return self.func(*args, **kwargs)
        from nki import _bridge

        return _bridge.call(self, args, kwargs)


def jit(fn=None, **kwargs):
    if "lnc" in kwargs:
        raise TypeError("nki.jit takes no lnc; use kernel[lnc]")
    return functools.partial(jit, **kwargs) if fn is None else Kernel(fn, options=kwargs)
