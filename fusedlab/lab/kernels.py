"""Kernels to read: ours from their source files, and Inductor's as it writes them."""

import ast
import logging
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fusedlab.bench.compiler import compile_obstacle

_KERNELS = {"numba": ("cpu", "forward"), "triton": ("cuda", "forward_kernel")}
_CALL = re.compile(r"^ +(?:\w+ = )?((?:cpp|triton)_\w+|extern_kernels\.\w+|aten\.\w+)[.(]", re.M)


def kernel_source(backend: str) -> str:
    """The forward kernel of "numba" or "triton". Neither has to be installed."""
    folder, name = _KERNELS[backend]
    source = (Path(__file__).parents[1] / "ops" / folder / "kernels.py").read_text("utf-8")
    function = next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    return "\n".join(source.splitlines()[function.lineno - 1 : function.end_lineno])


def inductor_calls(function: Callable[[Tensor], Tensor], x: Tensor) -> list[str]:
    """The kernels that `torch.compile` launches for a forward pass. Inductor's API is private."""
    if obstacle := compile_obstacle(x.device.type):
        raise OSError(f"torch.compile cannot run here: {obstacle}")
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    # A CUDA build of PyTorch logs that it found no GPU, though it compiles for the CPU.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    _, (forward, *_) = run_and_get_code(torch.compile(function), x)
    return _CALL.findall(forward.partition("def call(")[2])
