"""Testing the Neuron path with no SDK: a double of AWS's `nki`, and checks on what is lowered.

from neuron_double import assert_neuron_accepts, installed, lower_for_neuron

with installed() as double:
    text = lower_for_neuron(fun, x)
assert_neuron_accepts(text)
assert double.calls[0].program.target.lnc == 1
"""

import base64
import contextlib
import importlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax

from jax_nki.lang.operations import Operation

# The folder that holds the double as a package called `nki`; put it on a subprocess's path.
PACKAGE_PATH = Path(__file__).parent / "neuron" / "sdk_double"
CUSTOM_CALL = "AwsNeuronCustomNativeKernel"

# XLA and Shardy resolve these before the Neuron compiler sees the module.
_ANNOTATIONS = {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"}
_REFUSED = {
    "a loop": r"stablehlo\.while",
    "a conditional": r"stablehlo\.(case|if)\b",
    "a dynamic shape": r"tensor<[\dx]*\?",
    "a 64-bit, complex, float4 or FNUZ type": r"tensor<[\dx]*(u?i64|f64|complex|f4|f8\w*FNUZ)",
    "reduce_precision": r"stablehlo\.reduce_precision",
    "a variadic reduction": r"%\w+:\d+ = stablehlo\.reduce\(",
    "an integer dot": r"stablehlo\.dot.*-> tensor<[\dx]*u?i\d+>",
    "Threefry": r"threefry",
}


class Double:
    """The installed double.

    Attributes:
      nki: The package.
      calls: For each kernel call that reached it: `.function`, `.statics`, `.options`, `.program`.
    """

    def __init__(self):
        self.nki = importlib.import_module("nki")
        self.calls = importlib.import_module("nki._bridge").CALLS


def _is_replaced(name):
    return name.partition(".")[0] == "nki" or name.startswith("jax_nki_kernel_")


@contextlib.contextmanager
def installed(version="0.8.0", *, jax_version="0.10.0", chip="trn2", lnc=1):
    """Makes the double the `nki` package, on a host whose environment names `chip` and `lnc`.

    JAX claims `jax_version` meanwhile, so that tests pass on releases that no SDK supports.
    """
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_replaced(name)}
    settings = {"NEURON_PLATFORM_TARGET_OVERRIDE": chip, "NEURON_LOGICAL_NC_CONFIG": lnc}
    try:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, NKI_DOUBLE_VERSION=version, XDG_CACHE_HOME=cache),
            mock.patch.dict(Operation.twins),
            mock.patch.object(sys, "path", [str(PACKAGE_PATH), *sys.path]),
            mock.patch.object(jax, "__version__", jax_version),
        ):
            for name, value in settings.items():
                os.environ[name] = "" if value is None else str(value)
            yield Double()
    finally:
        for name in list(filter(_is_replaced, sys.modules)):
            del sys.modules[name]
        sys.modules.update(hidden)


def lower_for_neuron(fun, *args):
    """The StableHLO of `fun` for Neuron. Arguments may be `jax.ShapeDtypeStruct`s."""
    # A new function each time, so that JAX never answers from an earlier lowering.
    traced = jax.jit(lambda *operands: fun(*operands)).trace(*args)
    return traced.lower(lowering_platforms=("neuron",)).as_text()


def kernel_calls(text):
    """The config of each NKI call in a module: `func_name`, `grid`, `platform_target`, ..."""
    configs = re.findall(rf'@{CUSTOM_CALL}\(.*?backend_config = "([^"]*)"', text)
    return [json.loads(base64.b64decode(config)) for config in configs]


def assert_neuron_accepts(text):
    """Fails if a module has something that AWS lists as unsupported on Neuron.

    It refuses even static loops, since an NKI call inside one is not known to work.
    """
    code = re.sub(r"dense<[^>]*> : tensor<\d+x\d+xi64>", "", text)  # Replica groups.
    found = [what for what, pattern in _REFUSED.items() if re.search(pattern, code)]
    targets = set(re.findall(r"custom_call @\"?([\w.]+)", text)) - {CUSTOM_CALL, *_ANNOTATIONS}
    found += [f"the custom call {target}" for target in sorted(targets)]
    assert not found, f"Neuron does not support {', '.join(found)}, in:\n{text}"
