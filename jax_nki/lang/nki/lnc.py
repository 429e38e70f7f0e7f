"""`nki.lnc`: instructions between the two cores of a device."""

from jax_nki.lang.missing import refusing_other_names
from jax_nki.lang.nki import isa

core_barrier = isa.core_barrier

__getattr__ = refusing_other_names("nki.lnc")
