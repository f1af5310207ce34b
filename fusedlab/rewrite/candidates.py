"""Which modules could be one half of a pair, and what rules one out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedlab.nn import ActDropout, PartialActivation
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.spec import make_spec
from fusedlab.rewrite import forwards
from fusedlab.rewrite.modules import Absorbed

TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ACTIVATIONS: tuple[type[nn.Module], ...] = tuple(
    getattr(nn, name) for name in nn.modules.activation.__all__ if name != "MultiheadAttention"
)
_CANDIDATES: tuple[type[nn.Module], ...] = (*_DROPOUTS, *_ACTIVATIONS)
_FUSABLE: tuple[type[nn.Module], ...] = (*_DROPOUTS, *(row.module for row in ACTIVATIONS.values()))


@dataclass(eq=False)
class Site:
    """An activation or a dropout. A Transformer `layer` may hold a function in its place."""

    name: str
    module: Any
    layer: nn.Module | None = None

    @property
    def is_dropout(self) -> bool:
        return isinstance(self.module, _DROPOUTS)

    @property
    def is_fused(self) -> bool:
        forward = getattr(vars(self.module).get("forward"), "func", None)
        return forward in (forwards.activation, forwards.dropout)


class Use(NamedTuple):
    """One call of a site in the example's run, with a gradient flowing through it."""

    elements: int
    bytes: int
    on_cuda: bool
    others_save_input: bool
    others_save_output: bool


class Link(NamedTuple):
    """An activation that feeds a dropout. A side that is a function call has no site."""

    activation: Site | None
    dropout: Site | None
    obstacle: str | None = None


class Survey(NamedTuple):
    """The links of a model, and each site's uses. Only a run shows those."""

    links: list[Link]
    uses: dict[Site, list[Use]] | None = None


def find_sites(model: nn.Module) -> dict[nn.Module, Site]:
    """By the module, or by the Transformer layer whose activation is a function."""
    sites: dict[nn.Module, Site] = {}
    inside_ours: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, (ActDropout, PartialActivation, Absorbed)) or module in inside_ours:
            inside_ours.update(module.children())
        elif isinstance(module, _CANDIDATES):
            sites[module] = Site(name, module)
        elif isinstance(module, TRANSFORMER_LAYERS) and (twin := _activation_of(module)):
            sites[module] = Site(f"{name}.activation".lstrip("."), twin, module)
    return sites


def objection(site: Site) -> str | None:
    """Why this module cannot get another forward, whatever flows through it."""
    module, kind = site.module, type(site.module)
    if not isinstance(module, _FUSABLE):
        return f"{kind.__name__} has no fused form"
    if kind not in _FUSABLE:
        return f"{site.name} is a subclass ({kind.__name__}), which may compute anything"
    if "forward" in vars(module) and not site.is_fused:
        return f"{site.name} has been given a forward of its own"
    if not site.is_dropout:
        try:
            make_spec(module, 0.0)
        except ValueError as error:
            return str(error)
    return None


def _activation_of(layer: nn.Module) -> nn.Module | None:
    """A stock module for a stock function such as F.gelu. An earlier fuse leaves a module."""
    activation = vars(layer).get("activation")
    if isinstance(activation, _ACTIVATIONS):
        return activation
    name = getattr(activation, "__name__", "")
    stock = (getattr(nn.functional, name, None), getattr(torch, name, None))
    return ACTIVATIONS[name].module() if name in ACTIVATIONS and activation in stock else None
