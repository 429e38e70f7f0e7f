"""`nki.dtype`: where older kernels find the element types. They also use it as an annotation."""

from jax_nki.ir import dtypes
from jax_nki.lang.calls import missing_name_handler

globals().update(dtypes.BY_NAME, bool_=dtypes.bool_)
__getattr__ = missing_name_handler("nki.dtype")
