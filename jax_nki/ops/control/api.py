"""The public loops and branches: from pytrees and Python functions to the primitives."""

import numbers
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jax_nki.jaxpr.control_flow import cond_p, shared_consts, trace_loop, unify_branches
from jax_nki.jaxpr.layouts import layout_of, mesh_among, resharded
from jax_nki.jaxpr.tracing import Arrays, cached_on_jaxpr, evaluate, types_of
from jax_nki.jaxpr.varying import vary, varying_axes
from jax_nki.modes import current_mode
from jax_nki.ops.control import bounds, lockstep
from jax_nki.ops.control.analysis import runs_in_python
from jax_nki.ops.control.bounds import MOST_STEPS

T = TypeVar("T")


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Array, T], T],
    init_val: T,
    *,
    step: int = 1,
    max_steps: int | None = None,
    unroll: int | bool | None = None,
) -> T:
    """`lax.fori_loop`, as one on-chip loop, with reverse mode even when the bounds are traced.

    >>> import jax, jax_nki
    >>> def power(x, n):
    ...     return jax_nki.fori_loop(0, n, lambda i, product: product * x, 1.0, max_steps=8)
    >>> [float(each) for each in jax.jit(jax.value_and_grad(power))(2.0, 3)]
    [8.0, 12.0]

    The body is ordinary JAX, and each of its operations keeps its dtype and precision. Supports
    `jit`, `vmap` (each lane stops on its own), `shard_map`, explicit meshes, and
    derivatives of any order.

    Args:
      lower, upper: Integer scalars, perhaps traced. The loop covers `range(lower, upper, step)`.
      body_fun: Maps the index and the carry to the next carry, of the same structure and types.
      init_val: The first carry: any pytree of arrays.
      step: A positive Python int.
      max_steps: How many states to save for reverse mode, which needs it if a bound is traced. It
        never changes a value; if the loop runs longer, its gradient is NaN.
      unroll: How many steps to take in each trip of the chip's loop, which has a fixed cost. True
        takes them all, and needs constant bounds. By default it is one, or up to four if a step is
        short and mostly matmuls. It never changes a value.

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
    lower, upper = bounds.as_bound("lower", lower), bounds.as_bound("upper", upper)
    first, count = bounds.trip_count(lower, upper, step)
    unroll = _as_unroll(unroll, count)
    stride = bounds.wrap_integer(step, first.dtype)
    if runs_in_python(count):
        value: T = jax.tree.map(jnp.asarray, init_val)
        for k in range(int(count)):
            value = body_fun(first + bounds.wrap_integer(k * step, first.dtype), value)
        return value
    is_traced = isinstance(count, jax.core.Tracer)
    if not is_traced:
        max_steps = int(count) if max_steps is None else jax.core.min_dim(int(count), max_steps)
    first = vary(first, varying_axes(jax.typeof(count)))
    body, _, carry, tree = _trace_to_fixpoint("fori_loop", body_fun, None, init_val, [first], count)
    lockstep.refuse_divergence("fori_loop", "the trip count", jax.typeof(count), [body])

    # A kernel takes no 64-bit operand, but a 64-bit index compiles if its range is seen to fit 32
    # bits. So a constant first index and trip count are written into the body.
    is_constant = first.dtype.itemsize == 8 and not isinstance(lower, jax.core.Tracer)
    constant = (int(lower), MOST_STEPS if is_traced else int(count)) if is_constant else None

    def advance(k: Array, consts: Arrays, carry: Arrays, _: Arrays) -> Sequence[Arrays]:
        start = lax.full_like(first, constant[0]) if constant else consts[-1]
        k = jnp.minimum(k, np.int32(max(constant[1] - 1, 0))) if constant else k
        offset = lax.full_like(start, k)  # It has the bounds' dtype, and is weak if they are.
        i = start + (offset if step == 1 else offset * stride)
        return evaluate(body, i, *carry, consts=consts[: len(body.consts)]), []

    consts = [*body.consts, *(() if constant else [first])]
    loop, captured = _cached(
        [body],
        (step, constant, *types_of([count, *consts])),
        lambda: trace_loop(advance, None, jax.typeof(count), types_of(consts), types_of(carry), []),
    )
    loop = loop._replace(max_steps=max_steps, mode=current_mode(), unroll=unroll)
    return jax.tree.unflatten(tree, loop.bind(count, *captured, *consts, *carry)[1])


def while_loop(
    cond_fun: Callable[[T], ArrayLike],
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
    Supports `jit`, `vmap` (each lane stops on its own), `shard_map`, explicit meshes, and
    derivatives of any order.

    Args:
      cond_fun: Maps the carry to a boolean scalar.
      body_fun: Maps the carry to the next carry, of the same structure and types.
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
    return bind_while_loop(cond_fun, body_fun, value, max_steps)


def bind_while_loop(
    cond_fun: Callable[[T], ArrayLike],
    body_fun: Callable[[T], T],
    init_val: T,
    max_steps: int | None,
) -> T:
    """Traces the functions and binds the loop primitive, even under `jax.disable_jit`."""
    unused = np.int32(0)
    body, test, carry, tree = _trace_to_fixpoint(
        "while_loop", body_fun, cond_fun, init_val, [], unused
    )
    assert test is not None
    lockstep.refuse_divergence("while_loop", "the condition", test.out_avals[0], [body, test])
    consts, ours = [*body.consts, *test.consts], len(body.consts)
    loop, captured = _cached(
        [body, test],
        tuple(types_of(consts)),
        lambda: trace_loop(
            lambda k, consts, carry, x: (evaluate(body, *carry, consts=consts[:ours]), []),
            lambda consts, carry: evaluate(test, *carry, consts=consts[ours:])[0],
            jax.typeof(unused),
            types_of(consts),
            types_of(carry),
            [],
        ),
    )
    loop = loop._replace(max_steps=max_steps, mode=current_mode())
    return jax.tree.unflatten(tree, loop.bind(unused, *captured, *consts, *carry)[1])


def cond(
    pred: Any, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: object
) -> T:
    """`lax.cond`, as a branch on the chip.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> def root_or_zero(x):
    ...     return jax_nki.cond(x > 0, jnp.sqrt, jnp.zeros_like, x)
    >>> jax.vmap(jax.grad(root_or_zero))(jnp.array([-1.0, 4.0])).tolist()
    [0.0, 0.25]

    The branch not taken never affects a value or a gradient. It is skipped, unless `pred` is
    batched, or the call is in an on-chip loop or branch and is cheap or for NKI 0.7; then both run
    and one is selected.
    Each operation keeps its dtype and precision. Supports `jit`, `vmap`, `shard_map`, explicit
    meshes, and derivatives of any order.

    Args:
      pred: A boolean or numeric scalar.
      true_fun, false_fun: Functions of `operands`, whose results have one structure and type.
      operands: Pytrees of arrays.
    """
    _check_callable("cond", true_fun=true_fun, false_fun=false_fun)
    pred = jnp.asarray(pred) if jax.export.is_symbolic_dim(pred) else pred
    if not bounds.is_scalar(pred):
        raise TypeError(f"cond: pred is {bounds.describe(pred)}; pass a boolean or numeric scalar")
    if runs_in_python(pred):
        return (true_fun if pred else false_fun)(*operands)
    index = lax.ne(pred, lax.full_like(pred, 0)).astype(jnp.int32)
    return _branch("cond", "pred", index, {"false_fun": false_fun, "true_fun": true_fun}, operands)


def switch(index: Any, branches: Sequence[Callable[..., T]], *operands: object) -> T:
    """`lax.switch`, as a branch on the chip.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> def apply(which, x):
    ...     return jax_nki.switch(which, [jnp.negative, jnp.square, jnp.sqrt], x)
    >>> jax.vmap(apply, (0, None))(jnp.array([0, 1, 7]), 4.0).tolist()
    [-4.0, 16.0, 2.0]

    It makes the same promises as `cond`.

    Args:
      index: An integer scalar. It is clamped to the range of `branches`.
      branches: Functions of `operands`, whose results have one structure and type.
      operands: Pytrees of arrays.
    """
    if not isinstance(branches, Iterable) or not (branches := list(branches)):
        raise ValueError(
            f"switch: branches is {branches!r}; pass a sequence of one or more functions"
        )
    functions = {f"branches[{i}]": each for i, each in enumerate(branches)}
    _check_callable("switch", **functions)
    index = jnp.asarray(index) if jax.export.is_symbolic_dim(index) else index
    if not bounds.is_scalar(index) or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
        raise TypeError(f"switch: index is {bounds.describe(index)}; pass an integer scalar")
    last = len(branches) - 1
    if runs_in_python(index):
        return branches[min(max(int(index), 0), last)](*operands)
    clamped = jnp.clip(index, 0, min(last, jnp.iinfo(jnp.result_type(index)).max))
    return _branch("switch", "index", clamped.astype(jnp.int32), functions, operands)


def _branch(
    call: str, decider: str, index: Array, functions: dict[str, Callable[..., T]], operands: tuple
) -> T:
    traced = {
        name: jax.make_jaxpr(each, return_shape=True)(*operands) for name, each in functions.items()
    }
    returned = {name: _result_types(*each) for name, each in traced.items()}
    first, shape = next(iter(returned.items()))
    for name, other in returned.items():
        _check_alike(call, f"{name} returns", other, f"{first} returns", shape)
    jaxprs = [jaxpr for jaxpr, _ in traced.values()]
    lockstep.refuse_divergence(call, decider, jax.typeof(index), jaxprs)
    captured, places = shared_consts(jaxprs)
    branches = _cached(jaxprs, (places, *types_of(captured)), lambda: unify_branches(jaxprs)[0])
    results = cond_p.bind(
        index, *captured, *jax.tree.leaves(operands), branches=branches, mode=current_mode()
    )
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def as_max_steps(call: str, max_steps: Any) -> Any:
    if max_steps is None or jax.export.is_symbolic_dim(max_steps):
        return max_steps
    if not isinstance(max_steps, numbers.Integral) or int(max_steps) < 0:
        raise ValueError(
            f"{call}: max_steps is {max_steps!r}, but it sizes an array; "
            "pass a Python int that is not negative"
        )
    return int(max_steps)


def _as_unroll(unroll: object, count: Array) -> int:
    if unroll is not None and (not isinstance(unroll, numbers.Integral) or int(unroll) < 0):
        raise ValueError(f"fori_loop: unroll is {unroll!r}; pass a bool, or a positive Python int")
    if unroll is None or unroll is False:
        return int(unroll is False)
    steps = MOST_STEPS if unroll is True or not unroll else int(unroll)
    if not isinstance(count, jax.core.Tracer):
        return max(min(steps, int(count)), 1)
    if steps >= MOST_STEPS:
        raise ValueError(
            f"fori_loop: unroll is {unroll!r}, but a bound is traced, so not every step can be "
            "unrolled; pass the number of steps for each trip"
        )
    return steps


def _check_callable(call: str, **functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{call}: {name} is {function!r}; pass a function")


def _trace_to_fixpoint(
    call: str,
    body_fun: Callable,
    cond_fun: Callable | None,
    init_val: T,
    index: Arrays,
    count: ArrayLike,
) -> tuple[ClosedJaxpr, ClosedJaxpr | None, Arrays, Any]:
    """Traces the user's functions until the carry's types stop changing.

    As in `lax`, a weakly typed carry takes the dtype that the body gives it. Under `shard_map` a
    carry also takes the varying axes that the body or the trip count give it, and on an explicit
    mesh an unsharded one takes the body's sharding.
    """
    tree: Any
    carry, tree = jax.tree.flatten(init_val)
    while True:
        value = jax.tree.unflatten(tree, carry)
        body, shape = jax.make_jaxpr(body_fun, return_shape=True)(*index, value)
        test = None if cond_fun is None else _trace_condition(cond_fun, value)
        axes = varying_axes(jax.typeof(count), *(test.out_avals if test else ()))
        retyped, returned = carry, jax.tree.structure(shape)
        if tree == returned:
            pairs = zip(carry, body.out_avals, strict=True)
            retyped = [
                vary(
                    _split_like(_promote_weak(x, aval), aval, [*carry, *body.consts]),
                    axes | varying_axes(aval),
                )
                for x, aval in pairs
            ]
        if types_of(retyped) == types_of(carry):
            _check_alike(call, "init_val is", value, "body_fun returns", _result_types(body, shape))
            return body, test, carry, tree
        carry = retyped


def _promote_weak(value: Array, result: ShapedArray) -> Array:
    aval = jax.typeof(value)
    if not aval.weak_type or aval.dtype == result.dtype:
        return value
    with jax.numpy_dtype_promotion("standard"):
        return lax.convert_element_type(value, jnp.result_type(value, result))


def _split_like(value: Array, result: ShapedArray, operands: Arrays) -> Array:
    aval = jax.typeof(value)
    if any(layout_of(aval)) or aval.shape != result.shape:
        return value
    return resharded(value, mesh_among(operands), layout_of(result))


def _trace_condition(cond_fun: Callable[[T], ArrayLike], value: T) -> ClosedJaxpr:
    test, shape = jax.make_jaxpr(cond_fun, return_shape=True)(value)
    if (getattr(shape, "shape", None), getattr(shape, "dtype", None)) != ((), jnp.bool_):
        raise TypeError(
            f"while_loop: cond_fun returns {_describe_tree(shape)}; return a boolean scalar"
        )
    return test


def _result_types(jaxpr: ClosedJaxpr, shape: object) -> object:
    return jax.tree.unflatten(jax.tree.structure(shape), jaxpr.out_avals)


def _describe_tree(tree: object) -> object:
    def describe(leaf: object) -> str:
        aval = leaf if isinstance(leaf, ShapedArray) else jax.typeof(leaf)
        pairs = zip(aval.shape, layout_of(aval), strict=True)
        sizes = ("@".join(map(str, (size, *axes))) for size, axes in pairs)
        return f"{aval.dtype}[{', '.join(sizes)}]"

    return jax.tree.map(describe, tree)


def _check_alike(
    call: str, first_role: str, first: object, second_role: str, second: object
) -> None:
    a, b = _describe_tree(first), _describe_tree(second)
    if jax.tree.flatten(a) != jax.tree.flatten(b):
        raise TypeError(
            f"{call}: {first_role} {a}, but {second_role} {b}; "
            "give them the same structure, shapes, dtypes and shardings"
        )


_cache_of = cached_on_jaxpr(lambda _: dict[Hashable, Any]())


def _cached(jaxprs: Sequence[ClosedJaxpr], key: Hashable, make: Callable[[], T]) -> T:
    """Caches `make()` for as long as JAX caches `jaxprs`, its traces of the user's functions.

    The primitive then gets the same parameters each time, so an eager call reuses its compilation.
    """
    first, *others = (each.jaxpr for each in jaxprs)
    cache, full_key = _cache_of(first), (key, *map(weakref.ref, others))
    if full_key not in cache:
        cache[full_key] = make()
    return cache[full_key]
