"""NKI kernels as JAX primitives, on AWS Trainium and on CPU.

Without AWS's `nki` package, importing this one also makes `import nki` work.
"""

from jax_nki import primitives
from jax_nki.backends.neuron.sdk import install_nki as _install_nki
from jax_nki.faults import check_faults
from jax_nki.ir.errors import KernelError, KernelWarning
from jax_nki.modes import simulate, target
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.sharding import replica_groups

__all__ = [
    "KernelError",
    "KernelWarning",
    "check_faults",
    "kernel",
    "primitives",
    "replica_groups",
    "simulate",
    "target",
]

_install_nki()
