"""The tables in docs/language.md come from the code. Run this file to write them again."""

import inspect
import pathlib
import re

import jax_nki  # noqa: F401
from jax_nki.ir.spec import SPECS
from jax_nki.lang.operations import Operation
from jax_nki.lang.tensor import NkiTensor
from jax_nki.nki_package import MODULES

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "language.md"
MARK = "<!-- tests/isa/test_documentation.py writes the rest of this page. -->\n"


def public_names(module):
    def is_public(name, value):
        is_helper = name in ("Any", "KernelError", "annotations", "missing_name_handler")
        return not (name.startswith("_") or is_helper or inspect.ismodule(value))

    names = getattr(module, "__all__", None) or vars(module)
    return sorted(name for name in names if is_public(name, getattr(module, name)))


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def instruction_row(spec):
    generation = re.search(
        r"^    yield needs_generation\((\d),", inspect.getsource(spec.describe), re.M
    )
    chip = f"trn{int(generation[1]) - 1}" if generation else ""
    meaning = spec.describe.__doc__.partition("\n")[0]
    return f"| `{spec.name}` | {chip} | {meaning} |"


def tables():
    lines = []
    for module in ("isa", "collectives"):
        specs = [spec for _, spec in sorted(SPECS.items()) if spec.module == module]
        lines += ["", f"### Instructions of `nki.{module}`", ""]
        lines += ["| Name | From | Meaning |", "|---|---|---|", *map(instruction_row, specs)]
    lines += ["", "### Every other name", "", "| Where | Names |", "|---|---|"]
    for name, module in MODULES.items():
        names = public_names(module)
        functions = [each for each in names if isinstance(getattr(module, each), Operation)]
        if functions:
            lines.append(f"| `{name}`: operators, and functions of tiles | {listed(functions)} |")
        shown = {spec.name for spec in SPECS.values() if f"nki.{spec.module}" == name}
        hidden = {*functions, *shown} - {"device_print"}
        lines.append(f"| `{name}` | {listed(each for each in names if each not in hidden)} |")
    lines.append(f"| `NkiTensor` | {listed(x for x in dir(NkiTensor) if not x.startswith('_'))} |")
    return "\n".join(lines) + "\n"


def test_the_tables_are_current():
    assert PAGE.read_text().partition(MARK)[2] == tables(), f"run python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
