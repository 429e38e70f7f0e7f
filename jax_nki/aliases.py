"""Importing this module makes `import nki` work where AWS's packages are absent."""

import importlib
import pkgutil

from jax_nki import kernels
from jax_nki.backends import sdk

# The kernels need only the language. They come first because `nki.simulate` is built on them.
with sdk.importing_our_kernels():
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
sdk.install_nki(importlib.import_module("jax_nki.nki_package").MODULES)
sdk.install_neuronxcc()
