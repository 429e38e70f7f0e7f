"""The rule for each primitive that compiles. Importing a module registers its rules."""

from . import callbacks, control, cores, elementwise, indexing, kernels, reductions, shapes  # noqa: F401
