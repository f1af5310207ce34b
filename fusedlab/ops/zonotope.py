"""ReLU on a zonotope, for all rows at once and with no write in place."""

import torch
from torch import Tensor


def relax(zonotope: Tensor, slopes: Tensor) -> Tensor:
    centre, errors = zonotope[..., 0], zonotope[..., 1:]
    radius = errors.abs().sum(dim=-1)
    lower, upper = centre - radius, centre + radius
    spans_zero = (lower < 0) & (upper > 0)

    # relu(x) - slope * x has its extremes at the two bounds and at x = 0, where it is 0. That 0 is
    # the minimum only for a slope in [0, 1]. A learned slope may be any, so we take all three.
    at_lower, at_upper = -slopes * lower, (1 - slopes) * upper
    top, bottom = torch.maximum(at_lower, at_upper), torch.minimum(at_lower, at_upper)
    top = torch.where(spans_zero, top, 0.0)
    bottom = torch.where(spans_zero & (bottom < 0), bottom, 0.0)

    factor = torch.where(spans_zero, slopes, (upper > 0).to(slopes.dtype))
    new_centre = factor * centre + (top + bottom) / 2
    new_errors = torch.diag_embed((top - bottom) / 2)
    return torch.cat([new_centre.unsqueeze(-1), factor.unsqueeze(-1) * errors, new_errors], dim=-1)
