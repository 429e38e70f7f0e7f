"""The settings that decide how an op is lowered: `simulate` and `target`."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Iterator
from typing import Any, Literal

import jax

from jax_nki.backends import sdk
from jax_nki.faults import raising_faults
from jax_nki.ir.chips import CHIPS, NKI_VERSIONS, Target
from jax_nki.ir.errors import Location


@dataclasses.dataclass(frozen=True)
class Mode:
    """The settings in force when an op was called.

    Every primitive keeps one as a parameter, and every rule passes it on: by the time a lowering
    or a backward rule runs, the `with` block may be over.
    """

    simulate: bool = False
    ring_seed: int | None = None
    chip: str | None = None
    lnc: int | None = None
    collectives: str = "nki"
    check_uninitialized: bool = False
    check_races: bool = False
    max_trips: int | None = None
    chip_accuracy: bool = False
    nki_version: str | None = None
    # What `on_chip` found unsupported in any loop of its function, so that one error lists it all.
    unsupported: tuple[tuple[str, Location | None], ...] = ()

    @property
    def target(self) -> Target:
        """The target, with trn2, LNC1 and the newest NKI for whatever is unknown."""
        return Target(
            CHIPS[self.chip or "trn2"], self.lnc or 1, self.nki_version or NKI_VERSIONS[-1]
        )

    def require_target(self) -> None:
        """Refuses to guess, since a kernel built for the wrong chip or degree fails late."""
        if self.chip is None or self.lnc is None:
            raise RuntimeError(
                f"lowering for Neuron needs the chip and its LNC degree, but found chip="
                f"{self.chip} and lnc={self.lnc}; trace under jax_nki.target('trn2', lnc=2), or "
                "set NEURON_PLATFORM_TARGET_OVERRIDE and NEURON_LOGICAL_NC_CONFIG"
            )

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """Puts these settings in force again, for a rule that calls other ops."""
        return _settings(self)

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        return f"Mode({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


def _simulate_by_default() -> bool:
    value = os.environ.get("JAX_NKI_SIMULATE", "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise ValueError(f"JAX_NKI_SIMULATE is {value!r}; set it to 1 or 0")
    return value.lower() in ("1", "true")


# A user context is part of jit's cache key.
_settings = jax.make_user_context(Mode(simulate=_simulate_by_default()))


def current_mode(lnc: int | None = None) -> Mode:
    """The settings in force, completed from the Neuron device and then AWS's variables."""
    mode: Mode = _settings.value
    chip, lnc = mode.chip, lnc or mode.lnc
    if chip is None or lnc is None:
        found_chip, found_lnc = sdk.device_target()
        chip = chip or found_chip
        lnc = lnc or (1 if chip == "trn1" else found_lnc)
    check_lnc(lnc, chip)
    return dataclasses.replace(
        mode, chip=chip, lnc=lnc, nki_version=mode.nki_version or sdk.installed_version()
    )


def check_lnc(lnc: object, chip: str | None = None) -> None:
    if lnc is not None and (type(lnc) is not int or lnc not in (1, 2)):
        raise ValueError(f"lnc is {lnc!r}; pass 1 or 2, the number of cores in one device")
    if lnc == 2 and chip == "trn1":
        raise ValueError("lnc is 2, but a trn1 device is one core; pass lnc=1, or target trn2")


@contextlib.contextmanager
def simulate(
    *,
    ring_seed: int | None = None,
    check_uninitialized: bool = False,
    check_races: bool = False,
    max_trips: int | None = None,
    chip_accuracy: bool = False,
) -> Iterator[None]:
    """On CPU, runs every op's NKI kernel on the executor, instead of its JAX reference.

    `JAX_NKI_SIMULATE=1` does the same for a whole process. Leaving the block waits for pending
    work and raises this thread's run-time faults, as `check_faults` does. The options also hold
    for a `profile` inside the block.

    Args:
      ring_seed: Shuffles the order of every ring, differently for each channel, as the Neuron
        runtime may. By default each rank sends to the next in its group.
      check_uninitialized: Makes it a fault for an output to depend on memory that nothing wrote.
        Each kernel then runs three times.
      check_races: Makes it a fault for one core to write shared HBM that the other reads, or
        writes differently, with no barrier, `sendrecv` or collective in between.
      max_trips: Makes it a fault for an on-chip loop to take more trips than this.
      chip_accuracy: Makes the Scalar engine's functions err as much as the chip's may, in the same
        way on every run, and makes an input outside a function's valid range a fault.
    """
    if ring_seed is not None and not isinstance(ring_seed, numbers.Integral):
        raise TypeError(f"ring_seed is {ring_seed!r}; pass an int, or None for rings in order")
    seed = None if ring_seed is None else int(ring_seed)
    flags: dict[str, Any] = {
        "check_uninitialized": check_uninitialized,
        "check_races": check_races,
        "chip_accuracy": chip_accuracy,
    }
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; pass True or False")
    mode = dataclasses.replace(
        _settings.value, simulate=True, ring_seed=seed, max_trips=_as_trip_limit(max_trips), **flags
    )
    with raising_faults(), _settings(mode):
        yield


def _as_trip_limit(max_trips: object) -> int | None:
    if max_trips is None:
        return None
    problem = f"max_trips is {max_trips!r}; pass an int from 0 to 2**63 - 1, or None for no limit"
    if isinstance(max_trips, bool) or not isinstance(max_trips, numbers.Integral):
        raise TypeError(problem)
    if not 0 <= int(max_trips) < 2**63:
        raise ValueError(problem)
    return int(max_trips)


def target(
    chip: Literal["trn1", "trn2", "trn3"] | None = None,
    *,
    lnc: int | None = None,
    collectives: Literal["nki", "xla"] | None = None,
    nki_version: Literal["0.7", "0.8"] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Sets the chip that kernels are checked and compiled for, as a context manager.

    What is unset comes from an enclosing `target`, the Neuron device, and then AWS's environment
    variables. Failing those, a CPU run assumes trn2 at LNC1, and a Neuron lowering raises.

    Args:
      chip: The Trainium generation.
      lnc: How many NeuronCores make one device, 1 or 2. A kernel's own `lnc=` wins.
      collectives: `"xla"` lowers the ring ops to XLA's collectives on Neuron. Unless an
        enclosing `target` says so, it is `"nki"`.
      nki_version: The release of NKI whose features generated kernels may use. By default it is
        the installed SDK's, or else the newest.
    """
    if chip not in (None, *CHIPS):
        raise ValueError(f"chip is {chip!r}; pass one of {', '.join(map(repr, CHIPS))}")
    if collectives not in (None, "nki", "xla"):
        raise ValueError(f"collectives is {collectives!r}; pass 'nki' or 'xla'")
    if nki_version not in (None, *NKI_VERSIONS):
        raise ValueError(
            f"nki_version is {nki_version!r}; pass {' or '.join(map(repr, NKI_VERSIONS))}"
        )
    check_lnc(lnc, chip)
    return _targeting(
        chip=chip,
        lnc=lnc or (1 if chip == "trn1" else None),
        collectives=collectives,
        nki_version=nki_version,
    )


@contextlib.contextmanager
def _targeting(**settings: Any) -> Iterator[None]:
    given = {name: value for name, value in settings.items() if value is not None}
    with _settings(dataclasses.replace(_settings.value, **given)):
        yield
