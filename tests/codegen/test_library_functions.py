"""What `jax.numpy` and `jax.nn` functions and their gradients are made of changes with JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import check
from jax.scipy import special

X = np.linspace(0.1, 0.9, 12, dtype=np.float32).reshape(3, 4)
NUMPY = """abs arccos arcsin arcsinh arctan arctanh cbrt cos cosh cumprod cumsum deg2rad exp exp2
expm1 log log10 log1p log2 max mean prod reciprocal sin sinc sinh sqrt square std tan tanh var"""
NN = """celu elu gelu glu hard_sigmoid hard_swish hard_tanh leaky_relu log_sigmoid log_softmax
logsumexp mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus"""
PAIRS = "arctan2 copysign float_power fmod hypot logaddexp logaddexp2 maximum power true_divide"


def of_a_pair(name, x):
    return getattr(jnp, name)(x, 0.15 + x * x)


GROUPS = {
    "numpy": {name: getattr(jnp, name) for name in NUMPY.split()},
    "nn": {name: getattr(jax.nn, name) for name in NN.split()},
    "pairs": {name: functools.partial(of_a_pair, name) for name in PAIRS.split()},
    "others": {
        "arccosh": lambda x: jnp.arccosh(1 + x),
        "polyval": lambda x: jnp.polyval(x[0], x, unroll=1),
        "norm": jnp.linalg.norm,
        "standardize": lambda x: jax.nn.standardize(x * x - 0.3)[0, 0] / 16,
        "xlogy": lambda x: special.xlogy(x, x),
        **{name: getattr(special, name) for name in ("erf", "erfc", "expit", "logit", "ndtr")},
    },
}


@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients(group):
    cases = dict(GROUPS[group])
    for name, function in GROUPS[group].items():
        cases[name, "gradient"] = jax.grad(lambda x, f=function: jnp.sum(f(x) ** 2))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        check(cases, X, ulps=5, scale=1)
