"""The functions that instructions take as `op=`, by name."""


class Operator(str):
    """The name of a function in `nki.language`, such as `add` or `exp`."""


def _named(names: str) -> frozenset[Operator]:
    return frozenset(map(Operator, names.split()))


EQUAL, MAXIMUM = Operator("equal"), Operator("maximum")
BITWISE = _named("bitwise_and bitwise_or bitwise_xor left_shift right_shift invert")
COMPARISONS = _named("equal not_equal less less_equal greater greater_equal")
ARITHMETIC = COMPARISONS | _named(
    "add subtract multiply maximum minimum logical_and logical_or logical_xor power abs_max abs_min"
)
# Allowed where a binary operator is expected; they ignore the second operand.
UNARY = _named("abs square relu rsqrt reciprocal bypass")
REDUCTIONS = _named(
    "add subtract multiply maximum minimum logical_and logical_or logical_xor "
    "bitwise_and bitwise_or bitwise_xor"
)
ACCUMULATIONS = _named("add multiply maximum minimum abs_max abs_min")
CUMULATIONS = _named("add subtract multiply maximum minimum")
PARTITION_REDUCTIONS = _named("add average maximum bitwise_and bitwise_or bitwise_xor")
RING_REDUCTIONS = _named("add minimum maximum")
SCALAR_ARITHMETIC = COMPARISONS | _named("add subtract multiply divide fmod minimum maximum")
ACTIVATIONS = _named(
    "copy square sigmoid relu prelu gelu gelu_dx gelu_apprx_tanh gelu_apprx_sigmoid "
    "gelu_apprx_sigmoid_dx silu silu_dx tanh softplus mish erf erf_dx exp log sin arctan sqrt "
    "rsqrt reciprocal sign abs log1p"
)

# The reductions in `nki.language` also stand for their operators.
ALIASES = {"max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply"}
