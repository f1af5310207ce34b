"""Kernels to read: ours from their source files, and Inductor's as it writes them."""

import ast
import logging
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fusedlab.bench.compiler import compile_obstacle
from fusedlab.observe.interrupts import libraries_survive_interrupts

_KERNELS = {"numba": ("cpu", "forward"), "triton": ("cuda", "forward_kernel")}
_CALL = re.compile(r"^ +(?:\w+ = )?((?:cpp|triton)_\w+|extern_kernels\.\w+|aten\.\w+)[.(]", re.M)


def kernel_source(backend: str) -> str:
    """Read a forward kernel from its file. Neither Numba nor Triton has to be installed.

    Args:
        backend: "numba" or "triton".

    Returns:
        The function's source.

    Raises:
        KeyError: For any other name.

    Example:
        >>> lab.kernel_source("triton").startswith("def forward_kernel(")
        True
    """
    folder, name = _KERNELS[backend]
    source = (Path(__file__).parents[1] / "ops" / folder / "kernels.py").read_text("utf-8")
    function = next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    return "\n".join(source.splitlines()[function.lineno - 1 : function.end_lineno])


@libraries_survive_interrupts()
def inductor_calls(function: Callable[[Tensor], Tensor], x: Tensor) -> list[str]:
    """List the kernels that `torch.compile` launches for a forward pass.

    Args:
        function: A function or module of one tensor.
        x: Its input.

    Returns:
        The kernels' names, in order.

    Raises:
        OSError: If this machine has no compiler for x's device.

    Example:
        >>> lab.inductor_calls(torch.relu, torch.ones(8))
        ['cpp_fused_relu_0']
    """
    if obstacle := compile_obstacle(x.device.type):
        raise OSError(f"torch.compile cannot run here: {obstacle}")
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    # A CUDA build of PyTorch logs that it found no GPU, though it compiles for the CPU.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    _, (forward, *_) = run_and_get_code(torch.compile(function), x)
    return _CALL.findall(forward.partition("def call(")[2])
