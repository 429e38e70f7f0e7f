"""Prints a `Program` as a stand-alone NKI module, in the forms that NKI 0.7 and 0.8 document."""

import keyword
import os
import re
from collections.abc import Iterable, Iterator

from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer.batched import BatchedPrinter
from jax_nki.ir.printer.statements import INDENT, CorePrinter, Line
from jax_nki.ir.program import Program

__all__ = ["function_name", "print_program"]

_IMPORTS = {
    "math": "import math",
    "ml_dtypes": "import ml_dtypes",
    "nki": "import nki",
    "ncc": "import nki.collectives as ncc",
    "nisa": "import nki.isa as nisa",
    "nl": "import nki.language as nl",
    "nki.lnc": "import nki.lnc",
    "np": "import numpy as np",
}


def print_program(program: Program, lanes: Lanes | None = None, *, locations: bool = False) -> str:
    """Returns a module with one `@nki.jit` function, called `function_name(program.name)`.

    Args:
      lanes: If given, the function takes and returns whole batches, and runs `program` for each
        lane. Otherwise, recording the function gives `program` again.
      locations: Adds a comment before each run of statements from one line of the user's source.
        Never give that text to AWS's compiler, whose cache would miss whenever a line moved.
    """
    constants: dict[str, str] = {}
    if lanes is not None and lanes.shape:
        cores = [BatchedPrinter(program, constants, lanes).lines(block) for block in program.cores]
    else:
        cores = [CorePrinter(program, constants).lines(block) for block in program.cores]
    texts = [[line.text for line in lines] for lines in cores]
    bodies = [list(_with_comments(lines)) for lines in cores] if locations else texts
    body = bodies[0]
    if texts[0] != texts[-1]:  # Cores that differ only in their source lines share one body.
        body = ["if nl.program_id(0) == 0:", *_indented(body), "else:", *_indented(bodies[1])]

    name = function_name(program.name)
    leading = lanes.leading_shape if lanes else lambda i: ()
    parameters = [
        f"in{i},  # {tensor.dtype}{list(leading(i) + tensor.shape)}"
        for i, tensor in enumerate(program.inputs)
    ]
    header = [f"def {name}(", *_indented(parameters), "):"] if parameters else [f"def {name}():"]
    function = "\n".join(["@nki.jit", *header, *_indented(body)])
    arrays = "".join(f"\n{constant} = {array}\n" for array, constant in constants.items())
    code = f"{arrays}\n\n{function}\n"
    used = re.sub(r"(?m)^ *#.*", "", code)  # A file called np.py needs no import.
    imports = "".join(f"{line}\n" for alias, line in _IMPORTS.items() if f"{alias}." in used)
    return f'"""The NKI kernel {name}, for {program.target}."""\n\n{imports}{code}'


def _with_comments(lines: Iterable[Line]) -> Iterator[str]:
    shown = None
    for text, location in lines:
        if text and location is not None and location != shown:
            shown = location
            file = repr(os.path.basename(location.file))[1:-1]  # It escapes any line break.
            yield f"{text.removesuffix(text.lstrip())}# {file}:{location.line}"
        yield text


def function_name(kernel_name: str) -> str:
    """The kernel's name, as an identifier that hides nothing the module needs."""
    name = "_".join(re.findall(r"\w+", kernel_name, re.ASCII)) or "kernel"
    if name[0].isdigit() or name.startswith(("CONSTANT_", "__")):
        return f"kernel_{name}"
    is_taken = keyword.iskeyword(name) or name in _IMPORTS or name in ("bytearray", "range")
    return f"{name}_kernel" if is_taken else name


def _indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else "" for line in lines]
