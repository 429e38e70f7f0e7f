"""All contact with AWS's Neuron SDK. Importing this package starts no JAX back end."""

# ruff: noqa: F401
from jax_nki.backends.sdk.calls import device_target, launch, to_aws, unwrap, using_aws
from jax_nki.backends.sdk.modules import install_nki, recording_with_our_nki
from jax_nki.backends.sdk.retired import install_neuronxcc
from jax_nki.backends.sdk.versions import (
    check_features,
    importing_our_kernels,
    installed_version,
    require,
)
