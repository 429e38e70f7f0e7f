"""What happens when a kernel uses a name that the language here lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_nki.ir.errors import KernelError


class MissingNameError(KernelError, AttributeError):
    pass


def missing_name_handler(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for one of the `nki` modules."""

    def refuse(name: str) -> Any:
        raise MissingNameError(
            f"jax_nki has no {module}.{name}; check its spelling, or pass out_shape= to "
            "jax_nki.kernel to leave this kernel to AWS's compiler"
        )

    return refuse
