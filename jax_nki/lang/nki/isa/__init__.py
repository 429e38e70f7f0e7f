"""`nki.isa`: the chip's instructions. Most come straight from their descriptions in `ir`."""

from jax_nki.ir.errors import KernelError
from jax_nki.ir.instructions import accumulating, elementwise
from jax_nki.lang import calls, queries, scalars
from jax_nki.lang.missing import missing_name_handler
from jax_nki.lang.nki.isa import constants

dge_mode = constants.dge_mode
dma_engine = constants.dma_engine
engine = constants.engine
matmul_perf_mode = constants.matmul_perf_mode
nc_version = constants.nc_version
oob_mode = constants.oob_mode
reduce_cmd = constants.reduce_cmd

tensor_engine = engine.tensor
vector_engine = engine.vector
scalar_engine = engine.scalar
gpsimd_engine = engine.gpsimd
unknown_engine = engine.unknown

NkiInstruction = calls.NkiInstruction
NkiValidationError = KernelError
get_nc_version = queries.get_nc_version
get_nc_sub_version = queries.get_nc_sub_version

NkiScalar = scalars.NkiScalar
VirtualRegister = scalars.VirtualRegister
register_alloc = scalars.register_alloc
register_load = scalars.register_load
register_move = scalars.register_move
register_store = scalars.register_store
scalar_alu = scalars.scalar_alu
scalar_load = scalars.scalar_load
scalar_store = scalars.scalar_store

scalar_tensor_tensor = calls.recording(accumulating.scalar_tensor_tensor, calls.drop_dtype)
tensor_scalar = calls.recording(elementwise.tensor_scalar, calls.bypass_missing_op)
calls.export_instructions("isa", globals())
__getattr__ = missing_name_handler("nki.isa")
