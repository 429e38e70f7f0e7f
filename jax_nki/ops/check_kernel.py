"""`check_kernel`: holds a kernel to its reference, to `vmap`, and to a hand-written gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_nki import compat
from jax_nki.ir.errors import KernelError
from jax_nki.jaxpr.calls import CUSTOM_CALLS, all_equations
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import compress, merge_by_mask
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.modes import current_mode, simulate
from jax_nki.ops.kernel import kernel_p
from jax_nki.ops.kernel_function import is_array

_Function = Callable[..., Sequence[Array]]
_TOLERANCES = {1: 0.25, 2: 2e-2}  # By the width of the narrowest float; 1e-4 from float32 up.


def check_kernel(
    op: Callable[..., Any], *args: Any, rtol: float | None = None, atol: float | None = None
) -> None:
    """Runs `op(*args)` on the CPU executor, and raises unless all that describes it agrees.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> import nki.language as nl
    >>> @jax_nki.kernel(reference=jnp.exp)
    ... def exp(x):
    ...     out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    ...     nl.store(out, nl.exp(nl.load(x)))
    ...     return out
    >>> jax_nki.check_kernel(exp, jnp.ones((4, 8)))

    It compares the kernel with its `reference`, its `vmap` with a loop, and a gradient from
    `jax.custom_vjp` or from the reference with the one derived from the kernel itself.

    Args:
      op: A function from `jax_nki.kernel`, or any that calls such functions.
      args: Its arguments. Bind keywords with `functools.partial`.
      rtol: The error allowed, relative to each element. By default 1e-4, or 2e-2 if an argument
        or a result is a float of 16 bits.
      atol: The error allowed besides. By default `rtol` times the array's root mean square.

    Raises:
      AssertionError: Two of them differ. The message names the worst element.
      KernelError: The kernel is invalid, or a hand-written gradient cannot be checked.
    """
    if not callable(op):
        raise TypeError(f"check_kernel: op is {op!r}; pass a function from jax_nki.kernel")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, int | float) and value >= 0):
            raise ValueError(f"check_kernel: {name} is {value!r}; pass a number from 0 up, or None")
    placed, tree = jax.tree.flatten_with_path(args)
    leaves = [leaf for _, leaf in placed]
    is_traced = [is_array(leaf) for leaf in leaves]
    names = [f"args{jax.tree_util.keystr(path)}" for path, _ in compress(is_traced, placed)]

    def function(*arrays: Array) -> Arrays:
        return jax.tree.leaves(
            op(*jax.tree.unflatten(tree, merge_by_mask(is_traced, arrays, leaves)))
        )

    with jax.default_device(jax.devices("cpu")[0]):
        arrays = [jnp.asarray(np.asarray(each)) for each in compress(is_traced, leaves)]
        with dataclasses.replace(current_mode(), simulate=False).restored():
            expected = function(*arrays)
        widths = [x.dtype.itemsize for x in (*arrays, *expected) if _is_float(x)]
        rtol = _TOLERANCES.get(min(widths, default=4), 1e-4) if rtol is None else rtol
        compare = functools.partial(_compare, rtol=rtol, atol=atol)
        with simulate():
            jaxpr = jax.make_jaxpr(function)(*arrays)
            if not any(map(_is_kernel, all_equations(jaxpr.eqns))):
                raise ValueError(
                    f"check_kernel: op is {op!r}, which calls no jax_nki.kernel; pass one that does"
                )
            results = function(*arrays)
            labels = [f"result {i}" for i in range(len(results))]
            compare("the kernel", "its reference", labels, results, expected)
            if arrays:
                compare("vmap", "a loop", labels, *_batched_and_looped(function, arrays))
            floats = [_is_float(each) for each in arrays]
            gradients = _both_gradients(function, jaxpr, arrays, floats, results)
            labels = [f"the gradient of {name}" for name in compress(floats, names)]
            if gradients is not None:
                compare("its given rule", "the kernel's own", labels, *gradients)


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _is_kernel(equation: JaxprEqn) -> bool:
    return equation.primitive is kernel_p


def _batched_and_looped(function: _Function, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The second lane has its floats halved, which keeps their signs and most domains."""
    other = [(x.astype(jnp.float32) / 2).astype(x.dtype) if _is_float(x) else x for x in arrays]
    stacked = [jnp.stack(pair) for pair in zip(arrays, other, strict=True)]
    looped = zip(function(*arrays), function(*other), strict=True)
    return list(jax.vmap(function)(*stacked)), [jnp.stack(pair) for pair in looped]


@dataclasses.dataclass(frozen=True)
class _WithoutRules(Interpreter):
    """Drops each kernel's reference, and the custom rules around kernels."""

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        if _is_kernel(equation):
            kernel = dataclasses.replace(equation.params["kernel"], reference=None)
            return kernel_p.bind(*operands, **equation.params | {"kernel": kernel})
        if _is_rule_around_kernel(equation):
            return self.evaluate(compat.called_jaxpr(equation), *operands)
        return super().apply(equation, operands)


def _is_rule_around_kernel(equation: JaxprEqn) -> bool:
    return equation.primitive.name in CUSTOM_CALLS and any(
        map(_is_kernel, all_equations([equation]))
    )


def _both_gradients(
    function: _Function, jaxpr: Any, arrays: Arrays, floats: Sequence[bool], results: Arrays
) -> tuple[Arrays, Arrays] | None:
    """The gradients by the rules given and by the kernel alone, if there are both."""
    equations, inexact = list(all_equations(jaxpr.eqns)), [_is_float(x) for x in results]
    is_written = any(map(_is_rule_around_kernel, equations))
    has_reference = any(_is_kernel(x) and x.params["kernel"].reference for x in equations)
    if not (any(floats) and any(inexact) and (is_written or has_reference)):
        return None
    rng = np.random.default_rng(0)
    weights = [
        jnp.asarray(rng.standard_normal(x.shape), x.dtype) for x in compress(inexact, results)
    ]

    def gradient(of: _Function) -> Arrays:
        def of_floats(*values: Array) -> Arrays:
            return compress(inexact, of(*merge_by_mask(floats, values, arrays)))

        return list(jax.vjp(of_floats, *compress(floats, arrays))[1](weights))

    try:
        own = gradient(_WithoutRules().function(jaxpr))
    except KernelError:
        if is_written:
            raise
        return None  # That is what its reference is for, and the two have been compared.
    return gradient(function), own


def _compare(
    first: str,
    second: str,
    labels: Sequence[str],
    found: Arrays,
    expected: Arrays,
    *,
    rtol: float,
    atol: float | None,
) -> None:
    for label, a, b in zip(labels, found, expected, strict=True):
        got, want = (np.asarray(each).astype(np.float64) for each in (a, b))
        finite = np.where(np.isfinite(want), want, 0)
        floor = rtol * np.sqrt(np.mean(finite**2)) if atol is None else atol
        allowed = (floor + rtol * np.abs(finite)) * _is_float(b)
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        with np.errstate(invalid="ignore"):
            excess = np.where(
                is_same, -np.inf, np.nan_to_num(np.abs(got - want), nan=np.inf) - allowed
            )
        if wrong := np.count_nonzero(excess > 0):
            at = np.unravel_index(np.argmax(excess), excess.shape)
            raise AssertionError(
                f"check_kernel: {label} differs in {wrong:,} of {excess.size:,} elements. The "
                f"worst is {[int(i) for i in at]}, where {first} gives {got[at]:.7g} and "
                f"{second} gives {want[at]:.7g}, with {allowed[at]:.3g} allowed; correct one of "
                "them, or pass a larger rtol or atol"
            )
