"""`fori_loop`, `while_loop` and `cond`: from pytrees and Python functions to the primitives."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jax_nki.modes import current_mode
from jax_nki.ops.control import lockstep
from jax_nki.ops.control.bounds import (
    MOST_STEPS,
    as_bound,
    described,
    is_scalar,
    trip_count,
    wrapped,
)
from jax_nki.ops.control.branch import captured_by, cond_p, unify
from jax_nki.ops.control.jaxprs import evaluate, runs_in_python, types_of
from jax_nki.ops.control.loop import Values, bind_staged, stage
from jax_nki.ops.sharding import vary, varying_axes

T = TypeVar("T")


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    step: int = 1,
    max_steps: int | None = None,
) -> T:
    """`lax.fori_loop`, as one on-chip loop, with reverse mode even when the bounds are traced.

    >>> import jax, jax_nki
    >>> def power(x, n):
    ...     return jax_nki.fori_loop(0, n, lambda i, product: product * x, 1.0, max_steps=8)
    >>> [float(each) for each in jax.jit(jax.value_and_grad(power))(2.0, 3)]
    [8.0, 12.0]

    The body is ordinary JAX, and each of its operations keeps its dtype and precision. Supports
    `jit`, `vmap` (each lane stops on its own), `shard_map`, and derivatives of any order.

    Args:
      lower, upper: Integer scalars, perhaps traced. The loop covers `range(lower, upper, step)`.
      body_fun: From the index and the carry, the next carry, of the same structure and types.
      init_val: The first carry: any pytree of arrays.
      step: A positive Python int.
      max_steps: How many states to save for reverse mode, which needs it if a bound is traced. It
        never changes a value; if the loop runs longer, its gradient is NaN.

    Returns:
      The last carry.
    """
    if not isinstance(step, numbers.Integral) or not 0 < int(step) <= MOST_STEPS:
        raise ValueError(
            f"fori_loop: step is {step!r}, but the chip's loop holds it as a constant; "
            "pass a positive Python int"
        )
    step = int(step)
    max_steps = as_max_steps("fori_loop", max_steps)
    _check_callable("fori_loop", body_fun=body_fun)
    lower, upper = as_bound("lower", lower), as_bound("upper", upper)
    first, count = trip_count(lower, upper, step)
    stride = wrapped(step, first.dtype)
    if runs_in_python(count):
        value: T = jax.tree.map(jnp.asarray, init_val)
        for k in range(int(count)):
            value = body_fun(first + wrapped(k * step, first.dtype), value)
        return value
    is_traced = isinstance(count, jax.core.Tracer)
    if not is_traced:
        max_steps = int(count) if max_steps is None else jax.core.min_dim(int(count), max_steps)
    first = vary(first, varying_axes(jax.typeof(count)))
    body, _, carry, tree = _settle("fori_loop", body_fun, None, init_val, [first], count)
    lockstep.refuse_divergence("fori_loop", "the trip count", jax.typeof(count), [body])

    # The chip takes no 64-bit operand, but it does compile a 64-bit index whose range it can see.
    is_spelled = first.dtype.itemsize == 8 and not isinstance(lower, jax.core.Tracer)
    spelled = (int(lower), MOST_STEPS if is_traced else int(count)) if is_spelled else None

    def advance(k: Any, consts: Values, carry: Values, _: Values) -> Any:
        start = lax.full_like(first, spelled[0]) if spelled else consts[-1]
        k = jnp.minimum(k, np.int32(max(spelled[1] - 1, 0))) if spelled else k
        offset = lax.full_like(start, k)  # It has the bounds' dtype, and is weak if they are.
        i = start + (offset if step == 1 else offset * stride)
        return evaluate(body, i, *carry, consts=consts[: len(body.consts)]), []

    consts = [*body.consts, *(() if spelled else [first])]
    staged = _remembered(
        [body],
        (step, spelled, *types_of([count, *consts])),
        lambda: stage(advance, None, jax.typeof(count), types_of(consts), types_of(carry), []),
    )
    _, carry, _ = bind_staged(
        staged, count, consts, carry, max_steps=max_steps, mode=current_mode()
    )
    result: T = jax.tree.unflatten(tree, carry)
    return result


def while_loop(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    max_steps: int | None = None,
) -> T:
    """`lax.while_loop`, as one on-chip loop, with reverse mode.

    >>> import jax, jax_nki
    >>> def halve_below_one(x):
    ...     return jax_nki.while_loop(lambda c: c >= 1, lambda c: c / 2, x, max_steps=32)
    >>> [float(each) for each in jax.value_and_grad(halve_below_one)(6.0)]
    [0.75, 0.125]

    The functions are ordinary JAX, and each of their operations keeps its dtype and precision.
    Supports `jit`, `vmap` (each lane stops on its own), `shard_map`, and derivatives of any order.

    Args:
      cond_fun: From the carry, a boolean scalar.
      body_fun: From the carry, the next carry, of the same structure and types.
      init_val: The first carry: any pytree of arrays.
      max_steps: How many states to save for reverse mode, which needs it. It never changes a
        value; if the loop runs longer, its gradient is NaN.

    Returns:
      The first carry for which `cond_fun` is false.
    """
    max_steps = as_max_steps("while_loop", max_steps)
    _check_callable("while_loop", cond_fun=cond_fun, body_fun=body_fun)
    value = init_val
    if runs_in_python():
        value = jax.tree.map(jnp.asarray, value)
        while runs_in_python(proceeds := cond_fun(value)):
            if not proceeds:
                return value
            value = jax.tree.map(jnp.asarray, body_fun(value))
    return staged_while_loop(cond_fun, body_fun, value, max_steps)


def staged_while_loop(
    cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T, max_steps: int | None
) -> T:
    """`while_loop` as a primitive, even under `jax.disable_jit`."""
    unused = np.int32(0)
    body, test, carry, tree = _settle("while_loop", body_fun, cond_fun, init_val, [], unused)
    assert test is not None
    lockstep.refuse_divergence("while_loop", "the condition", test.out_avals[0], [body, test])
    consts, ours = [*body.consts, *test.consts], len(body.consts)
    staged = _remembered(
        [body, test],
        tuple(types_of(consts)),
        lambda: stage(
            lambda k, consts, carry, x: (evaluate(body, *carry, consts=consts[:ours]), []),
            lambda consts, carry: evaluate(test, *carry, consts=consts[ours:])[0],
            jax.typeof(unused),
            types_of(consts),
            types_of(carry),
            [],
        ),
    )
    mode = current_mode()
    _, carry, _ = bind_staged(staged, unused, consts, carry, max_steps=max_steps, mode=mode)
    result: T = jax.tree.unflatten(tree, carry)
    return result


def cond(pred: Any, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any) -> T:
    """`lax.cond`, as a branch on the chip.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> def root_or_zero(x):
    ...     return jax_nki.cond(x > 0, jnp.sqrt, jnp.zeros_like, x)
    >>> jax.vmap(jax.grad(root_or_zero))(jnp.array([-1.0, 4.0])).tolist()
    [0.0, 0.25]

    The branch not taken never affects a value or a gradient. It is skipped, unless `pred` is
    batched or the call is inside an on-chip loop or branch; then both run and one is selected.
    Each operation keeps its dtype and precision. Supports `jit`, `vmap`, `shard_map`, and
    derivatives of any order.

    Args:
      pred: A boolean or numeric scalar.
      true_fun, false_fun: Functions of `operands`, whose results have one structure and type.
      operands: Pytrees of arrays.
    """
    _check_callable("cond", true_fun=true_fun, false_fun=false_fun)
    pred = jnp.asarray(pred) if jax.export.is_symbolic_dim(pred) else pred
    if not is_scalar(pred):
        raise TypeError(f"cond: pred is {described(pred)}; pass a boolean or numeric scalar")
    if runs_in_python(pred):
        return (true_fun if pred else false_fun)(*operands)
    traced = [jax.make_jaxpr(each, return_shape=True)(*operands) for each in (false_fun, true_fun)]
    (if_false, false_shape), (if_true, true_shape) = traced
    _check_alike("cond", "true_fun returns", true_shape, "false_fun returns", false_shape)
    index = lax.ne(pred, lax.full_like(pred, 0)).astype(jnp.int32)
    jaxprs = [if_false, if_true]
    lockstep.refuse_divergence("cond", "pred", jax.typeof(index), jaxprs)
    captured, places = captured_by(jaxprs)
    branches = _remembered(jaxprs, (places, *types_of(captured)), lambda: unify(jaxprs)[0])
    results = cond_p.bind(
        index, *captured, *jax.tree.leaves(operands), branches=branches, mode=current_mode()
    )
    result: T = jax.tree.unflatten(jax.tree.structure(true_shape), results)
    return result


def as_max_steps(call: str, max_steps: Any) -> Any:
    if max_steps is None or jax.export.is_symbolic_dim(max_steps):
        return max_steps
    if not isinstance(max_steps, numbers.Integral) or int(max_steps) < 0:
        raise ValueError(
            f"{call}: max_steps is {max_steps!r}, but it sizes an array; "
            "pass a Python int that is not negative"
        )
    return int(max_steps)


def _check_callable(call: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{call}: {name} is {function!r}; pass a function")


def _settle(
    call: str, body_fun: Any, cond_fun: Any, init_val: Any, leading: Sequence[Any], count: Any
) -> tuple[ClosedJaxpr, ClosedJaxpr | None, Values, Any]:
    """Traces the user's functions until the carry's types hold still.

    As in `lax`, a weakly typed carry takes the dtype that the body gives it. Under `shard_map` a
    carry also takes the varying axes that the body or the trip count give it.
    """
    tree: Any
    carry, tree = jax.tree.flatten(init_val)
    while True:
        value = jax.tree.unflatten(tree, carry)
        body, shape = jax.make_jaxpr(body_fun, return_shape=True)(*leading, value)
        test = None if cond_fun is None else _condition(cond_fun, value)
        axes = varying_axes(jax.typeof(count), *(test.out_avals if test else ()))
        settled, returned = carry, jax.tree.structure(shape)
        if tree == returned:
            pairs = zip(carry, body.out_avals, strict=True)
            settled = [vary(_promoted(x, aval), axes | varying_axes(aval)) for x, aval in pairs]
        if types_of(settled) == types_of(carry):
            _check_alike(call, "init_val is", value, "body_fun returns", shape)
            return body, test, carry, tree
        carry = settled


def _promoted(value: Any, result: Any) -> Any:
    aval = jax.typeof(value)
    if not aval.weak_type or aval.dtype == result.dtype:
        return value
    with jax.numpy_dtype_promotion("standard"):
        return lax.convert_element_type(value, jnp.result_type(value, result))


def _condition(cond_fun: Any, value: Any) -> ClosedJaxpr:
    test, shape = jax.make_jaxpr(cond_fun, return_shape=True)(value)
    if (getattr(shape, "shape", None), getattr(shape, "dtype", None)) != ((), jnp.bool_):
        raise TypeError(f"while_loop: cond_fun returns {_spelled(shape)}; return a boolean scalar")
    jaxpr: ClosedJaxpr = test
    return jaxpr


def _spelled(tree: Any) -> Any:
    def spell(leaf: Any) -> str:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return f"{aval.dtype}{list(aval.shape)}"

    return jax.tree.map(spell, tree)


def _check_alike(call: str, first_role: str, first: Any, second_role: str, second: Any) -> None:
    a, b = _spelled(first), _spelled(second)
    if jax.tree.flatten(a) != jax.tree.flatten(b):
        raise TypeError(
            f"{call}: {first_role} {a}, but {second_role} {b}; "
            "give them the same structure, shapes and dtypes"
        )


_staged: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _remembered(jaxprs: Sequence[ClosedJaxpr], key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, kept while JAX keeps its traces of the user's functions.

    Equal parameters are what lets an eager call reuse its compilation.
    """
    first, *others = (each.jaxpr for each in jaxprs)
    cache = _staged.setdefault(first, {})
    full_key = (key, *map(weakref.ref, others))
    if full_key not in cache:
        cache[full_key] = make()
    result: T = cache[full_key]
    return result
