"""`nki.compiler`: the options that `nki.jit` passes to AWS's compiler. They do nothing here."""

import types

from jax_nki.lang.missing import refusing_other_names


class CompileConfig(types.SimpleNamespace):
    """For `nki.jit(compile_config=...)`."""


class SpecializationConfig(types.SimpleNamespace):
    """For `nki.jit(specialization_config=...)`."""


__getattr__ = refusing_other_names("nki.compiler")
