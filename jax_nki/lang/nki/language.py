"""`nki.language`: tensors, dtypes, loops and tile arithmetic."""

# ruff: noqa: F401
from jax_nki.ir import dtypes, enums
from jax_nki.ir.dtypes import DType
from jax_nki.ir.enums import MemoryRegion
from jax_nki.ir.instructions import functions
from jax_nki.lang import calls, control, operations, queries
from jax_nki.lang.calls import missing_name_handler, profiler_region_close, profiler_region_open
from jax_nki.lang.composites import rand, random_seed, shared_identity_matrix
from jax_nki.lang.control import dynamic_range, fori_loop, if_else, no_reorder, while_loop
from jax_nki.lang.grids import (
    NkiBlockGrid,
    NkiGrid,
    NkiTileGrid,
    alloc_blocks,
    alloc_tiles,
    blocks,
    empty_like,
    tiles,
)
from jax_nki.lang.indexing import ds
from jax_nki.lang.memory import (
    full,
    is_hbm,
    is_on_chip,
    is_psum,
    is_sbuf,
    load,
    load_transpose2d,
    ndarray,
    ones,
    shared_constant,
    store,
    zeros,
    zeros_like,
)
from jax_nki.lang.objects import NKIObject
from jax_nki.lang.operations import broadcast_to, expand_dims
from jax_nki.lang.queries import num_programs, program_id, program_ndim
from jax_nki.lang.tensor import NkiTensor

sbuf = enums.SBUF
psum = enums.PSUM
hbm = private_hbm = enums.PRIVATE_HBM
shared_hbm = enums.SHARED_HBM

static_range = affine_range = sequential_range = control.static_range
device_print = calls.recording(functions.device_print)
tile_size = queries.TileSize()
# Several of these names are Python's too, so they come last.
globals().update(dtypes.BY_NAME, bool_=dtypes.bool_, range=control.static_range)
globals().update(operations.OPERATIONS)
__getattr__ = missing_name_handler("nki.language")
