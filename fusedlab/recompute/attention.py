"""Attention with dropout, where PyTorch has no fused kernel and would hold three score matrices."""

import torch
from torch import Tensor

from fusedlab.recompute import internals
from fusedlab.recompute.dropout import has_kernel
from fusedlab.recompute.settings import autocast_dtype


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's own steps, with the dropout as a call that `lean` sees. Or NotImplemented."""
    if not has_kernel(query, dropout_p) or 0 in (key.numel(), value.numel()):
        return NotImplemented
    device_type = query.device.type
    if low := autocast_dtype(device_type):  # last first, the order in which autocast makes nodes
        attn_mask = None if attn_mask is None else _autocast(attn_mask, low)
        value, key, query = (_autocast(each, low) for each in (value, key, query))
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    dtype = query.dtype
    with torch.autocast(device_type, enabled=False):
        if not _is_valid(query, key, value, attn_mask, enable_gqa) or not (
            internals.attends_in_plain_ops(query, key, value, attn_mask, dropout_p, **options)
        ):
            return NotImplemented
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        if dtype.itemsize == 2 and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
            query, key, value = query.float(), key.float(), value.float()
        weights = internals.attention_weights(query, key, attn_mask, **options)
        if enable_gqa and value.size(-3) != query.size(-3):
            value = value.repeat_interleave(query.size(-3) // value.size(-3), dim=-3)
        return (torch.dropout(weights, dropout_p, True) @ value).to(dtype)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _is_valid(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    """What the steps above would let through, PyTorch has to refuse in its own words."""
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return False
    if gqa and (min(query.dim(), value.dim()) < 3 or query.size(-3) % value.size(-3)):
        return False
    return query.dtype == key.dtype == value.dtype and min(query.dim(), key.dim(), value.dim()) >= 2
