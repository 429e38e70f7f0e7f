"""A kernel function with everything fixed but its tensors' values."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_nki.backends import sdk
from jax_nki.backends.results import format_types
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.errors import KernelError, Location
from jax_nki.ir.program import Program
from jax_nki.lang.recorder import Check, TensorType
from jax_nki.lang.replay import checked, replay
from jax_nki.lang.tracing import record


class TensorSlot:
    """Stands for a tensor among the leaves of a call's arguments."""


@dataclasses.dataclass(eq=False, repr=False)
class Specialization:
    """One way of calling a kernel. It is compared by identity, as a primitive's parameter.

    Attributes:
      tree, leaves: The call's `(args, kwargs)`, with `TensorSlot` in each tensor's place.
      original: `function` as the user gave it, under any `@nki.jit` and its options.
      reference: A JAX function of the same signature.
      out_shape: The results' types, if declared. The kernel is then recorded only when needed.
      is_generated: Whether AWS's compiler must be given the printed program, because the function
        is not plain NKI or because AWS's cache, which ignores globals, could be stale.
      leaves_rows_undefined: Whether its outputs are by design partly unwritten, which exempts it
        from `simulate`'s `check_uninitialized`.
      effects: JAX's effects of the host callbacks in a generated kernel.
      max_steps: Bounds its dynamic loops, for reverse mode.
      running: Makes the context in which the function or its reference runs.
    """

    name: str
    function: Callable[..., Any]
    tree: Any
    leaves: Sequence[Any]
    input_types: Sequence[TensorType]
    target: Target
    check: Check = "error"
    reference: Callable[..., Any] | None = None
    out_shape: Any = None
    original: object = None
    is_generated: bool = False
    leaves_rows_undefined: bool = False
    effects: frozenset[Any] = frozenset()
    max_steps: int | None = None
    running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __repr__(self) -> str:
        return self.name

    @property
    def has_out_shape(self) -> bool:
        return self.out_shape is not None

    def arguments(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments, with copies of the static ones, since a kernel may change them."""
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is TensorSlot else copied(leaf) for leaf in self.leaves]
        args, kwargs = jax.tree.unflatten(self.tree, leaves)
        return args, kwargs

    def inline(self, *tensors: Any) -> list[Any]:
        """Runs the function within the current recording, and returns its results' leaves."""
        with sdk.recording_with_our_nki(self.function) as translated:
            args, kwargs = translated(self.arguments(tensors))
            results, self._recorded_tree = jax.tree.flatten(self.function(*args, **kwargs))
        return results

    @functools.cached_property
    def program(self) -> Program:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        at = Location(code.co_filename, code.co_firstlineno) if code else None
        with self.running():
            program = record(self.name, self.inline, self.input_types, self.target, self.check, at)
        if self.has_out_shape:
            returned = [(view.shape, as_dtype(view.dtype.storage)) for view in program.outputs]
            self.check_results("the kernel", returned)
        return program

    def with_program(self, program: Program) -> "Specialization":
        """A kernel that runs a program derived from this one's, and returns a list."""
        types = [(each.shape, each.dtype) for each in program.inputs]
        leaves, tree = jax.tree.flatten(((TensorSlot,) * len(types), {}))
        derived = Specialization(
            program.name,
            lambda *tensors: replay(program, tensors),
            tree,
            leaves,
            types,
            self.target,
            self.check,
            original=self.original,
            is_generated=True,
            leaves_rows_undefined=self.leaves_rows_undefined,
            max_steps=self.max_steps,
        )
        derived.program = checked(program, self.check)
        derived._recorded_tree = jax.tree.structure([0] * len(program.outputs))
        return derived

    @property
    def output_tree(self) -> Any:
        if self.has_out_shape:
            return jax.tree.structure(self.out_shape)
        return self.program and self._recorded_tree

    @functools.cached_property
    def output_types(self) -> list[TensorType]:
        if self.has_out_shape:
            return [(tuple(x.shape), as_dtype(x.dtype)) for x in jax.tree.leaves(self.out_shape)]
        return [(view.shape, view.dtype) for view in self.program.outputs]

    def check_results(self, source: str, found: Sequence[tuple[Sequence[int], Any]]) -> None:
        """Raises unless the types that `source` returned are `output_types`."""
        expected = [(shape, dtype.storage) for shape, dtype in self.output_types]
        if [(tuple(shape), dtype) for shape, dtype in found] != expected:
            origin = "out_shape says" if self.has_out_shape else "the kernel returns"
            raise KernelError(
                f"{source} returns {format_types(found)}, but {origin} {format_types(expected)}; "
                "make their shapes and dtypes agree",
                self.name,
            )


def copied(value: Any) -> Any:
    """A deep copy of a static argument, where it has state that could change and can be copied."""
    if value is None or type(value) is object or callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, copy.Error):
        return value
