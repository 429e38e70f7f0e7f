"""A probe for each thing that we assume of the chip's instructions, where AWS is silent."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import jax_nki
from jax_nki.ir.accuracy import SCALAR_ENGINE
from jax_nki.kernels import probes
from jax_nki.modes import current_mode
from jax_nki.selftest.generated import binary, family_probe, on_pairs, unary
from jax_nki.selftest.probe import Probe, Skip, expect, normal

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "arctan", "tanh")},
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": scipy.special.expit,
    "erf": scipy.special.erf,
}


def _run(kernel: Callable[..., Any], *arrays: np.ndarray, **statics: Any) -> np.ndarray:
    return np.asarray(jax.jit(functools.partial(jax_nki.kernel(kernel), **statics))(*arrays))


def _memset() -> str:
    expect(
        _run(probes.filled, np.zeros((1, 1), np.int32), value=2**31 - 3),
        2**31 - 3 + np.zeros((1, 1)),
        "an int",
    )
    found = _run(probes.filled, np.zeros((1, 1), np.float32), value=np.nan)
    expect(np.isnan(found), np.ones((1, 1)), "NaN")
    return "it keeps all of an int32, and takes NaN"


def _repartitioning() -> str:
    x = normal(6, 35)
    expect(_run(probes.repartitioned, x, rows=30), x.reshape(30, 7), "the copy")
    return "a DMA within SBUF may change the number of partitions"


def _cores_round_alike() -> str:
    if current_mode().target.chip.name == "trn1":
        raise Skip("a trn1 device has one core")
    if jax.default_backend() == "neuron" and current_mode().lnc == 1:
        raise Skip("it needs LNC2")
    with jax_nki.target(lnc=2):
        first, second = _run(probes.rounded_by_each_core, normal(128, 64))
    expect(second, first, "what core 1 rounds to bfloat16, beside core 0,")
    return "they do, under stochastic rounding"


def _gather(rows: int, columns: int, *, in_software: bool) -> str:
    table = normal(300, 4)
    indices = np.random.default_rng(0).integers(300, size=(rows, columns), dtype=np.uint32)
    found = _run(probes.gathered, table, indices, in_software=in_software)
    expect(found, table[indices.T.ravel()].reshape(rows, -1), "the gather")
    return "its indices are read down the columns" if columns > 1 else "it works"


def _index_past_its_dimension() -> str:
    x = normal(10, 10)
    expect(_run(probes.along_a_row, x, np.full((1, 1), 99, np.int32)), x[-1:, -1:], "the element")
    return "only the address is checked"


def _integer_maximum() -> str:
    x = np.full((1, 1), 2**24 + 1, np.int32)
    return f"the larger of {x.item()} and 0 is {_run(probes.larger, x, 0 * x).item()}"


def _activation_accuracy() -> str:
    """Only a question, since the probes of generated code cover what this package relies on."""
    rng, findings = np.random.default_rng(0), []
    for name, truth in _FUNCTIONS.items():
        bands = SCALAR_ENGINE[name]
        rows = [
            np.exp(rng.uniform(np.log(low), np.log(high), 2048))
            if low > 0
            else rng.uniform(max(low, -10), min(high, 10), 2048)
            for low, high, _ in bands
        ]
        x = np.array(rows, np.float32)
        exact = truth(x.astype(np.float64))
        ulps = abs(_run(probes.activated, x, function=name) - exact) / np.spacing(
            abs(exact).astype("f4")
        )
        modelled = np.select(
            [(low <= x) & (x <= high) for low, high, _ in bands], [b.ulps for b in bands]
        )
        findings.append(f"{name} {(ulps / modelled).max():.2f}")
    return f"worst error over the modelled bound: {', '.join(findings)}"


_SPECIAL = [np.nan, -np.inf, -1, 0, 2, np.inf]
_WITHOUT_NAN = {
    "guarded log": lambda x, y: jnp.where(x > 0, jnp.log(x), y),
    "division": lambda x, y: jnp.where(y == 0, 0, x / y),
}

PROBES = {
    "nan-in-extrema": family_probe(lambda: on_pairs(binary("max min"), _SPECIAL, "f4")),
    "power": family_probe(
        lambda: on_pairs(
            binary("pow") | unary("exp2"), [*_SPECIAL, -3, -0.5, 0.5, 7.25], "f4", 1e-5
        )
    ),
    "memset": Probe(_memset),
    "repartitioning": Probe(_repartitioning),
    "gather-order": Probe(functools.partial(_gather, 128, 2, in_software=False)),
    "odd-partitions": Probe(functools.partial(_gather, 65, 1, in_software=True)),
    "odd-partitions-by-default": Probe(
        functools.partial(_gather, 65, 1, in_software=False), is_question=True
    ),
    "discarded-nan": family_probe(
        lambda: on_pairs(_WITHOUT_NAN, [-1, 0, 2], "f4", 1e-6),
        is_question=True,
        variables=(("NEURON_FAIL_ON_NAN", "1"),),
    ),
    "cores-round-alike": Probe(
        _cores_round_alike, True, variables=(("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1"),)
    ),
    "index-past-dimension": Probe(_index_past_its_dimension, is_question=True),
    "integer-maximum": Probe(_integer_maximum, is_question=True),
    "activation-accuracy": Probe(_activation_accuracy, is_question=True),
}
