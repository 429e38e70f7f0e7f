"""Problems for `ring_attention`, and their answers from dense attention on the whole sequence."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_nki


def layout(name, ranks, tokens):
    """The position of each token, with one rank's after another's."""
    places = np.arange(ranks * tokens, dtype=np.int32)
    if name == "striped":
        return places.reshape(tokens, ranks).T.ravel()
    if name == "zigzag":
        halves = places.reshape(2 * ranks, -1)
        return np.stack([halves[:ranks], halves[: ranks - 1 : -1]], 1).ravel()
    return np.random.default_rng(0).permutation(places) if name == "shuffled" else places


@dataclasses.dataclass
class Problem:
    """`order` names a layout to pass as `positions`, and `segments` counts packed documents."""

    ranks: int
    tokens: int
    heads: tuple = (2, 1)
    depth: int = 8
    batch: int = 1
    dtype: object = np.float32
    is_causal: bool = False
    order: str | None = None
    segments: int = 0
    scale: float | None = None

    def __post_init__(self):
        random, length = np.random.default_rng(self.tokens), self.ranks * self.tokens

        def normal(heads):
            shape = self.batch, length, heads, self.depth
            return random.standard_normal(shape, np.float32).astype(self.dtype)

        heads = self.heads[0], self.heads[1], self.heads[1]
        self.operands, self.tangents = (tuple(map(normal, heads)) for _ in range(2))
        self.cotangent, self.labels = normal(heads[0]), {}
        self.positions = np.tile(layout(self.order, self.ranks, self.tokens), (self.batch, 1))
        if self.order:
            self.labels["positions"] = self.positions
        if self.segments:
            cuts = np.sort(random.integers(0, length, (self.batch, 1, self.segments - 1)))
            ids = random.permutation(self.segments).astype(np.int32) - 1
            self.labels["segment_ids"] = ids[(self.positions[..., None] >= cuts).sum(-1)]

    def local(self, axis_name="x"):
        options = {"is_causal": self.is_causal, "scale": self.scale}
        return lambda q, k, v, labels: jax_nki.ring_attention(
            q, k, v, axis_name, **options, **labels
        )

    def sharded(self, mesh, axis_name="x", local=None, **options):
        spec, local = jax.P(None, axis_name), local or self.local(axis_name)
        return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, **options)

    def dense(self, q, k, v, labels):
        mask = np.ones((self.batch, q.shape[1], q.shape[1]), bool)
        if self.is_causal:
            positions = labels.get("positions", self.positions)
            mask = mask & (positions[:, :, None] >= positions[:, None])
        if "segment_ids" in labels:
            mask = mask & (labels["segment_ids"][:, :, None] == labels["segment_ids"][:, None])
        return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None], scale=self.scale)

    def derivatives(self, attend, dtype=None, with_tangent=False):
        """The result and the three gradients, and then the tangent if it is asked for."""

        @jax.jit
        def run(operands, tangents, cotangent, labels):
            out, pull_back = jax.vjp(lambda *xs: attend(*xs, labels), *operands)
            found = [out, *pull_back(cotangent)]
            if with_tangent:
                found.append(jax.jvp(lambda *xs: attend(*xs, labels), operands, tangents)[1])
            return found

        arrays = self.operands, self.tangents, self.cotangent
        return run(*jax.tree.map(lambda x: x.astype(dtype or x.dtype), arrays), self.labels)

    def check(self, attend, dense=None, with_tangent=False):
        """Allows a few roundings to the dtype, relative to each array's largest element."""
        found = self.derivatives(attend, with_tangent=with_tangent)
        expected = self.derivatives(dense or self.dense, np.float32, with_tangent)
        tolerance = max(2 * float(jnp.finfo(self.dtype).eps), 1e-5)
        for name, got, wanted in zip(
            ("out", "dq", "dk", "dv", "do"), found, expected, strict=False
        ):
            assert (got.shape, got.dtype) == (wanted.shape, self.dtype), name
            allowed = tolerance * max(np.abs(wanted).max(initial=0), 1)
            np.testing.assert_allclose(np.float32(got), wanted, 0, allowed, False, name)
