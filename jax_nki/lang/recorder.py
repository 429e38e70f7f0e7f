"""The `Recorder`, which checks each NKI call that a kernel makes and appends it to a block."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

from jax_nki.ir import errors, run_time_counts
from jax_nki.ir.checks import limits
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType
from jax_nki.ir.enums import SHARED_HBM, MemoryRegion
from jax_nki.ir.errors import KernelError, KernelWarning, Location
from jax_nki.ir.findings import Finding, Severity, Topic, hazard, unsupported
from jax_nki.ir.spec import Spec
from jax_nki.ir.statements import Allocate, Block, Instruction, NoReorder, Statement
from jax_nki.ir.values import Register, RegisterKind, Shape, Tensor, View

Check = Literal["error", "warn", "off"]
TensorType = tuple[Shape, DType]

LANGUAGE_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, errors.__file__))
_OUR_KERNELS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "kernels", "")
_active = threading.local()


def current() -> Recorder:
    """The recorder of the kernel that this thread is running."""
    recorder: Recorder | None = getattr(_active, "recorder", None)
    if recorder is None:
        raise KernelError(
            "NKI calls work only inside a kernel; wrap the function with jax_nki.kernel"
        )
    return recorder


def is_recording() -> bool:
    return getattr(_active, "recorder", None) is not None


@contextlib.contextmanager
def activated(recorder: Recorder) -> Iterator[None]:
    """Sends this thread's NKI calls to `recorder` until the block ends."""
    enclosing, _active.recorder = getattr(_active, "recorder", None), recorder
    try:
        yield
    finally:
        _active.recorder = enclosing


def user_location() -> Location:
    """The innermost line on the stack that is not part of the language itself."""
    recorder: Recorder | None = getattr(_active, "recorder", None)
    if recorder is not None and recorder.location is not None:
        return recorder.location
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(LANGUAGE_FOLDERS) and frame.f_back is not None:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def is_our_call() -> bool:
    """Whether this package's kernels or its compiler are making the current NKI call.

    Where AWS's word can be read two ways, they are held to the stricter reading. The self-test's
    probes are not, since they exist to ask the chip which is right.
    """
    file = user_location().file
    is_library = file.startswith(_OUR_KERNELS) and not file.endswith("probes.py")
    return is_library or current().location is not None


class OpenBlock(NamedTuple):
    """A block being recorded, and the tensors and registers that will end with it."""

    owner: Statement | None
    block: Block
    locals: list[int]


class Recorder:
    """The state of one recording.

    Attributes:
      core: Which core's body is running.
      open_blocks: The blocks now open, outermost first.
      rewritten: See `Program`.
      unfinished: The lines of paired calls that await their other half, by the error to give.
      accepted: The hazards not to warn of. A generated kernel adds those that it cannot avoid.
      location: If set, the line to blame instead of the caller's: a generated kernel's source.
    """

    def __init__(self, name: str, target: Target, check: Check) -> None:
        self.name = name
        self.target = target
        self.check = check
        self.core = 0
        self.open_blocks: list[OpenBlock] = []
        self.rewritten = False
        self.unfinished: dict[str, list[Location]] = {}
        self.needs_nki_08: dict[str, Location] = {}
        self.accepted: set[Topic] = set()
        self.location: Location | None = None
        self._suffix = ""
        self._inputs: dict[int, Tensor] = {}
        self._counts: dict[type, int] = collections.defaultdict(int)
        self._ids = itertools.count()
        self._in_scope: dict[int, Tensor | Register] = {}
        self._shared: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)
        self._shared_seen: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._warned: set[tuple[str, Location]] = set()

    def new_input(self, shape: Shape, dtype: DType) -> Tensor:
        tensor = Tensor(next(self._ids), shape, dtype, SHARED_HBM)
        limits.check_tensor(tensor, self.target.chip)
        self._inputs[tensor.id] = tensor
        return tensor

    def is_input(self, tensor: Tensor) -> bool:
        return self._inputs.get(tensor.id) is tensor

    def begin_core(self, core: int) -> Block:
        self.core = core
        self.open_blocks = [OpenBlock(None, [], [])]
        self._in_scope = dict(self._inputs)
        self._shared_seen.clear()
        self._counts.clear()
        return self.open_blocks[0].block

    def allocate(
        self,
        shape: Shape,
        dtype: DType,
        space: MemoryRegion,
        name: str = "",
        address: tuple[int, int] | None = None,
        constant: bytes | None = None,
    ) -> Tensor:
        name = name and name + self._suffix
        if space is SHARED_HBM:
            # The nth of several equal allocations on one core is also the nth on the other.
            key = (shape, dtype, name, constant)
            alike, occurrence = self._shared[key], self._shared_seen[key]
            self._shared_seen[key] += 1
            if occurrence == len(alike):
                alike.append(Tensor(next(self._ids), shape, dtype, space, name, None, constant))
            tensor = alike[occurrence]
        else:
            tensor = Tensor(next(self._ids), shape, dtype, space, name, address, constant)
        limits.check_tensor(tensor, self.target.chip)
        self.declare(tensor)
        self.append(Allocate(user_location(), tensor))
        return tensor

    @contextlib.contextmanager
    def inlining(self, suffix: str, check: Check) -> Iterator[None]:
        """Records another kernel, already checked as `check` says, with `suffix` on its names."""
        outer = self.location, self._suffix, self.check
        self.location, self._suffix = None, self._suffix + suffix
        self.check = self.check if check == "error" else "off"
        yield
        self.location, self._suffix, self.check = outer

    def new_register(self, dtype: DType, kind: RegisterKind) -> Register:
        return Register(next(self._ids), dtype, kind)

    def declare(self, value: Tensor | Register) -> None:
        self._in_scope[value.id] = value
        self.open_blocks[-1].locals.append(value.id)

    def is_in_scope(self, value: Tensor | Register) -> bool:
        return self._in_scope.get(value.id) is value

    def use(self, value: object, role: str) -> None:
        """Refuses a view or register that was made in a body that has ended."""
        if type(value) is View:
            if value.index is not None:
                self.use(value.index.source, f"the index of {role}")
            for each in value.run_time_dims:
                self.use(each.register, f"a stride or count of {role}")
            for guard in value.guards:
                self.use(guard.source, f"the index of {role}")
            value = value.tensor
        if isinstance(value, Tensor | Register) and not self.is_in_scope(value):
            raise KernelError(
                f"{role} was made inside a dynamic loop or branch that has ended (or in another "
                "kernel); allocate a tensor before the loop and update it in place"
            )

    def append(self, statement: Statement) -> None:
        self._counts[type(statement)] += 1
        if self._counts[type(statement)] > limits.MAX_STATEMENTS:
            what = "tensors" if isinstance(statement, Allocate) else "instructions"
            raise KernelError(
                f"the kernel has more than {limits.MAX_STATEMENTS:,} {what} on one core, because "
                "Python's loops are unrolled; loop on the chip with nl.fori_loop, or use larger "
                "tiles",
                location=statement.location,
            )
        self.open_blocks[-1].block.append(statement)

    def emit(self, spec: Spec, /, *args: object, **kwargs: object) -> Instruction:
        """Checks and records one call of an instruction."""
        arguments = spec.bind(args, kwargs)
        if self._suffix and arguments.get("name"):
            arguments["name"] = f"{arguments['name']}{self._suffix}"
        instruction = Instruction(user_location(), spec, arguments)
        findings = spec.check(arguments, self.target)
        for name, _, view in instruction.operands():
            if view.index is not None or not self.is_in_scope(view.tensor):
                self.use(view, f"{spec.name}: {name}")
                if view.run_time_dims:
                    findings = run_time_counts.check(instruction, self.target)
        for finding in findings:
            self.report(finding, f"{spec.name}: ")
        self.append(instruction)
        return instruction

    def report(self, finding: Finding, prefix: str = "") -> None:
        """Raises, warns or does nothing, as the finding's severity and `check` decide."""
        severity, message, before, topic, location = finding
        if topic in self.accepted or (before is not None and self.target.chip.generation >= before):
            return
        if severity is Severity.DOUBTFUL and not is_our_call():
            return
        location = location or user_location()
        if severity is Severity.NEEDS_NKI_08:
            self.needs_nki_08.setdefault(message, location)
            return
        error = KernelError(prefix + message, self.name, location)
        if severity is Severity.INVALID:
            raise error
        if severity is Severity.UNSUPPORTED and self.check == "error":
            error.add_note("If the chip does allow this, pass check='warn' to jax_nki.kernel.")
            raise error
        if self.check != "off" and (message, location) not in self._warned:
            self._warned.add((message, location))
            warnings.warn_explicit(str(error), KernelWarning, *location)

    def forbid(self, message: str) -> None:
        """Reports that the current line breaks one of the chip's rules."""
        self.report(unsupported(message))

    def rewrite(self, message: str) -> None:
        """Warns of a spelling that AWS's package refuses. It will be given the print instead."""
        self.rewritten = True
        self.report(hazard(message))

    def open(self, owner: Statement, block: Block) -> OpenBlock:
        """Sends what is recorded next to `block`, which belongs to `owner`."""
        if len(self.open_blocks) > limits.MAX_NESTING:
            raise KernelError(
                "loops, branches and no_reorder blocks are nested more than "
                f"{limits.MAX_NESTING} deep; flatten them",
                location=owner.location,
            )
        if isinstance(owner, NoReorder):
            opened = OpenBlock(owner, block, self.open_blocks[-1].locals)
        else:
            opened = OpenBlock(owner, block, [])
            if any(isinstance(each.owner, NoReorder) for each in self.open_blocks):
                message = (
                    "a dynamic loop or branch cannot be inside nl.no_reorder(); "
                    "put the no_reorder block inside its body instead"
                )
                self.report(unsupported(message).at(owner.location))
        self.open_blocks.append(opened)
        return opened

    def close(self, opened: OpenBlock) -> None:
        innermost = self.open_blocks.pop()
        if innermost is not opened:
            assert innermost.owner is not None
            raise KernelError(
                "this dynamic loop was left early, by break or return, but the chip runs its "
                "whole body on every trip; end it through its bound or its condition",
                location=innermost.owner.location,
            )
        if not isinstance(opened.owner, NoReorder):
            for local in opened.locals:
                del self._in_scope[local]
