"""What a kernel may be given. It follows raw pointers, and can check nothing itself."""

import torch
from torch import Tensor


def bytes_for_bits(count: int) -> int:
    return (count + 7) // 8


def check_fit(x: Tensor, like: Tensor, *, bits: bool) -> None:
    """Raise unless x has the shape, dtype and device of `like`, or of one bit for each element."""
    shape = (bytes_for_bits(like.numel()),) if bits else like.shape
    dtype = torch.uint8 if bits else like.dtype
    if x.shape != shape or x.dtype != dtype or x.device != like.device:
        raise RuntimeError(
            f"the fused op needs a {dtype} tensor of shape {tuple(shape)} on {like.device}, "
            f"but got {x.dtype} of shape {tuple(x.shape)} on {x.device}. Did a saved-tensor hook, "
            "or an assignment to .data, change what it saved for backward?"
        )


def is_memory(x: Tensor, *, is_gradient: bool) -> bool:
    """Whether every element's value really lies where the pointer and the strides say."""
    try:
        offset = x.storage_offset() * x.itemsize
        # Asking for the storage is quicker, but leaves a reference to it, and autograd could then
        # no longer add to a gradient in place.
        if is_gradient or not x.is_contiguous():
            x.as_strided(x.shape, x.stride())  # raises if the storage is too small
        elif offset + x.nbytes > x.untyped_storage().nbytes():
            return False
        return x.data_ptr() != offset and not x.is_neg()  # a ZeroTensor's storage starts at 0
    except RuntimeError:  # it has no storage of its own, as when it is sparse or wraps another
        return False
