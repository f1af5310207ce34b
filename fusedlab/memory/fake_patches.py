"""What `estimate` replaces, so that ordinary training code runs on fake tensors.

1. A DataLoader picks its indices for real, and loads in this process.
2. For CUDA, CPU tensors get what CUDA tensors would: autocast, foreach optimizers, dropout's mask.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from fusedlab.observe import internals
from fusedlab.observe.calls import Call
from fusedlab.observe.patches import Patches

Original = Callable[..., Any]
# CUDA's autocast runs these in float32, and the CPU's does not.
FLOAT32_ON_CUDA = frozenset(
    {"layer_norm", "group_norm", "softmax", "log_softmax", "softmin", "softplus", "normalize"}
    | {"sum", "cumsum", "cumprod", "logsumexp", "norm", "cosine_similarity", "reciprocal"}
    | {"exp", "expm1", "log", "log2", "log10", "log1p", "pow", "__pow__", "__rpow__", "rsqrt"}
    | {"acos", "asin", "cosh", "sinh", "tan", "erfinv", "square"}
)


@contextmanager
def training_code_runs(like_cuda: bool) -> Iterator[None]:
    optimizers: Any = sys.modules["torch.optim.optimizer"]
    with ExitStack() as stack:
        stack.enter_context(_loading)
        optimizers._foreach_supported_types.append(FakeTensor)
        stack.callback(optimizers._foreach_supported_types.remove, FakeTensor)
        if like_cuda:
            stack.enter_context(_like_cuda)
        yield


def run_as_on_cuda(call: Call) -> None:
    """Rule 2, for a call that is about to run."""
    if call.func is nn.functional.dropout:
        call.func = _dropout_as_on_cuda
    elif call.name in FLOAT32_ON_CUDA and torch.is_autocast_enabled("cpu"):
        call.func = _in_float32(call.func)


def _in_float32(func: Original) -> Original:
    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    return lambda *args, **kwargs: func(*internals.map_tensors(widen, args), **kwargs)


def _dropout_as_on_cuda(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """On CUDA, out-of-place dropout saves a bool mask. On the CPU it saves noise like its input."""
    if training and not inplace and 0 < p < 1:
        return torch.native_dropout(input, p, True)[0]
    return nn.functional.dropout(input, p, training, inplace)


def _is_dry_run() -> bool:
    """Other threads go on as before."""
    return bool(_get_current_dispatch_mode_stack())


def _for_real(original: Original, *args: Any) -> Any:
    with internals.no_function_modes(), _disable_current_modes():
        return original(*args)


def _load_here(original: Original, loader: Any) -> Any:
    if _is_dry_run():
        loader = copy.copy(loader)
        vars(loader).update(num_workers=0, timeout=0, pin_memory=False)
    return _for_real(original, loader)


def _autocast_on_cpu(
    original: Original, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda" and _is_dry_run():
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(self, device_type, dtype, *args, **kwargs)


def _with_cpu(original: Original) -> list[str]:
    return [*original(), *["cpu"] * _is_dry_run()]


_LOADERS = "torch.utils.data.dataloader"
_loading = Patches(
    [
        (f"{_LOADERS}:DataLoader", "__iter__", _load_here, None),
        (f"{_LOADERS}:_BaseDataLoaderIter", "_next_index", _for_real, None),
    ]
)
_like_cuda = Patches(
    [
        ("torch:autocast", "__init__", _autocast_on_cpu, None),
        ("torch.optim.optimizer", "_get_foreach_kernels_supported_devices", _with_cpu, None),
    ]
)
