"""What a check has to say about a kernel."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from jax_nki.ir.errors import Location


class Severity(enum.Enum):
    INVALID = enum.auto()  # Nothing could run it, so it is an error whatever `check` says.
    UNSUPPORTED = enum.auto()  # The chip's rules forbid it; `check` decides what happens.
    HAZARD = enum.auto()  # It may go wrong on the chip: a warning, unless `check="off"`.
    DOUBTFUL = enum.auto()  # AWS's sources disagree on it: a hazard only in our own kernels.
    NEEDS_NKI_08 = enum.auto()  # An error only when lowering with NKI 0.7.


class Topic(enum.Enum):
    """Hazards that generated code cannot always avoid; see `Recorder.accepted`."""

    NESTED_LOOPS = enum.auto()
    RING_IN_LOOP = enum.auto()
    UNFENCED_LOOPS = enum.auto()


class Finding(NamedTuple):
    """A problem and its remedy. With `before`, it holds only for chips of an earlier generation."""

    severity: Severity
    message: str
    before: int | None = None
    topic: Topic | None = None
    location: Location | None = None  # By default, the line that is being recorded.

    def at(self, location: Location) -> Finding:
        return self._replace(location=location)


Findings = Iterator[Finding]


def invalid(message: str) -> Finding:
    return Finding(Severity.INVALID, message)


def unsupported(message: str, *, before: int | None = None) -> Finding:
    return Finding(Severity.UNSUPPORTED, message, before)


def hazard(message: str, *, before: int | None = None, topic: Topic | None = None) -> Finding:
    return Finding(Severity.HAZARD, message, before, topic)


def doubtful(message: str) -> Finding:
    return Finding(Severity.DOUBTFUL, message)


def needs_nki_08(feature: str) -> Finding:
    return Finding(Severity.NEEDS_NKI_08, feature)


def needs_generation(generation: int, feature: str) -> Finding:
    chip = f"trn{generation - 1}"
    return unsupported(
        f"{feature} needs {chip} or later; do without it, or use jax_nki.target('{chip}')",
        before=generation,
    )
