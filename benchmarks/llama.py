"""A Llama-like model's loop over tokens, in plain JAX, for `estimates.py`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Those of an 8B model, with a cache of 2,048 positions.
WIDTH, HEADS, KV_HEADS, DEPTH, HIDDEN, LENGTH = 4096, 32, 8, 128, 14336, 2048


def weight_types(layers: int, vocabulary: int) -> dict[str, Any]:
    shapes = {"q": (WIDTH, WIDTH), "o": (WIDTH, WIDTH), "down": (HIDDEN, WIDTH)}
    shapes |= dict.fromkeys(("k", "v"), (WIDTH, KV_HEADS * DEPTH))
    shapes |= dict.fromkeys(("gate", "up"), (WIDTH, HIDDEN))
    gains = dict.fromkeys(("first_gain", "second_gain"), (WIDTH,))

    def typed(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    return {
        "embedding": typed(vocabulary, WIDTH),
        "head": typed(WIDTH, vocabulary),
        "layers": {name: typed(layers, *shape) for name, shape in (shapes | gains).items()},
    }


def _normalized(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotated(x: jax.Array, position: jax.Array) -> jax.Array:
    angle = position * 1e4 ** (-jnp.arange(DEPTH // 2) / (DEPTH // 2))
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


def _layer(x: jax.Array, w: dict[str, jax.Array], cache: Any, position: jax.Array) -> Any:
    y = _normalized(x) * (1 + w["first_gain"])
    q, k, v = ((y @ w[name]).reshape(len(x), KV_HEADS, -1, DEPTH) for name in "qkv")
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, new, position, 2)
        for old, new in zip(cache, (_rotated(k, position), v), strict=True)
    )
    scores = jnp.einsum("bkgh,bksh->bkgs", _rotated(q, position), keys, preferred_element_type="f4")
    scores = jnp.where(jnp.arange(LENGTH) <= position, scores * DEPTH**-0.5, -1e30)
    mixed = jnp.einsum("bkgs,bksh->bkgh", jax.nn.softmax(scores).astype(x.dtype), values)
    x += mixed.reshape(x.shape) @ w["o"]
    y = _normalized(x) * (1 + w["second_gain"])
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"], (keys, values)


def generate(control: Any, top_k: int | None, count: jax.Array, w: Any, first: jax.Array) -> Any:
    """The last of `count` tokens after `first`, and the values that the last layer gave them.

    `control` is `lax` or `jax_nki`. With no `top_k`, it takes the likeliest token.
    """

    def step(state: Any) -> Any:
        position, token, cache, key = state
        x, cache = lax.scan(
            lambda x, own: _layer(x, *own, position), w["embedding"][token], (w["layers"], cache)
        )
        logits = (_normalized(x) @ w["head"]).astype(jnp.float32)
        if top_k is None:
            return position + 1, logits.argmax(-1), cache, key
        key, own = jax.random.split(key)
        logits = jnp.where(logits < lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
        return position + 1, jax.random.categorical(own, logits), cache, key

    empty = jnp.zeros((len(w["layers"]["q"]), len(first), KV_HEADS, LENGTH, DEPTH), jnp.bfloat16)
    start = 0, first, (empty, empty), jax.random.key(0)
    _, token, (_, values), _ = control.while_loop(lambda state: state[0] < count, step, start)
    return token, values[-1, :, :, :2]
