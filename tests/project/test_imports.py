"""Each layer imports only what the architecture allows it."""

import ast
import graphlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest

import jax_nki
from jax_nki import codegen, primitives

PACKAGE = Path(jax_nki.__file__).parent
NUMPY = ("numpy", "ml_dtypes")
ALLOWED = {
    "ir": ("jax_nki.ir", *NUMPY),
    "lang": ("jax_nki.lang", "jax_nki.ir", *NUMPY),
    "jaxpr": ("jax_nki.jaxpr", "jax_nki.compat", "jax", *NUMPY),
    "kernels": ("jax_nki.kernels", "nki"),
    "codegen": (
        "jax_nki.codegen",
        "jax_nki.compat",
        "jax_nki.jaxpr",
        "jax_nki.kernels.lib",
        "jax_nki.lang",
        "jax_nki.ir",
        "jax",
        "scipy",
        *NUMPY,
    ),
    "compat.py": ("jax",),
    "modes.py": ("jax_nki.backends", "jax_nki.faults", "jax_nki.ir", "jax"),
    "faults.py": ("jax_nki.backends", "jax_nki.ir", "jax", *NUMPY),
    "backends": ("jax_nki.backends", "jax_nki.lang", "jax_nki.ir", "jax", "scipy", *NUMPY),
}


def imports(folder):
    for file in folder.rglob("*.py") if folder.is_dir() else [folder]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from ((file, f"{module}.{alias.name}") for alias in node.names)


def is_under(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("layer", ALLOWED)
def test_layers(layer):
    allowed = (*ALLOWED[layer], *sys.stdlib_module_names)
    found = list(imports(PACKAGE / layer))
    assert found and not [(file, name) for file, name in found if not is_under(name, allowed)]


def test_ops_import_nothing_that_is_built_on_them():
    above = ("jax_nki.selftest", "jax_nki.demo", "jax_nki.profiling", "jax_nki.primitives")
    found = list(imports(PACKAGE / "ops"))
    assert found and not [(file, name) for file, name in found if is_under(name, above)]


def test_ops_use_only_what_the_compiler_exports():
    exported = {"jax_nki.codegen", *(f"jax_nki.codegen.{name}" for name in codegen.__all__)}
    used = {name for _, name in imports(PACKAGE / "ops") if is_under(name, ["jax_nki.codegen"])}
    for file in (PACKAGE / "ops").rglob("*.py"):
        used |= {f"jax_nki.{each}" for each in re.findall(r"\bcodegen\.\w+", file.read_text())}
    assert "jax_nki.codegen.kernel_body" in used and used <= exported


def test_the_compiler_does_not_know_the_ops_by_name():
    names = [getattr(primitives, each).name for each in primitives.__all__]
    private = "|".join([r"nki_\w+", *names, "linear", "ring", "varying"])
    for file in (PACKAGE / "codegen").rglob("*.py"):
        assert not re.findall(f'"({private})"', file.read_text()), file


def test_only_compat_asks_which_release_of_jax_this_is():
    asking = [file for file in PACKAGE.rglob("*.py") if "__version_info__" in file.read_text()]
    assert asking == [PACKAGE / "compat.py"]


def test_nothing_private_is_imported_from_jax():
    from_jax = [name for _, name in imports(PACKAGE) if is_under(name, ["jax", "jaxlib"])]
    assert from_jax and not [name for name in from_jax if "._" in name]


def test_only_kernels_import_nki_by_that_name():
    folders = {
        file.relative_to(PACKAGE).parts[0]
        for file, name in imports(PACKAGE)
        if is_under(name, ["nki"])
    }
    assert folders == {"kernels"}


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def import_graph():
    """For each module, the modules that it imports anywhere, even in a function or for typing."""
    graph = {module_name(file): set() for file in PACKAGE.rglob("*.py")}
    for file, name in imports(PACKAGE):
        importer, parts = module_name(file), name.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        if path := [each for each in prefixes if each in graph]:
            # The packages on the way are run too, unless the importer is itself inside them.
            graph[importer] |= {each for each in path if not is_under(importer, [each])}
            graph[importer] |= {path[-1]} - {importer}
    return graph


def test_there_is_no_import_cycle():
    graph = import_graph()
    assert "jax_nki.ir.statements" in graph["jax_nki.ir.program"]
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError lists the modules.
