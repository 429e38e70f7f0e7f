"""The limits that stop a runaway recording.

They hold whatever `check` says.
"""

from jax_nki.ir.chips import Chip
from jax_nki.ir.errors import KernelError
from jax_nki.ir.values import Tensor

MAX_STATEMENTS = 5_000_000  # Of each kind, on each core. AWS's compiler is reported to stop here.
MAX_NESTING = 16
MAX_RANK = 32


def check_tensor(tensor: Tensor, chip: Chip) -> None:
    if len(tensor.shape) > MAX_RANK:
        raise KernelError(
            f"a tensor has {len(tensor.shape)} dimensions, but the limit is {MAX_RANK}; "
            "merge some of them"
        )
    if tensor.nbytes > chip.hbm_bytes:
        raise KernelError(f"{tensor} takes {beyond_hbm(tensor.nbytes, chip)}")


def beyond_hbm(nbytes: int, chip: Chip) -> str:
    return (
        f"{nbytes / 2**30:,.1f} GiB, but a whole {chip.name} chip has {chip.hbm_bytes >> 30} GiB "
        "of HBM; shard the work over more devices, or do it in pieces"
    )
