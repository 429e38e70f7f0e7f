"""Calls that come in pairs: a profiler's regions, and the two halves of a split collective."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_nki.ir.errors import KernelError
from jax_nki.ir.findings import unsupported
from jax_nki.ir.spec import Spec
from jax_nki.lang.calls import NkiInstruction, described_by
from jax_nki.lang.recorder import current, user_location

_OPEN_REGION = "this profiler region is never closed; call nl.profiler_region_close()"
_UNTRIGGERED = "this prepare has no trigger; pass what it returns to its _trigger function"


def profiler_region_open(label: str, color: str = "") -> None:
    """Starts a named region of AWS's profiler's timeline. It records nothing here."""
    current().unfinished.setdefault(_OPEN_REGION, []).append(user_location())


def profiler_region_close() -> None:
    """Ends the innermost region."""
    recorder = current()
    if regions := recorder.unfinished.get(_OPEN_REGION):
        regions.pop()
    else:
        recorder.report(unsupported("no profiler region is open; remove this call, or open one"))


@dataclasses.dataclass
class _Prepared(NkiInstruction):
    spec: Spec | None  # None once it has been triggered.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def split(spec: Spec) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A collective's `_prepare` and `_trigger`. All of it is recorded at the trigger."""

    def prepare(*args: object, **kwargs: object) -> NkiInstruction:
        recorder = current()
        spec.bind(args, kwargs)
        pending = recorder.unfinished.setdefault(_UNTRIGGERED, [])
        if pending:
            message = f"the prepare at {pending[-1]} is still waiting; trigger it before this one"
            recorder.report(unsupported(message))
        pending.append(user_location())
        return _Prepared(spec, args, kwargs)

    def trigger(prepare_instr: NkiInstruction, name: str | None = None) -> NkiInstruction:
        """Carries out the collective that `prepare_instr` describes."""
        if not isinstance(prepare_instr, _Prepared) or prepare_instr.spec is not spec:
            raise KernelError(
                f"{spec.name}_trigger: pass what {spec.name}_prepare returned, and only once"
            )
        prepare_instr.spec = None
        current().unfinished[_UNTRIGGERED].pop()
        current().emit(spec, *prepare_instr.args, **prepare_instr.kwargs)
        return prepare_instr

    described_by(spec, prepare)
    for function in (prepare, trigger):
        half = "prepare" if function is prepare else "trigger"
        function.__name__ = function.__qualname__ = f"{spec.name}_{half}"
    return prepare, trigger
