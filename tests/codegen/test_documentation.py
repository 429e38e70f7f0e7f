"""docs/supported-operations.md comes from the rules. Run this file to write it again."""

import collections
import pathlib

from jax_nki.codegen.lower.registry import DTYPES, RULES, Section
from jax_nki.jaxpr.decompositions.registry import DECOMPOSITIONS

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "supported-operations.md"
MARK = "<!-- tests/codegen/test_documentation.py writes the rest of this page. -->\n"


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def tables():
    lines = ["", f"Arrays may have any rank, and these dtypes: {listed(DTYPES)}."]
    for section in filter(lambda each: each.value, Section):
        by_note = collections.defaultdict(list)
        for name, rule in sorted((RULES | DECOMPOSITIONS).items()):
            if rule.section is section:
                by_note[rule.note].append(name)
        lines += ["", f"## {section.value}", "", "| Primitives | Notes |", "|---|---|"]
        lines += [f"| {listed(names)} | {note} |" for note, names in by_note.items()]
    return "\n".join(lines) + "\n"


def test_the_tables_are_current():
    assert PAGE.read_text().partition(MARK)[2] == tables(), f"run python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
