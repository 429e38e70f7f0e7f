"""Builds the executor, a plain shared library that `ctypes` loads. The rest is in pyproject.toml.

CXX chooses the compiler, CXXFLAGS and LDFLAGS add to its options, and JAX_NKI_WERROR=1 makes its
warnings errors.
"""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

FLAGS = [
    *("-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"),
    "-ffp-contract=off",  # Every CPU rounds alike.
    "-fno-strict-aliasing",  # A tensor may be viewed as any type.
    *("-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"),  # Loops vectorise; no value moves.
]


def options(variable):
    return shlex.split(os.environ.get(variable, ""))


def find_compiler():
    command = options("CXX") or ["c++"]
    if shutil.which(command[0]) is None:
        raise PlatformError(
            f"jax_nki needs a C++17 compiler, but '{command[0]}' was not found; install g++ or "
            "clang++ (`apt install g++`, `xcode-select --install`), or name one in CXX"
        )
    return command


def find_ffi_headers():
    spec = importlib.util.find_spec("jaxlib")
    if spec is None:
        raise PlatformError("jax_nki is built against jaxlib's headers; install jaxlib first")
    return Path(spec.submodule_search_locations[0], "include")


def run(command):
    if subprocess.run(command, check=False).returncode:
        raise CompileError(f"this failed: {shlex.join(map(str, command))}")


def is_current(target):
    """Whether an object is newer than every file that the compiler read for it."""
    try:
        rule = target.with_suffix(".d").read_text().replace("\\\n", " ")
        built = target.stat().st_mtime
        return all(os.stat(each).st_mtime < built for each in shlex.split(rule)[1:])
    except FileNotFoundError:
        return False


def write_atomically(target, write):
    """A process that has the old library loaded keeps it, and none sees half a file."""
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}")
    try:
        write(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


class BuildLibrary(build_ext):
    """Compiles only what has changed, in parallel, and links to neither Python nor jaxlib."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext):
        compiler = [*find_compiler(), *FLAGS, *options("CXXFLAGS")]
        command = [*compiler, "-Icsrc", "-isystem", str(find_ffi_headers())]
        if os.environ.get("JAX_NKI_WERROR") == "1":
            command.append("-Werror")
        folder = Path(self.build_temp, hashlib.sha256(repr(command).encode()).hexdigest()[:12])

        def compile_one(source):
            target = (folder / source).with_suffix(".o")
            if self.force or not is_current(target):
                arguments = ["-MMD", "-MF", target.with_suffix(".d"), "-c", source]
                write_atomically(target, lambda path: run([*command, *arguments, "-o", path]))
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        link = [*compiler, "-shared", *objects, *options("LDFLAGS")]
        write_atomically(self.get_ext_fullpath(ext.name), lambda path: run([*link, "-o", path]))

    def copy_file(self, infile, outfile, *args, **kwargs):
        write_atomically(outfile, lambda path: shutil.copy(infile, path))
        return outfile, True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "jax_nki.backends.cpu.libexecutor",
            sources=sorted(path.as_posix() for path in Path("csrc").rglob("*.cc")),
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
