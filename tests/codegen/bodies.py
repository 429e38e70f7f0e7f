"""Random loop bodies, made of the supported operations.

Floats that feed other operations are small whole numbers, NaN or infinite, so that no order of
summation rounds them. An operation that does round only makes a result.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = ["float32", "float32", "bfloat16", "float16"]
DTYPES = [*FLOATS, "int32", "int32", "uint32", "bool", "int8", "uint16"]
SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 33, 128, 129, 200, 261, 515, 2051]
EXTREMES = [-(2**31), 2**31 - 1, 2**24 + 1, -1]


def choose(rng, options):
    return options[rng.integers(len(options))]


def random_shape(rng, most):
    shape = []
    for _ in range(rng.integers(5)):
        shape.append(choose(rng, [n for n in SIZES if n * math.prod(shape) <= most]))
    if shape and rng.random() < 0.03:
        shape[0] = 0
    return tuple(map(int, rng.permutation(shape)))


def random_array(rng, shape, dtype):
    x = np.array(rng.integers(-9, 10, shape))
    if dtype == "bool":
        return np.array(x > 0)
    x = x.astype(np.float32) if dtype in FLOATS else x
    if x.size and rng.random() < 0.4:
        odd = [np.nan, np.inf, -np.inf] if dtype in FLOATS else EXTREMES
        x.flat[rng.integers(0, x.size, 3)] = rng.choice(odd, 3)
    return x.astype(jnp.dtype(dtype))


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def tamed(x):
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -32, 32), x) if is_float(x) else x


def cast(x, dtype):
    if is_float(x) or not jnp.issubdtype(dtype, jnp.floating):
        return x.astype(dtype)
    return tamed(x.astype("float32")).astype(dtype)


def number(x):
    return x.astype("int32") if x.dtype == bool else x


def wide(x):
    return x.astype("float32") if is_float(x) else number(x)


class Body:
    """Applies random operations to `values` as it is traced. `control` is `lax` or `jax_nki`."""

    def __init__(self, seed, values, control, most, depth=0):
        self.rng = np.random.default_rng(seed)
        self.values, self.control, self.most, self.depth = list(values), control, most, depth
        self.unused, self.rounded = {}, []

    def grow(self, count):
        operations = [name for name in dir(self) if name.startswith("op_")]
        for _ in range(count):
            name = choose(self.rng, operations)
            if (result := getattr(self, name)(self.any())) is not None:
                # By position, since `lax.cond` may hand an operand back and ours never does.
                self.unused[len(self.values)] = result
                self.values.append(result)
        return self

    def choose(self, *options):
        return choose(self.rng, options)

    def below(self, n):
        return int(self.rng.integers(n))

    def any(self, positions=None):
        positions = positions or range(len(self.values))
        position = choose(self.rng, positions[-3:] if self.below(2) else positions)
        self.unused.pop(position, None)
        return self.values[position]

    def fitted(self, shape, dtype):
        """Some value, made to have this shape and dtype."""
        alike = [i for i, x in enumerate(self.values) if x.shape == shape]
        if alike and self.below(3):
            return cast(self.any(alike), dtype)
        x, part = self.any(), tuple(n if self.below(3) else 1 for n in shape)
        if not x.size or not math.prod(shape):
            return jnp.ones(shape, dtype)
        size = math.prod(part)
        repeated = jnp.broadcast_to(x.ravel(), (-(-size // x.size), x.size)).ravel()
        return jnp.broadcast_to(cast(repeated[:size].reshape(part), dtype), shape)

    def like(self, x):
        if self.below(5):
            return self.fitted(x.shape, x.dtype)
        return jnp.full_like(x, self.choose(0, 1, 2, 7))

    def index(self, *shape):
        return self.fitted(shape, "int32")

    def op_arithmetic(self, x):
        f = self.choose(lax.add, lax.sub, lax.mul, lax.max, lax.min)
        return tamed(f(*self.either_way(number(x), self.like(number(x)))))

    def op_division(self, x):
        x = number(x)
        return (lax.rem if is_float(x) or self.below(2) else lax.div)(x, self.like(x))

    def op_unary(self, x):
        return tamed(self.choose(jnp.negative, jnp.abs, jnp.sign, jnp.square)(number(x)))

    def op_rounding(self, x):
        f = self.choose(jnp.floor, jnp.ceil, jnp.round, lambda x: x.astype("int32"))
        return f(cast(x, "float32") * 0.25)

    def op_function(self, x):
        f = self.choose(jnp.exp, jnp.log, jnp.sqrt, jnp.tanh, jnp.sin, lax.rsqrt, lambda x: 3 / x)
        x = cast(x, "float32")
        self.rounded.append(f(jnp.where(x == 0, 0.5, x)))

    def op_comparison(self, x):
        return self.choose(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)(x, self.like(x))

    def op_bits(self, x):
        x = x.astype("int32") if is_float(x) else x
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        logic = lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, y: ~x
        return self.choose(*logic, *shifts * (x.dtype != bool))(x, self.like(x))

    def op_select(self, x):
        if x.dtype != bool and not self.below(3):
            return lax.clamp(self.like(x), x, self.like(x))
        return lax.select(self.fitted(x.shape, "bool"), x, self.like(x))

    def op_cast(self, x):
        return cast(x, self.choose(*DTYPES))

    def op_iota(self, x):
        if x.ndim:
            return lax.broadcasted_iota("int32", x.shape, self.below(x.ndim)) + x.astype("int32")

    def op_reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.below(2))
        f = self.choose(jnp.sum, jnp.any, jnp.all, *(jnp.max, jnp.min) * (x.size > 0))
        return tamed(f(wide(x) if f is jnp.sum else x, axes, keepdims=bool(self.below(2))))

    def op_along_axis(self, x):
        if x.ndim and x.size:
            f = self.choose(jnp.argmax, jnp.argmin, lax.cumsum, lax.cummax)
            return tamed(f(wide(x), self.below(x.ndim)))

    def op_dot(self, x):
        x = number(x)
        roles = [self.choose("batch", "summed", "free") for _ in x.shape]
        shared = [axis for axis, role in enumerate(roles) if role != "free"]
        free = random_shape(self.rng, 2 * self.most // max(1, x.size))[:2]
        letters = dict(zip("abcdefgh", (*x.shape, *free), strict=False))
        own, extra = "abcdefgh"[: x.ndim], "abcdefgh"[x.ndim :][: len(free)]
        other = "".join(self.rng.permutation([*(own[axis] for axis in shared), *extra]))
        kept = "".join(a for a, role in zip(own, roles, strict=True) if role != "summed") + extra
        y = self.fitted(tuple(letters[a] for a in other), x.dtype)
        if len(kept) <= 4:
            options = {"preferred_element_type": wide(x).dtype}
            return tamed(jnp.einsum(f"{own},{other}->{kept}", x, y, **options))

    def op_broadcast(self, x):
        if x.ndim < 4:
            size = choose(self.rng, [n for n in SIZES if n == 1 or n * x.size <= self.most])
            axis = self.below(x.ndim + 1)
            shape = (*x.shape[:axis], size, *x.shape[axis:])
            return jnp.broadcast_to(jnp.expand_dims(x, axis), shape)

    def op_reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.below(4)):
            shape.append(choose(self.rng, [n for n in range(1, 600) if rest % n == 0]))
            rest //= shape[-1]
        return x.reshape(tuple(self.rng.permutation([*shape, rest]))) if x.size else x.ravel()

    def op_transpose(self, x):
        return x.transpose(tuple(self.rng.permutation(x.ndim)))

    def op_slice(self, x):
        def part(n):
            start, stop = sorted((self.below(n + 1), self.below(n + 1)))
            return slice(start, stop + 1, self.choose(1, 1, 2, 3))

        return x[tuple(self.choose(part(n), slice(None), slice(None, None, -1)) for n in x.shape)]

    def op_concatenate(self, x):
        if x.ndim and x.size <= self.most:
            axis = self.below(x.ndim)
            shape = (*x.shape[:axis], self.below(x.shape[axis] + 2), *x.shape[axis + 1 :])
            return jnp.concatenate(self.either_way(x, self.fitted(shape, x.dtype)), axis)

    def op_pad(self, x):
        if x.size <= self.most:
            padding = [
                (self.below(4) - (n > 0), self.below(3), int(not self.below(4))) for n in x.shape
            ]
            padding = [each if self.below(2) else (0, 0, 0) for each in padding]
            return lax.pad(x, self.fitted((), x.dtype), padding)

    def op_window(self, x):
        if x.size:
            window = tuple(self.choose(1, n, 1 + self.below(n)) for n in x.shape)
            starts = [self.choose(self.index, lambda: 1)() for _ in x.shape]
            if self.below(2):
                return lax.dynamic_slice(x, starts, window)
            return lax.dynamic_update_slice(x, self.fitted(window, x.dtype), starts)

    def op_indexed(self, x):
        if x.ndim and x.size:
            axis, mode = self.below(x.ndim), self.choose("clip", "fill")
            ids = self.index(*random_shape(self.rng, self.most * x.shape[axis] // x.size // 4 + 1))
            ids = ids.ravel()[:150] if ids.size > 150 or x.ndim + ids.ndim > 5 else ids
            at = x.at[(*[slice(None)] * axis, ids)]
            taken = at.get(mode=mode, fill_value=1)
            update = self.choose(None, None, at.add, at.max)
            return (
                tamed(update(self.like(taken), mode=mode)) if update and x.itemsize == 4 else taken
            )

    def op_control(self, x):
        if self.depth:
            return None
        values, seeds = [self.any(), self.any()], self.rng.integers(2**31, size=2)

        def part(x, seed=seeds[0]):
            inner = Body(seed, [*values, x], self.control, self.most, 1).grow(2)
            return inner.fitted(x.shape, x.dtype)

        count = self.index() & 3
        return self.choose(
            lambda: self.control.cond(count > 1, part, lambda x: part(x, seeds[1]), x),
            lambda: self.control.fori_loop(0, count, lambda _, x: part(x), x),
            lambda: lax.scan(lambda x, _: (part(x), None), x, length=2)[0],
            lambda: jax.jit(jax.checkpoint(part))(x),
        )()

    def either_way(self, x, y):
        return (x, y) if self.below(2) else (y, x)


def random_program(seed, most=20_000, operations=10):
    """A function of `(control, count, carries, invariants)`, and the last three arguments."""
    rng = np.random.default_rng(seed)
    shapes = [random_shape(rng, most) for _ in range(3)]
    arrays = [random_array(rng, choose(rng, shapes), choose(rng, DTYPES)) for _ in range(5)]
    form = choose(rng, ["fori_loop", "fori_loop", "while_loop", "cond", "lanes"])
    count = np.array([2, 0, 3] if form == "lanes" else choose(rng, [0, 1, 2, 3, 3, 3]), np.int32)

    def program(control, count, carries, invariants):
        def step(i, state):
            values = [i.astype("int32"), *invariants, *state[0]]
            body = Body(seed, values, control, most).grow(operations)
            following = [body.fitted(x.shape, x.dtype) for x in carries]
            return following, list(body.unused.values()), body.rounded

        start = jax.eval_shape(step, jnp.int32(0), [carries])
        start = (carries, *jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), start[1:]))
        if form == "cond":
            return control.cond(count > 0, step, lambda _, state: state, count, start)
        if form == "while_loop":
            return control.while_loop(
                lambda s: s[0] < count, lambda s: (s[0] + 1, step(*s)), (jnp.int32(0), start)
            )[1]
        loop = lambda count: control.fori_loop(0, count, step, start)  # noqa: E731
        return jax.vmap(loop)(count) if form == "lanes" else loop(count)

    return program, (count, arrays[:3], arrays[3:])
