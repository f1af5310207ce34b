"""Which modules could be one half of a pair, where each sits, and what rules one out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedlab.nn import ActDropout, PartialActivation
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.recipe import activation_name, make_recipe
from fusedlab.rewrite.modules import ABSORBED, Absorbed

TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_ACTIVATION_TYPES = tuple(row.module for name, row in ACTIVATIONS.items() if name != "identity")
# Known so that the report can name them. A row in the table takes precedence.
_OTHER_TYPES = (nn.PReLU, nn.RReLU, nn.CELU, nn.Mish, nn.Softplus, nn.Hardsigmoid)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Slot(NamedTuple):
    parent: nn.Module
    attribute: str


@dataclass(eq=False)
class Site:
    """An activation or a dropout, and each slot that holds it."""

    name: str
    module: nn.Module
    slots: list[Slot] = field(default_factory=list)

    @property
    def is_dropout(self) -> bool:
        return isinstance(self.module, tuple(ABSORBED))

    @property
    def saves(self) -> str:
        return make_recipe(self.module, 0.0).rule.saves


@dataclass
class Link:
    """An activation that feeds a dropout. A side that is a function call has no site."""

    activation: Site | None
    dropout: Site | None
    obstacle: str | None = None
    may_overwrite: bool = False
    output_is_written: bool = False
    output_is_saved: bool = False  # by the next layer, so that holding it costs nothing
    inputs: list[torch.Tensor] = field(
        default_factory=list
    )  # on the meta device, one for each call
    on_cuda: bool = False


def find_sites(model: nn.Module) -> dict[Slot, Site]:
    by_module: dict[int, Site] = {}
    sites = {}
    for prefix, parent in model.named_modules():
        if isinstance(parent, (ActDropout, PartialActivation)):
            continue
        members: dict[str, Any] = dict(parent._modules)  # named_children hides a repeated module
        if isinstance(parent, TRANSFORMER_LAYERS):
            members["activation"] = _as_module(parent.activation, parent.training)
        for attribute, module in members.items():
            is_candidate = isinstance(module, (*_ACTIVATION_TYPES, *_OTHER_TYPES, *ABSORBED))
            if is_candidate and not isinstance(module, Absorbed):
                site = Site(f"{prefix}.{attribute}".lstrip("."), module)
                site = sites[Slot(parent, attribute)] = by_module.setdefault(id(module), site)
                site.slots.append(Slot(parent, attribute))
    return sites


def is_hooked(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS)


def objection(site: Site) -> str | None:
    """Why this module cannot be replaced, whatever flows through it."""
    module, kind = site.module, type(site.module).__name__
    if not site.is_dropout and not isinstance(module, _ACTIVATION_TYPES):
        return f"{kind} has no fused form"
    if type(module) not in ABSORBED and activation_name(module) is None:
        return f"{site.name} is a subclass ({kind}), which may compute anything"
    if len(site.slots) > 1:
        return f"{site.name} is shared: the model holds it in {len(site.slots)} places"
    if is_hooked(module):
        return f"{site.name} has hooks, which would no longer see the same values"
    if module.state_dict():
        return f"{site.name} has parameters or buffers of its own"
    if not site.is_dropout:
        try:
            make_recipe(module, 0.0)
        except ValueError as error:
            return str(error)
    return None


def _as_module(activation: Any, training: bool) -> Any:
    """A stock module for a stock function such as F.gelu."""
    name = getattr(activation, "__name__", "")
    stock = (getattr(nn.functional, name, None), getattr(torch, name, None))
    if name in ACTIVATIONS and activation in stock:
        return ACTIVATIONS[name].module().train(training)
    return activation
