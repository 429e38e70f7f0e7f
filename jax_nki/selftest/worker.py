"""Runs one probe in this process, and prints its outcome as the last line, in JSON.

Earlier lines name the kernels that are about to run, so that they are known after a crash too.
"""

import importlib.metadata
import json
import os
import platform
import sys
import warnings
from typing import Any

import jax

import jax_nki
from jax_nki.backends import sdk
from jax_nki.backends.cpu.library import cpu_level
from jax_nki.demo import CPU_DEVICES
from jax_nki.modes import current_mode
from jax_nki.selftest import arithmetic, generated, ops, suspects, unknowns
from jax_nki.selftest.probe import Skip, WrongResult, devices

PROBES = dict(  # The questions come last, since a refusal may leave a runtime unfit for the next.
    sorted(
        (ops.PROBES | generated.PROBES | arithmetic.PROBES | unknowns.PROBES).items(),
        key=lambda item: item[1].is_question,
    )
)
ENVIRONMENT = "environment"
_PACKAGES = ("jax_nki", "jax", "jaxlib", "nki", "jax-neuronx", "libneuronxla", "neuronx-cc")
_VARIABLES = (
    "NEURON_CC_FLAGS",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_PLATFORM_TARGET_OVERRIDE",
    "NEURON_RT_STOCHASTIC_ROUNDING_EN",
    "NEURON_RT_VISIBLE_CORES",
    "NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU",
)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_environment() -> dict[str, Any]:
    first, mode = devices()[0], current_mode()
    missing = [] if first.platform == "neuron" else ["JAX sees no Neuron device."]
    try:
        sdk.require()
        if first.platform == "neuron":
            mode.require_target()
    except (ImportError, RuntimeError) as error:
        missing.append(str(error))
    return {
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "machine": f"{platform.system()} {platform.machine()} ({cpu_level()})",
        "platform": first.platform,
        "devices": len(devices()),
        "device_kind": first.device_kind,
        "chip": mode.chip if first.platform == "neuron" else mode.target.chip.name,
        "lnc": mode.lnc if first.platform == "neuron" else mode.target.lnc,
        "variables": {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)},
        "missing": missing,
    }


def run_probe(name: str) -> dict[str, str]:
    # The probes go on purpose where the warnings advise against going.
    warnings.simplefilter("ignore", jax_nki.KernelWarning)
    try:
        with jax_nki.simulate(ring_seed=0, chip_accuracy=True):
            return {"status": "ok", "finding": PROBES[name].run()}
    except Skip as reason:
        return {"status": "skipped", "finding": str(reason)}
    except WrongResult as mismatch:
        return {"status": "wrong", "finding": str(mismatch)}
    except Exception as error:
        return {"status": "failed", "finding": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # The references run there.
    (wanted,) = sys.argv[1:]
    with suspects.watching(lambda sources: print(json.dumps({"kernels": sources}), flush=True)):
        print(json.dumps(describe_environment() if wanted == ENVIRONMENT else run_probe(wanted)))
