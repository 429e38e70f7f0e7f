"""`nki.collectives`: communication between ranks."""

from collections.abc import Callable

from jax_nki.ir import dtypes
from jax_nki.ir.instructions import collectives as specs
from jax_nki.ir.instructions import group_collectives
from jax_nki.ir.spec import Spec
from jax_nki.ir.values import RegisterKind
from jax_nki.lang.calls import described_by, export_instructions, missing_name_handler, split
from jax_nki.lang.objects import ReplicaGroup, rg_partition_op
from jax_nki.lang.scalars import NkiScalar, emit_with_result


def _rank_query(spec: Spec) -> Callable[..., NkiScalar]:
    def query(*args: object, **kwargs: object) -> NkiScalar:
        return NkiScalar(emit_with_result(spec, dtypes.int32, RegisterKind.RANK, *args, **kwargs))

    return described_by(spec, query)


rank_id = _rank_query(specs.rank_id)
collective_permute_implicit_current_processing_rank_id = _rank_query(
    specs.collective_permute_implicit_current_processing_rank_id
)
all_gather_v_prepare, all_gather_v_trigger = split(group_collectives.all_gather_v)
all_to_all_v_prepare, all_to_all_v_trigger = split(group_collectives.all_to_all_v)

export_instructions("collectives", globals())
__all__ = ["ReplicaGroup", "rg_partition_op"]
__all__ += [name for name in dir() if name.startswith(("all_", "collective_", "rank_", "reduce_"))]
__getattr__ = missing_name_handler("nki.collectives")
