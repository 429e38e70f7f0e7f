"""Makes NKI's modules importable where AWS's packages are absent. Importing this does it."""

from jax_nki.backends.neuron.sdk import install_nki
from jax_nki.lang.legacy import install_neuronxcc_typing

install_nki()
install_neuronxcc_typing()
