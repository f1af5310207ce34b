"""Stock PyTorch, given the fused op's mask."""

import importlib.util

import pytest
import torch
from torch import nn

from fusedlab import use_backend
from fusedlab.ops.dispatch import apply
from fusedlab.ops.spec import make_spec

MODULES = {
    "identity": nn.Identity(),
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(),
    "hardtanh": nn.Hardtanh(-0.5, 2.0),
    "leaky_relu": nn.LeakyReLU(0.2),
    "elu": nn.ELU(0.7),
    "selu": nn.SELU(),
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "hardswish": nn.Hardswish(),
}
VARIANTS = [(name, "auto") for name in MODULES] + [("relu", "output"), ("leaky_relu", "output")]
ONE_OF_EACH_KIND = ["relu", "leaky_relu", "tanh", "silu"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
KERNELS = [
    pytest.param("numba", "cpu", id="numba"),
    pytest.param("triton", "cpu", id="interpreter", marks=[needs_triton, no_gpu]),
    pytest.param("triton", "cuda", id="cuda", marks=pytest.mark.gpu),
]
BACKENDS = [
    pytest.param("reference", "cpu", id="reference"),
    pytest.param("reference", "cuda", id="reference-cuda", marks=pytest.mark.gpu),
    *KERNELS,
]


def fused(x, activation, p, *, seed=7, inplace=False, channelwise=False, save="auto"):
    spec = make_spec(activation, p, save, inplace, channelwise)
    return apply(x, spec, torch.tensor(seed, device=x.device) if p else None)


def mask_like(x, p, *, seed=7, channelwise=False):
    """What the reference keeps of a tensor that is laid out like x."""
    ones = torch.empty_strided(x.shape, x.stride(), device=x.device).fill_(1.0)
    with use_backend("reference"):
        return fused(ones, "identity", p, seed=seed, channelwise=channelwise) != 0


def stock(x, activation, p, keep, grad):
    """The output and the input's gradient, in float64."""
    x = x.detach().double().requires_grad_()
    y = torch.where(keep, activation(x) * (1 / (1 - p) if p < 1 else 0.0), 0.0)
    return y.detach(), torch.autograd.grad(y, x, grad.double())[0]
