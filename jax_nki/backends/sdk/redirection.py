"""Points code that imported AWS's `nki` at ours, for the length of one recording.

Only the user's references change, and `sys.modules`; AWS's own modules are never written to.
"""

import contextlib
import importlib
import importlib.abc
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any

from jax_nki.lang import nki as our_nki
from jax_nki.lang.operations import Operation

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "ml_dtypes", "nki", "numpy", "scipy"}
_OUR_MACHINERY = ("jax_nki.backends", "jax_nki.ir", "jax_nki.lang")
_ATOMS = (int, float, str, bytes, types.NoneType)
_ABSENT = object()


def is_under_nki(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == "nki"


def belongs_to_aws(value: object) -> bool:
    """Whether AWS's package defines this function or class, or the class of this object."""
    owner = value if issubclass(type(value), type | types.FunctionType) else type(value)
    return is_under_nki(getattr(owner, "__module__", None))


def _is_users(module_name: object) -> bool:
    """Whether a module of this name may hold kernels or their helpers."""
    if not isinstance(module_name, str) or module_name == "__main__":
        return True
    in_library = module_name.partition(".")[0] in _LIBRARIES
    return not in_library and not module_name.startswith(_OUR_MACHINERY)


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that some code, or a function inside it, mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _groups_in(replica_group: object) -> Any:
    """The ranks in AWS's `ReplicaGroup`, which has no documented attribute for them."""
    for value in getattr(replica_group, "__dict__", {}).values():
        if isinstance(value, list | tuple) and all(isinstance(x, list | tuple) for x in value):
            return value
    return None


class Redirection:
    """Replaces references to AWS's modules, functions and kernels, and can put them all back.

    Every user module's globals are replaced. Whatever lies deeper (in a closure, a default, a
    container, a class or an object) is replaced if it can be reached from a value given to `reach`.
    """

    def __init__(self, aws: types.ModuleType) -> None:
        self.aws = aws
        jitted = aws.jit(_is_users)
        # An unsupported release may wrap kernels in plain functions, which are looked inside.
        self._kernel_types = (type(jitted),) if hasattr(jitted, "func") else ()
        self._group_type: type | None = None
        self._twins: dict[int, tuple[Any, Any]] = {}  # (AWS's object, ours), by the first's id.
        self._roots: list[Any] = []
        self._reached: dict[int, tuple[Any, Any]] = {}
        self._undo: list[Callable[[], object]] = []
        for name, ours in our_nki.MODULES.items():
            with contextlib.suppress(ImportError):  # Not every release has every module.
                self._pair(importlib.import_module(name), ours)

    def _pair(self, theirs: types.ModuleType, ours: types.ModuleType) -> None:
        self._twins[id(theirs)] = theirs, ours
        self._group_type = getattr(theirs, "ReplicaGroup", self._group_type)
        for name, our_value in vars(ours).items():
            value = None if name.startswith("_") else vars(theirs).get(name)
            if belongs_to_aws(value):
                self._twins.setdefault(id(value), (value, our_value))
                if isinstance(our_value, Operation):
                    Operation.twins.setdefault(our_value.__name__, value)

    def reach(self, value: Any) -> Any:
        """Redirects all that `value` refers to, and returns what should stand in its place."""
        self._roots.append(value)
        return self._ours(value)

    def apply(self) -> None:
        for name, module in list(sys.modules.items()):
            if _is_users(name) and issubclass(type(module), types.ModuleType):
                # Plain attribute access would wake a lazily loaded module.
                namespace = object.__getattribute__(module, "__dict__")
                for key, value in list(namespace.items()):
                    if id(value) in self._twins or issubclass(type(value), self._kernel_types):
                        self._redirect_item(namespace, key)
        for root in self._roots:
            self._ours(root)
        for name, module in our_nki.MODULES.items():  # For imports inside functions.
            self._set_item(sys.modules, name, module)
        finder = _FirstImports(self)
        sys.meta_path.insert(0, finder)
        self._undo.append(partial(sys.meta_path.remove, finder))

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._reached.clear()

    def _set_item(self, mapping: dict[Any, Any], key: Any, value: Any) -> None:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value

        def undo() -> None:
            if mapping.get(key, _ABSENT) is not value:  # The kernel has assigned to it since.
                return
            if before is _ABSENT:
                del mapping[key]
            else:
                mapping[key] = before

        self._undo.append(undo)

    def _redirect_item(self, mapping: dict[Any, Any], key: Any) -> None:
        if key in mapping and (ours := self._ours(mapping[key])) is not mapping[key]:
            self._set_item(mapping, key, ours)

    def _redirect(self, before: Any, assign: Callable[[Any], object]) -> None:
        if (ours := self._ours(before)) is not before:
            assign(ours)
            self._undo.append(partial(assign, before))

    def _ours(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        known = self._twins.get(id(value)) or self._reached.get(id(value))
        if known is None:
            self._reached[id(value)] = value, value  # Ends cycles.
            known = self._reached[id(value)] = value, self._rebuilt(value)
        return known[1]

    def _rebuilt(self, value: Any) -> Any:
        """A replacement for what cannot be changed in place; otherwise `value`, changed."""
        kind = type(value)
        if issubclass(kind, self._kernel_types):
            return our_nki.jit(self._ours(value.func))
        if kind is self._group_type and (groups := _groups_in(value)):
            return self._ours(kind)(groups)
        if issubclass(kind, tuple):
            items = [self._ours(item) for item in value]
            changed = any(map(operator.is_not, items, value))
            return getattr(kind, "_make", kind)(items) if changed else value
        if kind is partial:
            parts = value.func, value.args, value.keywords
            func, args, keywords = ours = self._ours(parts)
            return value if ours is parts else partial(func, *args, **keywords)
        if kind is staticmethod or kind is classmethod:
            func = self._ours(value.__func__)
            return value if func is value.__func__ else kind(func)
        self._look_inside(value)
        return value

    def _look_inside(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._look_inside_function(value)
        elif kind is types.MethodType:
            self._ours((value.__func__, value.__self__))
        elif kind is property:
            self._ours(value.fget)
        elif issubclass(kind, dict):
            for key in list(value):
                self._redirect_item(value, key)
        elif issubclass(kind, list):
            for i, item in enumerate(value):
                self._redirect(item, partial(value.__setitem__, i))
        elif issubclass(kind, type):
            if _is_users(value.__module__):
                self._ours(value.__bases__)
                for name, member in list(vars(value).items()):
                    if not name.startswith("__") or isinstance(member, types.FunctionType):
                        self._redirect(member, partial(setattr, value, name))
        elif issubclass(kind, our_nki.Kernel):
            self._ours(value.func)
        elif kind is types.SimpleNamespace or _is_users(kind.__module__):
            self._ours((kind, getattr(value, "__dict__", None)))

    def _look_inside_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                self._redirect(cell.cell_contents, partial(setattr, cell, "cell_contents"))
        if not _is_users(function.__globals__.get("__name__")):
            return
        self._redirect(function.__defaults__, partial(setattr, function, "__defaults__"))
        self._ours(function.__kwdefaults__)
        names = dict.fromkeys(names_in(function.__code__))
        namespaces = [function.__globals__]
        for namespace in namespaces:  # It grows, so that `helpers.table` is reached too.
            for name in names:
                self._redirect_item(namespace, name)
                module = namespace.get(name)
                if (
                    type(module) is types.ModuleType
                    and _is_users(module.__name__)
                    and not any(vars(module) is each for each in namespaces)
                ):
                    namespaces.append(vars(module))


class _FirstImports(importlib.abc.MetaPathFinder):
    """Makes a module that is first imported during a recording see AWS's package as it loads."""

    def __init__(self, redirection: Redirection) -> None:
        self._redirection = redirection
        self._thread = threading.get_ident()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if threading.get_ident() != self._thread or not _is_users(name):
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _SuspendingLoader(spec, self._redirection)
                return spec
        return None


class _SuspendingLoader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, redirection: Redirection) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._redirection = redirection

    def create_module(self, spec: ModuleSpec) -> types.ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: types.ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._redirection.restore()
        try:
            self._loader.exec_module(module)
        finally:
            self._redirection.apply()
