"""`nki.compiler`: the options that `nki.jit` passes to AWS's compiler. They do nothing here."""

import types

from jax_nki.lang.calls import missing_name_handler


class CompileConfig(types.SimpleNamespace):
    """For `nki.jit(compile_config=...)`."""


class SpecializationConfig(types.SimpleNamespace):
    """For `nki.jit(specialization_config=...)`."""


__getattr__ = missing_name_handler("nki.compiler")
