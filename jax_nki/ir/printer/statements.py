"""One core's statements, as the lines of an NKI function."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_nki.ir import statements as ir
from jax_nki.ir.effects import BETWEEN_CORES
from jax_nki.ir.enums import engine
from jax_nki.ir.errors import Location
from jax_nki.ir.instructions.scalars import INFIX
from jax_nki.ir.kinds import Argument, replica_groups
from jax_nki.ir.printer.literals import constant_array, list_of, literal
from jax_nki.ir.printer.views import Variable, format_result, format_view
from jax_nki.ir.program import Program
from jax_nki.ir.values import Register, Shape, Tensor, View

INDENT = "    "
_LINE_LENGTH = 100
_NAMESPACES = {"isa": "nisa", "lnc": "nki.lnc", "language": "nl", "collectives": "ncc"}
# Sequences of numbers that AWS documents as lists; the others are tuples.
_LISTS = ("channel_ids", "scales", "shuffle_mask", "source_target_pairs")


class Line(NamedTuple):
    """A printed line, and the line of the user's source that it came from, if any."""

    text: str
    location: Location | None = None


class CorePrinter:
    """Prints one core of a program.

    Variables are numbered within the core, so cores that do the same thing get the same text.

    Attributes:
      constants: The name for each array that the module must define; the cores share it.
      variables: Where each tensor is, by its id.
    """

    def __init__(self, program: Program, constants: dict[str, str]) -> None:
        self.program = program
        self.constants = constants
        self.variables = {tensor.id: Variable(f"in{i}") for i, tensor in enumerate(program.inputs)}
        self.output_ids = {view.tensor.id for view in program.outputs}
        self.made_by_calls = {
            each.view("dst").tensor.id for each in program.instructions() if each.spec.returns_tile
        }
        self._registers: dict[int, str] = {}
        self._groups: dict[Argument, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._lines: list[Line] = []
        self._location: Location | None = None
        self._depth = 0

    def lines(self, block: ir.Block) -> list[Line]:
        """The body of the kernel, for the core that runs `block`."""
        results = self.body(block)
        self.line(f"return {', '.join(results)}".rstrip())
        groups = [
            Line(f"{name} = ncc.ReplicaGroup({self.expression(groups)})")
            for groups, name in self._groups.items()
        ]
        return groups + self._lines

    def body(self, block: ir.Block) -> list[str]:
        """Prints everything before `return`, and gives the expressions to return."""
        self.block(block)
        return [format_result(x, self.variables[x.tensor.id]) for x in self.program.outputs]

    def label(self, name: str) -> str:
        """The expression for the `name=` of a tensor or an instruction."""
        return literal(name)

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def line(self, text: str) -> None:
        self._lines.append(Line(INDENT * self._depth + text if text else "", self._location))

    def call(self, function: str, arguments: Sequence[str], result: str | None = None) -> None:
        head = f"{result} = {function}(" if result else f"{function}("
        text = f"{head}{', '.join(arguments)})"
        if len(INDENT) * (self._depth + 1) + len(text) <= _LINE_LENGTH:
            self.line(text)
            return
        self.line(head)
        for argument in arguments:
            self.line(f"{INDENT}{argument},")
        self.line(")")

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._depth -= 1

    def block(self, block: ir.Block) -> None:
        outer = self._location
        for statement in block:
            self._location = statement.location
            self._statement(statement)
        self._location = outer

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Instruction():
                self._instruction(statement)
            case ir.Allocate(tensor=tensor):
                if tensor.id not in self.variables and tensor.id not in self.made_by_calls:
                    self.allocate(tensor)
            case ir.ForLoop(lower=lower, upper=upper, step=step):
                index = self._define(statement.index, "i")
                with self._function("body", index) as body:
                    self.block(statement.body)
                arguments = [self.expression(lower), self.expression(upper), body]
                self.call("nl.fori_loop", arguments if step == 1 else [*arguments, f"step={step}"])
            case ir.WhileLoop():
                with self._function("body", self._define(statement.condition, "condition")) as body:
                    self.block(statement.body)
                    self.line(f"return {self.expression(statement.next_condition)}")
                self.call("nl.while_loop", [self.expression(statement.initial), body])
            case ir.IfElse():
                arguments = [self.expression(statement.condition)]
                arguments.append(self._branch("then", statement.then))
                if statement.otherwise:
                    arguments.append(self._branch("otherwise", statement.otherwise))
                self.call("nl.if_else", arguments)
            case ir.NoReorder():
                with self.indented("with nl.no_reorder():"):
                    self.block(statement.body)
            case _:
                raise TypeError(f"the printer has no spelling for {type(statement).__name__}")

    @contextlib.contextmanager
    def _function(self, stem: str, parameter: str = "") -> Iterator[str]:
        name = self.fresh(stem)
        if self._lines and (last := self._lines[-1].text) and not last.endswith(":"):
            self.line("")
        with self.indented(f"def {name}({parameter}):"):
            yield name
        self.line("")

    def _branch(self, stem: str, block: ir.Block) -> str:
        with self._function(stem) as name:
            self.block(block)
        return name

    def _define(self, register: Register, stem: str) -> str:
        name = self._registers[register.id] = self.fresh(stem)
        return name

    def _declare(self, tensor: Tensor) -> str:
        stem = "out" if tensor.id in self.output_ids else tensor.space.name.rpartition("_")[2]
        self.variables[tensor.id] = Variable(self.fresh(stem))
        return self.variables[tensor.id].name

    def allocate(self, tensor: Tensor) -> None:
        if tensor.constant is None:
            label = self.label(tensor.name) if tensor.name else None
            self.ndarray(self._declare(tensor), tensor, tensor.shape, label)
        else:
            unused_name = f"CONSTANT_{len(self.constants)}"
            array = self.constants.setdefault(constant_array(tensor), unused_name)
            self.call("nl.shared_constant", [array], self._declare(tensor))

    def ndarray(self, variable: str, like: Tensor, shape: Shape, label: str | None) -> None:
        dtype, buffer = literal(like.dtype), literal(like.space)
        arguments = [literal(shape), f"dtype={dtype}", f"buffer={buffer}"]
        if label is not None:
            arguments.append(f"name={label}")
        if like.address is not None:
            arguments.append(f"address={literal(like.address)}")
        self.call("nl.ndarray", arguments, variable)

    def _instruction(self, instruction: ir.Instruction) -> None:
        spec, given = instruction.spec, instruction.arguments
        result = None
        if spec.returns_tile:
            result = self._declare(instruction.view("dst").tensor)
        elif instruction.result is not None:
            result = self._define(instruction.result, instruction.result.kind.value)
        if spec.name == "scalar_alu" and given["op"] in INFIX and given["name"] is None:
            left, right = self.expression(given["data1"]), self.expression(given["data2"])
            self.line(f"{result} = {left} {INFIX[str(given['op'])]} {right}")
            return
        # The operands of the register and scalar calls have changed name between releases.
        by_position = spec.module == "isa" and spec.engine is engine.sync
        # NKI 0.8 moved the calls between cores out of `isa`, and dropped their `pipe_id`.
        is_moved = self.program.target.has_nki_08 and instruction.has(BETWEEN_CORES)
        arguments = []
        for name, (kind, default, _) in spec.parameters.items():
            value = given[name]
            if (spec.returns_tile and name == "dst") or (is_moved and name == "pipe_id"):
                continue
            if type(value) is type(default) and repr(value) == repr(default):
                by_position = False
                continue
            if kind is replica_groups:
                text = self._groups.setdefault(value, f"group{len(self._groups)}")
            elif name == "name":
                text = self.label(str(value))
            elif name in _LISTS and isinstance(value, tuple):
                text = literal(list(value))
            else:
                text = self.expression(value)
            by_position = by_position and name not in ("engine", "name")
            arguments.append(text if by_position else f"{name}={text}")
        namespace = _NAMESPACES["lnc" if is_moved else spec.module]
        self.call(f"{namespace}.{spec.name}", arguments, result)

    def expression(self, value: object) -> str:
        if isinstance(value, View):
            return format_view(value, self.variables[value.tensor.id], self.expression)
        if isinstance(value, Register):
            return self._registers[value.id]
        if isinstance(value, tuple) and not _is_numbers(value):
            return list_of(self.expression(list(x) if _is_numbers(x) else x) for x in value)
        return literal(value)


def _is_numbers(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, int) for item in value)
