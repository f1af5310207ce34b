"""Max pooling saves an int64 index for each result. A narrow copy of those tells both."""

import torch
from torch import Tensor

from fusedlab.recompute.call import SavingCall
from fusedlab.recompute.steps import View, convert


def is_dilated(call: SavingCall) -> bool:
    """Such a window can hold nothing but padding, and then its index points at no maximum."""
    dilation = call.args[4] if len(call.args) > 4 else call.kwargs.get("dilation", 1)
    return set(dilation) != {1} if isinstance(dilation, (tuple, list)) else dilation != 1


def index_dtype(x: Tensor, name: str) -> torch.dtype:
    """An index counts within one channel."""
    return torch.int16 if x.shape[-pooled_dims(name) :].numel() <= 2**15 else torch.int32


def pooled_dims(name: str) -> int:
    return int(name.removeprefix("max_pool")[0])


def picked(x: Tensor, indices: Tensor, dims: int, view: View, dtype: torch.dtype) -> Tensor:
    """The maxima, with no second search for them."""
    shape, strides, _ = view
    rows = (*x.shape[:-dims], -1)
    return convert(x.reshape(rows).gather(-1, indices.reshape(rows)).view(shape), strides, dtype)
