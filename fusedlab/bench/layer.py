"""Time one layer's forward and backward, and nothing around them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlab.bench.compiler import compile_obstacle, compiled
from fusedlab.bench.timing import interleaved
from fusedlab.functional import act_dropout
from fusedlab.ops.spec import make_spec

P = 0.1
Layer = Callable[[Tensor], Tensor]


class _PreviousLayer(torch.autograd.Function):
    """Hands out a buffer that may be overwritten and needs a gradient, at no cost."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, buffer: Tensor) -> Tensor:
        return buffer.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


def time_layers(
    layers: Mapping[str, Layer],
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    seconds: float = 2.0,
    grad: bool = True,
) -> dict[str, float]:
    """Seconds for forward, and with `grad` backward, of each layer on fresh normal values.

    A layer may overwrite its input, and returns a tensor of the same shape.
    """
    values, buffer, incoming = (torch.randn(*shape, dtype=dtype, device=device) for _ in range(3))
    weight = torch.zeros((), device=device, requires_grad=True)

    def step(layer: Layer) -> None:
        if grad:
            layer(_PreviousLayer.apply(weight, buffer)).backward(incoming)
        else:
            layer(buffer)

    steps = {name: partial(step, layer) for name, layer in layers.items()}
    return interleaved(steps, seconds=seconds, device=device, prepare=lambda: buffer.copy_(values))


def variants(activation: str, device: str, with_compile: bool = False) -> dict[str, Layer]:
    """The fused op and its rivals. The floor is the least that any elementwise layer can do."""
    spec = make_spec(activation, P)
    inplace = spec.rule.saves != "input"  # for the others, in place only adds a copy
    stock = spec.stock_activation
    stock_inplace = inplace and activation not in ("relu6", "hardtanh")  # PyTorch's copy too
    layers: dict[str, Layer] = {
        "fused": lambda x: act_dropout(x, activation, P, inplace=inplace),
        "eager": lambda x: F.dropout(stock(x, stock_inplace), P),
        "floor": lambda x: x.mul_(1.1),
    }
    if with_compile and compile_obstacle(device) is None:
        layers["torch.compile"] = compiled(lambda x: F.dropout(stock(x), P))
    return layers
