"""Every activation: its formulas, then its row in the table. No other file names one.

1. A formula uses only arithmetic, comparisons and the functions of `primitives`, so that every
   back end can run it. `a` and `b` are the activation's arguments, and `g` the incoming gradient.
2. Comparisons are written so that NaN takes the branch that it takes in PyTorch.
3. A gradient gets only what its rule saves: one bit, the output `y`, or the input `x`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from fusedlab.ops.primitives import (
    Value,
    absolute,
    exp,
    expm1,
    normal_cdf,
    sigmoid,
    signbit,
    tanh,
    where,
)


@dataclass(frozen=True)
class Rule:
    """How to compute an activation, and its gradient from the little that is saved."""

    saves: Literal["bit", "output", "input"]
    value: Callable[..., Value]
    gradient: Callable[..., Value]
    bit: Callable[..., Value] | None = None
    # Whether backward has to draw the mask again, because what is saved does not show it.
    redraws: bool = True
    is_gate: bool = False  # the value is x where the bit is set, and 0 elsewhere


@dataclass(frozen=True)
class Activation:
    """A row of the table. `stock` is PyTorch's own form, which is used in evaluation."""

    module: type[nn.Module]
    stock: Callable[[Tensor, float, float, bool], Tensor]
    rule: Rule
    output_rule: Rule | None = None  # for save="output", where that is not the default
    defaults: tuple[float, float] = (0.0, 0.0)
    arguments: Callable[[Any], tuple[float, float]] | None = None  # reads a and b off a module
    matches: Callable[[Any], bool] | None = None  # where two rows share a module class


def identity_value(x: Value, a: Value, b: Value) -> Value:
    return x


def identity_bit(x: Value, a: Value, b: Value) -> Value:
    return ~(x < x)  # always set


def gated_gradient(g: Value, bit: Value, a: Value, b: Value) -> Value:
    return where(bit, g, 0.0)


def relu_value(x: Value, a: Value, b: Value) -> Value:
    return where(x <= 0.0, 0.0, x)


def relu_bit(x: Value, a: Value, b: Value) -> Value:
    return ~(x <= 0.0)


def relu_output_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    return where(y <= 0.0, 0.0, g)


def hardtanh_value(x: Value, a: Value, b: Value) -> Value:
    return where(x <= a, a, where(x >= b, b, x))


def hardtanh_bit(x: Value, a: Value, b: Value) -> Value:
    return ~((x <= a) | (x >= b))


def leaky_value(x: Value, a: Value, b: Value) -> Value:
    return where(x > 0.0, x, x * a)


def leaky_bit(x: Value, a: Value, b: Value) -> Value:
    return x > 0.0


def leaky_gradient(g: Value, bit: Value, a: Value, b: Value) -> Value:
    return where(bit, g, g * a)


def leaky_output_value(x: Value, a: Value, b: Value) -> Value:
    # A kept zero becomes -0.0, so that backward can tell it from a dropped element's +0.0.
    return where(x > 0.0, x, absolute(x * a) * -1.0)


def leaky_output_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    return where(y > 0.0, g, where((y == 0.0) & ~signbit(y), 0.0, g * a))


def elu_value(x: Value, a: Value, b: Value) -> Value:
    return where(x > 0.0, x, expm1(x) * a) * b


def elu_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * where(y > 0.0, b, y + a * b)


def sigmoid_value(x: Value, a: Value, b: Value) -> Value:
    return sigmoid(x)


def sigmoid_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * (1.0 - y) * y


def tanh_value(x: Value, a: Value, b: Value) -> Value:
    return tanh(x)


def tanh_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * (1.0 - y * y)


def gelu_value(x: Value, a: Value, b: Value) -> Value:
    return x * normal_cdf(x)


def gelu_gradient(g: Value, x: Value, a: Value, b: Value) -> Value:
    return g * (normal_cdf(x) + x * exp(x * x * -0.5) * 0.3989422804014327)  # 1 / sqrt(2 pi)


def gelu_tanh_value(x: Value, a: Value, b: Value) -> Value:
    return x * sigmoid(x * (x * x * b + 1.0) * a)  # (1 + tanh(u)) / 2 is sigmoid(2u)


def gelu_tanh_gradient(g: Value, x: Value, a: Value, b: Value) -> Value:
    gate = sigmoid(x * (x * x * b + 1.0) * a)
    return g * gate * (1.0 + (1.0 - gate) * x * (x * x * b * 3.0 + 1.0) * a)


def silu_value(x: Value, a: Value, b: Value) -> Value:
    return x * sigmoid(x)


def silu_gradient(g: Value, x: Value, a: Value, b: Value) -> Value:
    gate = sigmoid(x)
    return g * gate * (1.0 + x * (1.0 - gate))


def hardswish_value(x: Value, a: Value, b: Value) -> Value:
    return x * where(x <= -3.0, 0.0, where(x >= 3.0, 1.0, (x + 3.0) * (1.0 / 6.0)))


def hardswish_gradient(g: Value, x: Value, a: Value, b: Value) -> Value:
    return where(x <= -3.0, 0.0, where(x < 3.0, g * (x * (1.0 / 3.0) + 0.5), g))


_HARDTANH = Rule("bit", hardtanh_value, gated_gradient, hardtanh_bit, redraws=False)
_ELU = Rule("output", elu_value, elu_gradient)

ACTIVATIONS = {
    "identity": Activation(
        nn.Identity,
        lambda x, a, b, inplace: x,
        Rule("bit", identity_value, gated_gradient, identity_bit, redraws=False),
    ),
    "relu": Activation(
        nn.ReLU,
        lambda x, a, b, inplace: F.relu(x, inplace),
        Rule("bit", relu_value, gated_gradient, relu_bit, redraws=False, is_gate=True),
        output_rule=Rule("output", relu_value, relu_output_gradient, redraws=False),
    ),
    "relu6": Activation(
        nn.ReLU6, lambda x, a, b, inplace: F.relu6(x, inplace), _HARDTANH, defaults=(0.0, 6.0)
    ),
    "hardtanh": Activation(
        nn.Hardtanh,
        lambda x, a, b, inplace: F.hardtanh(x, a, b, inplace),
        _HARDTANH,
        defaults=(-1.0, 1.0),
        arguments=lambda module: (module.min_val, module.max_val),
    ),
    "leaky_relu": Activation(
        nn.LeakyReLU,
        lambda x, a, b, inplace: F.leaky_relu(x, a, inplace),
        Rule("bit", leaky_value, leaky_gradient, leaky_bit),
        output_rule=Rule("output", leaky_output_value, leaky_output_gradient, redraws=False),
        defaults=(0.01, 0.0),
        arguments=lambda module: (module.negative_slope, 0.0),
    ),
    "elu": Activation(
        nn.ELU,
        lambda x, a, b, inplace: F.elu(x, a, inplace),
        _ELU,
        defaults=(1.0, 1.0),
        arguments=lambda module: (module.alpha, 1.0),
    ),
    "selu": Activation(
        nn.SELU,
        lambda x, a, b, inplace: F.selu(x, inplace),
        _ELU,
        defaults=(1.6732632423543772, 1.0507009873554805),
    ),
    "sigmoid": Activation(
        nn.Sigmoid,
        lambda x, a, b, inplace: x.sigmoid_() if inplace else x.sigmoid(),
        Rule("output", sigmoid_value, sigmoid_gradient),
    ),
    "tanh": Activation(
        nn.Tanh,
        lambda x, a, b, inplace: x.tanh_() if inplace else x.tanh(),
        Rule("output", tanh_value, tanh_gradient),
    ),
    "gelu": Activation(
        nn.GELU,
        lambda x, a, b, inplace: F.gelu(x),
        Rule("input", gelu_value, gelu_gradient),
        matches=lambda module: module.approximate == "none",
    ),
    "gelu_tanh": Activation(
        nn.GELU,
        lambda x, a, b, inplace: F.gelu(x, approximate="tanh"),
        Rule("input", gelu_tanh_value, gelu_tanh_gradient),
        defaults=(1.5957691216057308, 0.044715),  # sqrt(8 / pi), and the cubic's weight
        matches=lambda module: module.approximate == "tanh",
    ),
    "silu": Activation(
        nn.SiLU,
        lambda x, a, b, inplace: F.silu(x, inplace),
        Rule("input", silu_value, silu_gradient),
    ),
    "hardswish": Activation(
        nn.Hardswish,
        lambda x, a, b, inplace: F.hardswish(x, inplace),
        Rule("input", hardswish_value, hardswish_gradient),
    ),
}
