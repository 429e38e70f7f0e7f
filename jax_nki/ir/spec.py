"""How an instruction is described, once, for the recorder, checker, printer and profiler.

An instruction is a generator function. Its signature is AWS's, less the `name=` that nearly all
end with. Its annotations give each argument's kind, and its body yields what is wrong with a call:

    @instruction(engine.vector)
    def reciprocal(dst: Out, data: In) -> Findings:
        yield from same_tile(dst=dst, data=data)

The executor finds its half, in `csrc/instructions/`, by the same name. Its derivative follows the
description, in the terms of `ir.derivatives`.
"""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jax_nki.ir import dtypes, enums
from jax_nki.ir.chips import Target
from jax_nki.ir.effects import Effect
from jax_nki.ir.errors import KernelError
from jax_nki.ir.findings import Findings, invalid, needs_generation, unsupported
from jax_nki.ir.kinds import Argument, ArgumentKind, KindError, Many, Operand, kind_of
from jax_nki.ir.transfers import RankQuery, Transfer
from jax_nki.ir.values import View

REQUIRED = inspect.Parameter.empty
SPECS: dict[str, Spec] = {}
_NAME = inspect.Parameter("name", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)


class Work(NamedTuple):
    """What one execution of an instruction costs, beyond its engine's start-up time."""

    engine: enums.engine
    cycles: float = 0
    dma_bytes: int = 0
    hbm_bytes: int = 0
    macs: int = 0


class Parameter(NamedTuple):
    kind: ArgumentKind
    default: object
    nullable: bool


@dataclasses.dataclass(eq=False, repr=False)
class Spec:
    """The description of one NKI instruction.

    Each attribute that is a function receives the call's arguments by keyword, as `describe` does,
    and ignores those it does not need with `**_`.

    Attributes:
      describe: The function that was decorated, which yields what is wrong with a call.
      module: Its namespace under `nki`.
      engine: Where it runs unless its `engine` argument says otherwise.
      effects: What it does besides reading and writing its operands.
      work: Its cost; by default, one cycle for each element in a partition of its widest operand.
      limits: Checks that depend on the target, which is passed first.
      transfers: For a collective, what it sends and receives.
      rank_query: For an instruction that returns a rank, which rank that is.
      returns_tile: Whether NKI allocates `dst` and returns it, instead of taking it.
      refuses_kernel_io: Whether no operand may be an input or an output of the kernel.
      takes_name: Whether its last positional parameter is `name=None`, a label for AWS's tools.
      indirect: The operands that may be `NkiTensor.indirect` views.
      jvp: Its derivative. It is passed a `Linearization` first.
      decomposition: Emits simpler instructions to differentiate instead, and returns whether it
        did. It is passed a `Decomposing` and the whole call.
    """

    describe: Callable[..., Findings]
    module: str
    engine: enums.engine
    effects: Effect | Callable[..., Effect] = Effect.NONE
    work: Callable[..., Work] | None = None
    limits: Callable[..., Findings] | None = None
    transfers: Callable[..., list[Transfer]] | None = None
    rank_query: Callable[..., RankQuery] | None = None
    returns_tile: bool = False
    refuses_kernel_io: bool = False
    takes_name: bool = True
    indirect: tuple[str, ...] = ()
    jvp: Callable[..., None] | None = None
    decomposition: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        self.name = self.describe.__name__
        hints = typing.get_type_hints(self.describe, include_extras=True) | {"name": str | None}
        declared = list(inspect.signature(self.describe).parameters.values())
        if self.takes_name:
            declared.append(_NAME)
            declared.sort(key=lambda each: each.kind)  # Keyword-only parameters stay last.
        self.signature = inspect.Signature([x.replace(annotation=x.empty) for x in declared])
        self.parameters = {
            name: _parameter(hints[name], parameter.default)
            for name, parameter in self.signature.parameters.items()
        }
        self._defaults = {name: each.default for name, each in self.parameters.items()}
        self._required = [name for name, value in self._defaults.items() if value is REQUIRED]
        leaves = {name: _leaf(each.kind) for name, each in self.parameters.items()}
        self._operands = [(name, kind) for name, kind in leaves.items() if type(kind) is Operand]

    def __repr__(self) -> str:
        return f"nki.{self.module}.{self.name}"

    def define_jvp(self, rule: Callable[..., None]) -> Callable[..., None]:
        self.jvp = rule
        return rule

    def define_decomposition(self, rule: Callable[..., bool]) -> Callable[..., bool]:
        self.decomposition = rule
        return rule

    def with_defaults(
        self, args: tuple[Argument, ...], kwargs: Mapping[str, Argument]
    ) -> dict[str, Any]:
        """As `bind`, for arguments that are already in the form that a program holds."""
        return {**self._defaults, **dict(zip(self._defaults, args, strict=False)), **kwargs}

    def bind(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, Argument]:
        """The arguments of a call, complete and in the form that a program holds."""
        given = dict(zip(self._defaults, args, strict=False), **kwargs)
        if (
            len(given) != len(args) + len(kwargs)
            or not given.keys() <= self._defaults.keys()
            or any(name not in given for name in self._required)
        ):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                expected = ", ".join(self.parameters)
                raise KernelError(f"{self.name}: {error}; it takes ({expected})") from None
        arguments: dict[str, Any] = dict(self._defaults)
        for name, value in given.items():
            kind, _, nullable = self.parameters[name]
            try:
                arguments[name] = None if value is None and nullable else kind(value)
            except KindError as expected_kind:
                raise KernelError(
                    f"{self.name}: {name} must be {expected_kind}, not {value!r}"
                ) from None
        return arguments

    def operands(self, arguments: Mapping[str, Argument]) -> Iterator[tuple[str, Operand, View]]:
        """Each view among the arguments, with its parameter's name and kind."""
        for name, kind in self._operands:
            value = arguments[name]
            if type(value) is View:
                yield name, kind, value
            elif type(value) is tuple:
                yield from ((name, kind, view) for view in _flatten(value))

    def check(self, arguments: Mapping[str, Argument], target: Target) -> Findings:
        for name, kind, view in self.operands(arguments):
            yield from kind.check(name, view)
            if view.is_indirect:
                unit = chosen_engine(arguments.get("engine"), self.engine)
                yield from self._check_indirect(name, view, unit)
        described = dict(arguments)
        described.pop("name", None)
        yield from self.describe(**described)
        if self.limits is not None:
            yield from self.limits(target, **arguments)

    def _check_indirect(self, name: str, view: View, unit: enums.engine) -> Findings:
        """Checks an operand made by `NkiTensor.indirect`, for the engine `unit`."""
        assert view.index is not None and isinstance(view.index.source, View)
        index = view.index.source
        yield needs_generation(4, "tensor indirection")
        if name not in self.indirect:
            yield invalid(f"{name} cannot be an .indirect() view; use one in nisa.tensor_copy")
        group = 32 if unit is enums.engine.tensor else 16
        # A last group that is not whole still needs all of its indices.
        held = min(index.rows % group or group, group)
        if view.columns > (group * index.columns if held == group else held):
            yield invalid(
                f"{name} has {view.columns} columns, but its index is {index}, and each {group} "
                f"partitions need an offset for every column; pass num_elem, or a larger index"
            )
        if index.first_partition % 32:
            yield unsupported(
                f"the index of {name} starts at partition {index.first_partition}; "
                "start it at a multiple of 32"
            )
        if name == "dst" and unit is enums.engine.scalar and view.space is enums.PSUM:
            yield unsupported("the scalar engine cannot scatter into psum; put dst in sbuf")
        is_wide = view.dtype in (dtypes.float32, dtypes.tfloat32)
        if unit is enums.engine.tensor and name != "dst" and is_wide:
            yield unsupported(
                f"{name} is {view.dtype}, but only narrower floats can be indirect; cast it"
            )


def instruction(
    engine: enums.engine, module: str = "isa", **options: Any
) -> Callable[[Callable[..., Findings]], Spec]:
    """Turns a description into a `Spec` and registers it. `options` are `Spec`'s attributes."""

    def register(describe: Callable[..., Findings]) -> Spec:
        spec = SPECS[describe.__name__] = Spec(describe, module, engine, **options)
        return spec

    return register


def chosen_engine(argument: Argument, default: enums.engine) -> enums.engine:
    """Returns the engine that an `engine=` argument names, or `default` if it names none."""
    if isinstance(argument, enums.engine) and argument is not enums.engine.unknown:
        return argument
    return default


def _parameter(hint: Any, default: object) -> Parameter:
    nullable = typing.get_origin(hint) in (typing.Union, types.UnionType)  # It is `X | None`.
    return Parameter(kind_of(typing.get_args(hint)[0] if nullable else hint), default, nullable)


def _leaf(kind: ArgumentKind) -> ArgumentKind:
    return _leaf(kind.item) if isinstance(kind, Many) else kind


def _flatten(values: tuple[Any, ...]) -> Iterator[View]:
    for value in values:
        yield from _flatten(value) if type(value) is tuple else (value,)
