"""A probe for each family of operations that a loop's body may hold, against XLA on the CPU.

A family runs as one kernel. If that fails, its cases run alone, to find the smallest that does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_nki
from jax_nki.selftest import suspects
from jax_nki.selftest.probe import Probe, WrongResult

Cases = dict[str, Callable[[Any, Any], Any]]


class Family(NamedTuple):
    """Functions of the same two arrays.

    Attributes:
      rtol, atol: What a float may be off by, as for `np.isclose`. Anything else must be equal.
      is_elementwise: Whether a case can also run on any one element of the arrays.
    """

    cases: Cases
    x: np.ndarray
    y: np.ndarray
    rtol: float = 0
    atol: float = 0
    is_elementwise: bool = False


class _Mismatch(WrongResult):
    position: tuple[int, ...]


def _in_a_loop(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    def run(trips: Any, *arrays: Any) -> Any:
        types = jax.eval_shape(function, *arrays)
        start = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), types)
        return jax_nki.fori_loop(0, trips, lambda *_: function(*arrays), start)

    return jax.jit(run)(np.int32(1), *arrays)


def _compare(family: Family) -> None:
    def together(x: Any, y: Any) -> list[Any]:
        return [case(x, y) for case in family.cases.values()]

    suspects.clear()
    results = _in_a_loop(together, family.x, family.y)
    with jax.default_device(jax.devices("cpu")[0]):
        answers = jax.jit(together)(family.x, family.y)
    for name, result, answer in zip(family.cases, results, answers, strict=True):
        found, expected = np.asarray(result, np.float64), np.asarray(answer, np.float64)
        rtol, atol = (family.rtol, family.atol) if answer.dtype.kind in "fV" else (0, 0)
        wrong = np.argwhere(~np.isclose(found, expected, rtol, atol, equal_nan=True))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            where = f"of {family.x[at]} and {family.y[at]}" if family.is_elementwise else f"at {at}"
            error = _Mismatch(f"{name} {where} gives {found[at]:.10g}, not {expected[at]:.10g}")
            error.position = at
            raise error


def _fails(family: Family) -> Exception | None:
    try:
        _compare(family)
    except Exception as error:
        return error
    return None


def check(family: Family) -> str:
    """Raises the failure of the smallest part of `family` that has one."""
    if not _fails(family):
        return f"{', '.join(family.cases)}: agree"
    for name, case in family.cases.items():
        alone = family._replace(cases={name: case})
        if error := _fails(alone):
            if isinstance(error, _Mismatch) and family.is_elementwise:
                at = error.position
                _compare(alone._replace(x=np.array([family.x[at]]), y=np.array([family.y[at]])))
            family = alone
            break
    _compare(family)  # Once more, so that its kernel is the last to have run.
    raise WrongResult("it failed once, and then passed")


def on_pairs(cases: Cases, values: Sequence[float], dtype: Any, rtol: float = 0) -> Family:
    """Elementwise cases, on every pair of `values`."""
    x, y = np.meshgrid(*[np.array(values).astype(dtype)] * 2)
    return Family(cases, x.copy(), y.copy(), rtol, is_elementwise=True)


def binary(names: str) -> Cases:
    return {name: getattr(lax, name) for name in names.split()}


def unary(names: str, module: Any = lax, **options: Any) -> Cases:
    def of_first(name: str, x: Any, _: Any) -> Any:
        return getattr(module, name)(x, **options)

    return {name: functools.partial(of_first, name) for name in names.split()}


def _whole(*shape: int, below: int = 9) -> np.ndarray:
    """Small whole numbers, on which every order of summation agrees."""
    return np.random.default_rng(shape).integers(below, size=shape).astype(np.float32)


def _signed(*sizes: float) -> list[float]:
    return [0, *sizes, *(-size for size in sizes)]


def _as_index(x: Any) -> Any:
    return x.astype(np.int32)


def _key(x: Any) -> Any:
    return jax.random.key(_as_index(x[0, 0]), impl="threefry2x32")


def _positive_definite(x: Any) -> Any:
    return x @ x.T / 64 + 9 * jnp.eye(len(x))


def _complex_parts(z: Any) -> Any:
    return jnp.stack([z.real, z.imag])


_FLOATS = _signed(1e-12, 1e-3, 0.5, 0.999, 1, 1.001, 2.5, 7, 49, 1e5, 3e12)
_WORDS = _signed(1, 3, 31, 46341, 2**24 - 1, 2**24 + 1, 2**24 + 3, 2**31 - 1)
_BOUNDED = _signed(1e-6, 0.1, 0.49, 0.51, 0.9, 3, 20)
_CASTS: Cases = {
    f"to {name}": functools.partial(lambda name, x, _: x.astype(name), name)
    for name in ("int32", "uint8", "bfloat16", "float16", "bool")
}
_WINDOW = (3, 2), (2, 1), "SAME"

FAMILIES: dict[str, Callable[[], Family]] = {
    "float-arithmetic": lambda: on_pairs(
        binary("add sub mul rem max min lt eq") | unary("floor ceil round sign"), _FLOATS, "f4"
    ),
    "division": lambda: on_pairs(binary("div"), _FLOATS, "f4", 2e-7),
    "roots": lambda: on_pairs(unary("sqrt rsqrt cbrt"), [*_FLOATS, 1e-35, 1e37], "f4", 2e-6),
    "logarithms": lambda: on_pairs(unary("log log1p asinh acosh atanh"), _FLOATS, "f4", 1e-5),
    # AWS's bound for `exp` is 400 units in the last place, and `expm1` magnifies it.
    "exponentials": lambda: on_pairs(
        unary("exp expm1 logistic tanh sinh cosh erf"), _BOUNDED, "f4", 2e-4
    ),
    "trigonometry": lambda: on_pairs(
        unary("sin cos tan asin acos") | binary("atan2"), _FLOATS, "f4", 1e-5
    ),
    "integers": lambda: on_pairs(
        binary("add sub mul div rem max min lt eq bitwise_xor shift_left shift_right_arithmetic")
        | unary("abs population_count clz"),
        _WORDS,
        "i4",
    ),
    "casts": lambda: on_pairs(_CASTS, [*_FLOATS, 255.9, 1.00390625], "f4"),
    "shapes": lambda: Family(
        {
            "transpose": lambda x, _: x.T,
            "reshape": lambda x, y: x.reshape(y.shape) + y,
            "pad": lambda x, _: jnp.pad(x, ((3, 1), (0, 2))),
            "reverse": lambda x, _: x[::-1, ::-1],
            "concatenate": lambda x, y: jnp.concatenate([x[1:], y.T]),
            "broadcast": lambda x, y: x[:1] * y[:1].T + lax.broadcasted_iota("f4", x.shape, 0),
        },
        _whole(130, 9),
        _whole(9, 130),
    ),
    "indexing": lambda: Family(
        {
            "dynamic_slice": lambda x, i: lax.dynamic_slice(x, _as_index(i[:2]), (3, 5)),
            "dynamic_update_slice": lambda x, i: x.at[_as_index(i[0])].set(-1.0),
            "gather of rows": lambda x, i: x[_as_index(i)],
            "gather of columns": lambda x, i: x[:8, _as_index(i)],
            "scatter of rows": lambda x, i: x.at[_as_index(i)].add(x[: len(i)]),
            "scatter of elements": lambda x, i: x[0].at[_as_index(i)].max(i),
        },
        _whole(1100, 1024),  # Too large for SBUF, so that DMA takes the indices.
        _whole(65, below=1000),
    ),
    "reductions": lambda: Family(
        unary("sum max argmax cumsum", jnp, axis=1)
        | {
            "sum of rows": lambda x, _: x.sum(0),
            "min of rows": lambda x, _: x.min(0),
            "wrapping sum": lambda x, _: (_as_index(x) * (2**28 + 1)).sum(),
        },
        _whole(130, 40),
        _whole(1),
    ),
    "matmuls": lambda: Family(
        {
            "float32": jnp.matmul,
            "bfloat16": lambda x, y: jnp.matmul(
                x.astype("bfloat16"), y.astype("bfloat16"), preferred_element_type="f4"
            ),
            "batched": lambda x, y: x.reshape(2, 65, 140) @ y.reshape(2, 140, 35),
            "int32": lambda x, y: _as_index(x[:4]) * (2**24 + 1) @ _as_index(y[:, :3]),
        },
        _whole(130, 140),
        _whole(140, 70),
    ),
    "sorting": lambda: Family(
        unary("sort argsort", jnp) | {"top_k": lambda x, _: lax.top_k(x, 3)[1]},
        _whole(5, 40),
        _whole(1),
    ),
    "selection": lambda: Family(
        {"top_k with ties": lambda x, _: lax.top_k(x, 20)[1]}, _whole(3, 2000), _whole(1)
    ),
    # At LNC2 this is large enough to be divided between the cores, which then exchange their sums.
    "two-cores": lambda: Family(
        {"layer": lambda x, w: jnp.sign(jnp.sign(x - 4) @ (w - 4)) @ (w - 4).T},
        _whole(4, 1024),
        _whole(1024, 4096),
    ),
    "windows": lambda: Family(
        {
            "convolution": lambda x, y: lax.conv(x[None, None], y[None, None], (1, 2), "SAME"),
            "max pooling": lambda x, _: lax.reduce_window(x, -np.inf, lax.max, *_WINDOW),
        },
        _whole(20, 9),
        _whole(3, 2),
    ),
    "linear-algebra": lambda: Family(
        {
            "cholesky": lambda x, _: jnp.linalg.cholesky(_positive_definite(x)),
            "solve": lambda x, y: jnp.linalg.solve(_positive_definite(x), y),
            "eigenvalues": lambda x, _: jnp.linalg.eigvalsh(_positive_definite(x)),
            "fft": lambda x, _: _complex_parts(jnp.fft.rfft(x)),
        },
        _whole(4, 6),
        _whole(4, 2),
        rtol=1e-4,
        atol=1e-4,
    ),
    "random-numbers": lambda: Family(
        {
            "bits": lambda x, _: jax.random.bits(_key(x), (130, 3)),
            "normal": lambda x, _: jax.random.normal(_key(x), (130, 3)),
        },
        _whole(1, 1),
        _whole(1),
        rtol=1e-4,
    ),
}


def family_probe(family: Callable[[], Family], **options: Any) -> Probe:
    return Probe(lambda: check(family()), **options)


PROBES = {name: family_probe(family) for name, family in FAMILIES.items()}
