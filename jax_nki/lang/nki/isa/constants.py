"""`nki.isa.constants`: where older kernels find the enumerations."""

# ruff: noqa: F401
from jax_nki.ir.enums import (
    dge_mode,
    dma_engine,
    engine,
    matmul_perf_mode,
    nc_version,
    oob_mode,
    reduce_cmd,
)
