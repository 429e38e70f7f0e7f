"""`nki.isa`: the chip's instructions. Most come straight from their descriptions in `ir`."""

from jax_nki.ir.errors import KernelError
from jax_nki.ir.instructions import cores, elementwise
from jax_nki.lang import calls, queries, scalars
from jax_nki.lang.nki.isa import constants
from jax_nki.lang.nki.isa.constants import *  # noqa: F403

tensor_engine = constants.engine.tensor
vector_engine = constants.engine.vector
scalar_engine = constants.engine.scalar
gpsimd_engine = constants.engine.gpsimd
unknown_engine = constants.engine.unknown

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

sendrecv = calls.described_by(cores.sendrecv, calls.sendrecv)
tensor_scalar = calls.recording(elementwise.tensor_scalar, calls.bypass_missing_op)
calls.export_instructions("isa", globals())
__getattr__ = calls.missing_name_handler("nki.isa")
