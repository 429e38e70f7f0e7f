"""`nki.compiler`: the options that `nki.jit` passes to AWS's compiler. A CPU run ignores them."""

import enum
import types

from jax_nki.lang.calls import missing_name_handler

AddressRotation = enum.Enum(
    "AddressRotation", {"AUTO": "auto", "ENABLE": "enable", "DISABLE": "disable"}
)
Allocation = enum.Enum("Allocation", "COLORING LINEAR")
AllocationMode = enum.Enum("AllocationMode", "RING FAST MAX_REUSE")
OptLevel = enum.Enum("OptLevel", "O0 O1 O2")
SchedulingHeuristic = enum.Enum("SchedulingHeuristic", "ASAP CRITICAL_PATH DMA_PREFETCH TRIVIAL")


class CompileConfig(types.SimpleNamespace):
    """For `nki.jit(compile_config=...)`."""


class SpecializationConfig(types.SimpleNamespace):
    """For `nki.jit(specialization_config=...)`."""


__getattr__ = missing_name_handler("nki.compiler")
