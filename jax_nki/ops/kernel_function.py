"""`kernel`: turns an NKI kernel into a JAX function, and remembers its recordings."""

import collections
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, overload

import jax
import numpy as np

from jax_nki.backends import sdk
from jax_nki.backends.specialization import Specialization, TensorSlot, copied
from jax_nki.backends.world import World
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.errors import KernelError
from jax_nki.lang import recorder
from jax_nki.lang.recorder import Check, TensorType
from jax_nki.modes import check_lnc, current_mode
from jax_nki.ops.common import static_int
from jax_nki.ops.kernel import call
from jax_nki.ops.statics import Bindings, by_value

Function = Callable[..., Any]
_RECORDINGS_KEPT = 256
_MOST_STEPS = 1 << 24  # Trips are counted in float32.


@overload
def kernel(
    fn: Function,
    *,
    lnc: int | None = None,
    reference: Function | None = None,
    check: Check = "error",
    out_shape: Any = None,
    max_steps: int | None = None,
) -> Function: ...


@overload
def kernel(
    *,
    lnc: int | None = None,
    reference: Function | None = None,
    check: Check = "error",
    out_shape: Any = None,
    max_steps: int | None = None,
) -> Callable[[Function], Function]: ...


def kernel(
    fn: Function | None = None,
    *,
    lnc: int | None = None,
    reference: Function | None = None,
    check: Check = "error",
    out_shape: Any = None,
    max_steps: int | None = None,
) -> Any:
    """Makes a JAX function of an NKI kernel. It is also a decorator.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> import nki.language as nl
    >>> @jax_nki.kernel
    ... def double(x):
    ...     out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    ...     nl.store(out, nl.multiply(nl.load(x), 2.0))
    ...     return out
    >>> double(jnp.ones((1, 3))).tolist()
    [[2.0, 2.0, 2.0]]

    Arrays among the arguments, also inside tuples, lists and dicts, become tensors in HBM; they
    need at least one dimension and one element. Everything else is static. The caller's arrays
    never change, even if the kernel writes to its inputs. Shapes, dtypes and precision are the
    kernel's own. The function works eagerly and under `jit`, `vmap`, `scan`, `remat` and
    `shard_map`; on an explicit mesh, only a dimension that `vmap` maps over may be sharded. Its
    derivatives are NKI kernels too, derived from this one, unless you give it a `reference` or a
    `jax.custom_vjp`.

    Args:
      fn: The kernel, plain or `@nki.jit`.
      lnc: How many cores it runs on, 1 or 2. By default, as `target` says.
      reference: A JAX function of the same signature and results. It is the source of
        derivatives, and the lowering off Neuron except under `simulate`.
      check: What exceeding one of the chip's limits does: `"error"`, `"warn"` or `"off"`. What
        could not run anywhere, such as mismatched sizes, is always an error.
      out_shape: The results' shapes and dtypes, as a pytree of `jax.ShapeDtypeStruct`. With it
        the kernel is recorded only for a CPU run, so on Neuron it may use NKI calls that this
        package lacks; there its `vmap` is one call for each element.
      max_steps: The most trips that a dynamic loop may take, which reverse mode needs if it must
        save values from each. It changes no result; if a loop runs longer, the gradient is NaN.

    Raises:
      KernelError: When the function is called, if the kernel is invalid or exceeds a limit.
    """
    check_lnc(lnc)
    if check not in ("error", "warn", "off"):
        raise ValueError(f"check is {check!r}; pass 'error', 'warn' or 'off'")
    for role, value in (("fn", fn), ("reference", reference)):
        if value is not None and not callable(value):
            raise TypeError(f"{role} is {value!r}; pass a function")
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in jax.tree.leaves(out_shape)):
        raise TypeError(f"out_shape is {out_shape!r}; pass a pytree of jax.ShapeDtypeStruct")
    if max_steps is not None:
        max_steps = static_int("kernel", "max_steps", max_steps)
        if not 0 <= max_steps < _MOST_STEPS:
            raise ValueError(f"max_steps is {max_steps}; pass from 0 to {_MOST_STEPS - 1:,}")
    if fn is None:
        return functools.partial(
            kernel,
            lnc=lnc,
            reference=reference,
            check=check,
            out_shape=out_shape,
            max_steps=max_steps,
        )
    function, bracketed_lnc = sdk.unwrap(fn)
    recordings = _Recordings(function, fn, check, reference, out_shape, max_steps)

    @functools.wraps(function)
    def jax_function(*args: Any, **kwargs: Any) -> Any:
        if recorder.is_recording():  # Another kernel is calling this one.
            recorder.current().rewritten = True
            return function(*args, **kwargs)
        mode = current_mode(lnc or bracketed_lnc)
        return call(*recordings.find((args, kwargs), mode.target), mode)

    return jax_function


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _holds_no_array(value: object) -> bool:
    """Whether a value is wholly static. It is then not flattened, and reaches the kernel as is."""
    if isinstance(value, dict):  # Flattening would sort keys that may have no order.
        return all(map(_holds_no_array, value.values()))
    children, _ = jax.tree.flatten(value, is_leaf=lambda each: each is not value)
    if len(children) == 1 and children[0] is value:
        return not is_array(value)
    return all(map(_holds_no_array, children))


class _InOrder:
    """Wraps a dict as a pytree that keeps its order, since JAX would sort its keys."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self.entries = entries

    def flatten(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.DictKey(key), value) for key, value in self.entries.items()]
        return children, tuple(self.entries)

    @staticmethod
    def unflatten(keys: tuple[Any, ...], values: Iterable[Any]) -> Any:
        return dict(zip(keys, values, strict=True))


jax.tree_util.register_pytree_with_keys(_InOrder, _InOrder.flatten, _InOrder.unflatten)


def _in_order(value: Any) -> Any:
    """Wraps each dict in `value` that holds an array in `_InOrder`."""
    if is_array(value) or _holds_no_array(value):
        return value
    if type(value) is dict:
        return _InOrder({key: _in_order(each) for key, each in value.items()})
    return jax.tree.map(_in_order, value, is_leaf=lambda each: each is not value)


class _Recording(NamedTuple):
    specialization: Specialization
    bindings: Bindings


@dataclasses.dataclass
class _Recordings:
    """A cache of one kernel's specializations, which evicts the least recently used."""

    function: Function
    original: Function
    check: Check
    reference: Function | None
    out_shape: Any
    max_steps: int | None

    def __post_init__(self) -> None:
        named = getattr(self.function, "func", self.function)  # A partial has no name.
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self._cache: collections.OrderedDict[Hashable, _Recording] = collections.OrderedDict()
        self._was_redefined = False
        self._lock = threading.RLock()

    def find(self, arguments: tuple[Any, Any], target: Target) -> tuple[Specialization, list[Any]]:
        """Returns the specialization for a call's `(args, kwargs)`, and the arrays among them."""
        given, named = arguments
        args = tuple(map(_in_order, given))
        kwargs = _InOrder({name: _in_order(value) for name, value in named.items()})
        whole = args, kwargs
        containers = set(map(id, (whole, args, kwargs)))  # Flattened even if they hold no array.
        placed, tree = jax.tree.flatten_with_path(
            whole, is_leaf=lambda x: id(x) not in containers and _holds_no_array(x)
        )
        arrays = [leaf for _, leaf in placed if is_array(leaf)]
        types = tuple(self._type_of(leaf, path) for path, leaf in placed if is_array(leaf))
        leaves = [TensorSlot if is_array(leaf) else leaf for _, leaf in placed]
        key = (tree, by_value(leaves), types, target, World.current())
        with self._lock:
            if key in self._cache and self._cache[key].bindings.changed():
                del self._cache[key]
                self._was_redefined = True
            if key not in self._cache:
                self._cache[key] = self._specialize(tree, leaves, types, target)
                if len(self._cache) > _RECORDINGS_KEPT:
                    self._cache.popitem(last=False)
            self._cache.move_to_end(key)
            return self._cache[key].specialization, arrays

    def _specialize(self, tree: Any, leaves: list[Any], types: Any, target: Target) -> _Recording:
        leaves = [copied(leaf) for leaf in leaves]
        bindings = Bindings(self.function, self.reference, *leaves)
        specialization = Specialization(
            self.name,
            self.function,
            tree,
            leaves,
            types,
            target,
            self.check,
            self.reference,
            self.out_shape,
            self.original,
            is_generated=self._was_redefined or not inspect.isfunction(self.function),
            max_steps=self.max_steps,
            running=bindings.ignoring_changes,
        )
        _ = specialization.output_types  # Records it, so that a failure is not cached.
        return _Recording(specialization, bindings)

    def _type_of(self, array: jax.Array, path: tuple[Any, ...]) -> TensorType:
        aval = jax.typeof(array)
        try:
            if not aval.shape:
                raise KernelError(
                    "a tensor needs a dimension; to make it static pass a Python number (under "
                    "jit, with static_argnums), or to read it on the chip reshape it to (1, 1)"
                )
            if any(map(jax.export.is_symbolic_dim, aval.shape)):
                raise KernelError("a kernel is recorded for known sizes; export it for each one")
            if not aval.size:
                raise KernelError("a tensor cannot be empty; skip the call, or pad the array")
            return aval.shape, as_dtype(aval.dtype)
        except KernelError as error:
            problem = f"argument {self._label(path)} is {aval.str_short()}, but {error.problem}"
            raise KernelError(problem, self.name) from None

    def _label(self, path: tuple[Any, ...]) -> str:
        _, parameter, *inner = path
        name = getattr(parameter, "key", None)
        if name is None:
            code = getattr(self.function, "__code__", None)
            names = code.co_varnames[: code.co_argcount] if code else ()
            name = names[parameter.idx] if parameter.idx < len(names) else parameter.idx
        return f"{name}{jax.tree_util.keystr(tuple(inner))}"
