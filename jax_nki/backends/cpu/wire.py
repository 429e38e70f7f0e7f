"""The bytes that carry a program to `csrc/program/program.cc`.

They end up in JAX's compilation cache, so they depend on nothing but the program, and any change
of layout or meaning needs a new `VERSION`.

After `MAGIC`, everything but the strings' own bytes is a zigzag varint. `[x]` is a count and that
many `x`; a name, dtype, tensor, layout or the like is a position in its table.

    VERSION, digest, [string's length], the strings' bytes
    kernel's name, whether its lanes are independent, sizes of the shared and private arenas
    [buffer: bytes a lane, dtype, is a result], number of inputs
    [tensor: buffer, offset, size, offset of its coverage record, space]
    [location: file, line]  [register: dtype]  [layout: [count, stride]]  [opcode: name, [name]]
    [core: [instruction: opcode, location, result, a value for each of the opcode's names]]

A value is a tag and its content. A view is its tensor, dtype, offset, layout, and whether it is
addressed at run time; if so, the tensor's description, its index if any, and its guards. An index
ends with 1 if it is for each row, minus its `columns` if it has any, and otherwise 0.
"""

import enum
import hashlib
import itertools
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from jax_nki.backends.cpu.memory_plan import MemoryPlan
from jax_nki.ir.errors import Location
from jax_nki.ir.kinds import Argument
from jax_nki.ir.values import Register, Shape, View

MAGIC = b"JNKI"
VERSION = 3

Encodable: TypeAlias = "Argument | bytes | tuple[Encodable, ...]"
_Key = TypeVar("_Key", bound=Hashable)

# A value's tag. A float is the bits of a float64. Text also covers bytes, operators and enums.
_NONE, _INTEGER, _FLOAT, _TEXT, _REGISTER, _VIEW, _LIST = range(7)


class Op(NamedTuple):
    """One step for the executor: a call of the `NKI_INSTRUCTION` of this name in `csrc/`."""

    name: str
    location: Location
    arguments: Mapping[str, Encodable]
    result: Register | None = None


class Table(dict[_Key, int]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: _Key) -> int:
        self[key] = position = len(self)
        return position


def varints(values: Sequence[int]) -> bytes:
    signed = np.array(values, np.int64)
    zigzag = ((signed << 1) ^ (signed >> 63)).view(np.uint64)
    thresholds = np.uint64(1) << np.arange(7, 64, 7, dtype=np.uint64)
    lengths = np.searchsorted(thresholds, zigzag, side="right") + 1
    ends = np.cumsum(lengths)
    within = np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)
    digits = (np.repeat(zigzag, lengths) >> (7 * within).astype(np.uint64)).astype(np.uint8) | 0x80
    digits[ends - 1] &= 0x7F
    return digits.tobytes()


def serialize(
    name: str, memory: MemoryPlan, cores: Sequence[Sequence[Op]], *, independent_lanes: bool = False
) -> tuple[bytes, int]:
    """Returns the encoded program, and the digest that identifies it."""
    writer = _Writer(cores)
    body = varints([writer.text(name), independent_lanes, *writer.tables(memory), *writer.code])
    strings = [
        each if isinstance(each, bytes) else each.encode(errors="backslashreplace")
        for each in writer.strings
    ]
    content = b"".join([varints([len(strings), *map(len, strings)]), *strings, body])
    digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
    return MAGIC + varints([VERSION, digest]) + content, digest


def _counted(rows: Iterable[Iterable[int]]) -> list[int]:
    listed = list(rows)
    return [len(listed), *itertools.chain.from_iterable(listed)]


class _Writer:
    def __init__(self, cores: Sequence[Sequence[Op]]) -> None:
        self.code = [len(cores)]
        # By plain `str`, since a `DType` is slow to compare.
        self.strings: Table[str | bytes] = Table()
        self._tensors: Table[int] = Table()
        self._locations: Table[Location] = Table()
        self._registers: Table[Register] = Table()
        self._layouts: Table[tuple[Shape, Shape]] = Table()
        self._opcodes: Table[tuple[str, ...]] = Table()
        for ops in cores:
            self.code.append(len(ops))
            for op in ops:
                self.code += self._opcodes[op.name, *op.arguments], self._locations[op.location]
                self._values((op.result, *op.arguments.values()))

    def tables(self, memory: MemoryPlan) -> list[int]:
        text = self.text
        placements = (memory.placements[tensor] for tensor in self._tensors)
        return [
            *memory.arena_bytes,
            *_counted((b.tensor.nbytes, text(b.dtype), b.is_result) for b in memory.buffers),
            memory.inputs,
            *_counted(
                (p.buffer, p.offset, p.tensor.nbytes, p.coverage, text(p.tensor.space.name))
                for p in placements
            ),
            *_counted((text(file), line) for file, line in self._locations),
            *_counted((text(register.dtype),) for register in self._registers),
            *_counted(_counted(zip(*layout, strict=True)) for layout in self._layouts),
            *_counted((text(op), len(names), *map(text, names)) for op, *names in self._opcodes),
        ]

    def text(self, text: str) -> int:
        return self.strings[str(text)]

    def _values(self, values: Iterable[Encodable]) -> None:
        code = self.code
        for value in values:
            if value is None:
                code.append(_NONE)
            elif type(value) is View:
                self._view(value)
            elif isinstance(value, enum.Enum):
                code += _TEXT, self.strings[value._name_]
            elif isinstance(value, int) and -(2**63) <= value < 2**63:
                code += _INTEGER, value
            elif isinstance(value, tuple):
                code += _LIST, len(value)
                self._values(value)
            elif isinstance(value, str):
                code += _TEXT, self.text(value)
            elif isinstance(value, int | float):
                code += _FLOAT, *struct.unpack("q", struct.pack("d", value))
            elif isinstance(value, Register):
                code += _REGISTER, self._registers[value]
            elif isinstance(value, bytes):
                code += _TEXT, self.strings[value]
            else:
                raise TypeError(f"an instruction's argument cannot be encoded: {value!r}")

    def _view(self, view: View) -> None:
        code, index = self.code, view.index
        is_dynamic = index is not None or bool(view.guards)
        layout = self._layouts[view.shape or (1,), view.strides or (1,)]
        tensor = self._tensors[view.tensor.id]
        code += _VIEW, tensor, self.text(view.dtype), view.offset, layout, is_dynamic
        if not is_dynamic:
            return
        code += self.text(str(view.tensor)), index is not None
        if index is not None:
            self._values((index.source,))
            code += index.stride, -index.columns or index.per_row
        code.append(len(view.guards))
        for guard in view.guards:
            self._values((guard.source,))
            code += guard.dim, guard.length, guard.extent
