"""`nki.language`: tensors, dtypes, loops and tile arithmetic."""

from jax_nki.ir import dtypes, enums
from jax_nki.ir.instructions import functions
from jax_nki.lang import (
    calls,
    composites,
    control,
    grids,
    indexing,
    memory,
    objects,
    operations,
    paired,
    queries,
    tensor,
)
from jax_nki.lang.missing import refusing_other_names

DType = dtypes.DType
MemoryRegion = enums.MemoryRegion
NKIObject = objects.NKIObject
NkiTensor = tensor.NkiTensor

sbuf = enums.SBUF
psum = enums.PSUM
hbm = private_hbm = enums.PRIVATE_HBM
shared_hbm = enums.SHARED_HBM
is_hbm = memory.is_hbm
is_on_chip = memory.is_on_chip
is_psum = memory.is_psum
is_sbuf = memory.is_sbuf

ndarray = memory.ndarray
empty_like = grids.empty_like
full = memory.full
ones = memory.ones
zeros = memory.zeros
zeros_like = memory.zeros_like
shared_constant = memory.shared_constant
shared_identity_matrix = composites.shared_identity_matrix
rand = composites.rand
random_seed = composites.random_seed
load = memory.load
load_transpose2d = memory.load_transpose2d
store = memory.store
ds = indexing.ds
broadcast_to = operations.broadcast_to
expand_dims = operations.expand_dims

NkiGrid = grids.NkiGrid
NkiTileGrid = grids.NkiTileGrid
NkiBlockGrid = grids.NkiBlockGrid
tiles = grids.tiles
blocks = grids.blocks
alloc_tiles = grids.alloc_tiles
alloc_blocks = grids.alloc_blocks

static_range = affine_range = sequential_range = control.static_range
dynamic_range = control.dynamic_range
fori_loop = control.fori_loop
while_loop = control.while_loop
if_else = control.if_else
no_reorder = control.no_reorder

device_print = calls.recording(functions.device_print)
profiler_region_open = paired.profiler_region_open
profiler_region_close = paired.profiler_region_close

tile_size = queries.TileSize()
program_id = queries.program_id
num_programs = queries.num_programs
program_ndim = queries.program_ndim

# Several of these names are Python's too, so they come last.
globals().update(dtypes.BY_NAME, bool_=dtypes.bool_, range=control.static_range)
globals().update(operations.OPERATIONS)
__getattr__ = refusing_other_names("nki.language")
