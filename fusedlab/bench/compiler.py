"""`torch.compile` as a variant, on machines that can run it."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])


def compile_obstacle(device: str = "cpu") -> str | None:
    """Why Inductor cannot build code for this device, or None if it can."""
    if torch.device(device).type == "cuda":
        return None if importlib.util.find_spec("triton") else "Triton is not installed"
    default = "cl" if os.name == "nt" else "g++"
    return None if shutil.which(os.environ.get("CXX", default)) else "there is no C++ compiler"


def memory_budget(share: float) -> Any:
    """A context in which the compiler holds only this share of what it would for backward."""
    return import_module("torch._functorch.config").patch(activation_memory_budget=share)


def compiled(function: F) -> F:
    torch.compiler.reset()  # or a long benchmark would reach the limit on recompilations
    return torch.compile(function, dynamic=False)  # type: ignore[return-value]
