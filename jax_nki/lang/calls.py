"""What the `nki` modules are built from: the function that records each instruction, the calls
that come in pairs (profiler regions and split collectives), and the error for a missing name.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_nki.ir.chips import NKI_VERSIONS
from jax_nki.ir.errors import KernelError
from jax_nki.ir.instructions import cores  # Importing the package fills SPECS.
from jax_nki.ir.spec import SPECS, Spec
from jax_nki.lang.operations import OPERATIONS
from jax_nki.lang.recorder import current, is_recording, user_location

_OPEN_REGION = "this profiler region is never closed; call nl.profiler_region_close()"
_UNTRIGGERED = "this prepare has no trigger; pass what it returns to its _trigger function"


class NkiInstruction:
    """What an instruction returns: a handle for scheduling hints."""

    def depends_on(self, *producers: NkiInstruction) -> NkiInstruction:
        """Asks AWS's scheduler to run this after `producers`. A recording is in order already."""
        return self


_HANDLE = NkiInstruction()


def described_by(spec: Spec, function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` the instruction's name, documentation and signature."""
    function.__name__ = function.__qualname__ = spec.name
    function.__doc__ = spec.describe.__doc__
    function.__signature__ = spec.signature  # type: ignore[attr-defined]
    return function


def recording(
    spec: Spec, before: Callable[[dict[str, object]], None] = lambda _: None
) -> Callable[..., Any]:
    """Returns a function that records `spec`. `before` may check or rewrite its keywords."""

    def call(*args: object, **kwargs: object) -> NkiInstruction:
        _drop_older_keywords(spec, kwargs)
        before(kwargs)
        current().emit(spec, *args, **kwargs)
        return _HANDLE

    return described_by(spec, call)


def _drop_older_keywords(spec: Spec, kwargs: dict[str, object]) -> None:
    """Accepts the `dtype=` and `mask=None` that every instruction took in NKI 0.1."""
    if "dtype" in kwargs and "dst" in spec.parameters and "dtype" not in spec.parameters:
        del kwargs["dtype"]
        current().rewrite(f"{spec.name}: dtype= is ignored, since dst decides it; omit it")
    if kwargs.get("mask", True) is None:
        del kwargs["mask"]
        current().rewrite(f"{spec.name}: mask= is gone from NKI; omit it")


def bypass_missing_op(kwargs: dict[str, object]) -> None:
    """Reads `op0=None` as `nl.bypass`, which is how AWS's library leaves out a clamp."""
    if "op0" in kwargs and kwargs["op0"] is None:
        kwargs["op0"] = OPERATIONS["bypass"]
        current().rewritten = True


def sendrecv(*args: object, **kwargs: object) -> NkiInstruction:
    call = current().emit(cores.sendrecv, *args, **kwargs)
    if current().target.has_nki_08:  # It ignores `pipe_id`, and its prints have none.
        call.arguments["pipe_id"] = 0
    return _HANDLE


def export_instructions(module: str, namespace: dict[str, Any]) -> None:
    """Adds the instructions of `nki.<module>` that `namespace` does not define for itself."""
    for spec in SPECS.values():
        if spec.module == module:
            namespace.setdefault(spec.name, recording(spec))


def profiler_region_open(label: str, color: str = "") -> None:
    """Starts a named region of AWS's profiler's timeline. It records nothing here."""
    current().unfinished.setdefault(_OPEN_REGION, []).append(user_location())


def profiler_region_close() -> None:
    """Ends the innermost region."""
    recorder = current()
    if regions := recorder.unfinished.get(_OPEN_REGION):
        regions.pop()
    else:
        recorder.forbid("no profiler region is open; remove this call, or open one")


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
            recorder.forbid(message)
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
    for half, function in (("prepare", prepare), ("trigger", trigger)):
        function.__name__ = function.__qualname__ = f"{spec.name}_{half}"
    return prepare, trigger


class MissingNameError(KernelError, AttributeError):
    """A kernel used a name that the `nki` modules here lack."""


def missing_name_handler(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for one of the `nki` modules."""

    def refuse(name: str) -> Any:
        if (module, name) == ("nki", "__version__"):  # A kernel sees its target's release.
            return f"{current().target.nki_version if is_recording() else NKI_VERSIONS[-1]}.0"
        raise MissingNameError(
            f"jax_nki has no {module}.{name}; check its spelling, or pass out_shape= to "
            "jax_nki.kernel to leave this kernel to AWS's compiler"
        )

    return refuse
