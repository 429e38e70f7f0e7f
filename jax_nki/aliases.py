"""Makes NKI's modules importable where AWS's packages are absent. Importing this does it."""

import importlib
import pkgutil

from jax_nki import kernels
from jax_nki.backends.neuron import sdk
from jax_nki.lang.legacy import install_neuronxcc_typing

sdk.install_nki()
install_neuronxcc_typing()
with sdk.importing_our_kernels():
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
