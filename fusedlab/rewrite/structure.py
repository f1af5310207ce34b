"""The pairs of an nn.Sequential, whose data flow is its order."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torch import nn

from fusedlab.rewrite.candidates import TRANSFORMER_LAYERS, Link, Site, Survey


def is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def survey_by_order(model: nn.Module, sites: dict[nn.Module, Site]) -> Survey:
    steps = list(_steps(model))
    neighbours = [(sites.get(a), sites.get(b)) for a, b in pairwise(steps)]
    # A layer's function feeds the layer's own dropout, and not what follows the layer.
    neighbours = [(first, second) for first, second in neighbours if first and not first.layer]
    known = set(steps)
    for layer in steps:
        if type(layer) in TRANSFORMER_LAYERS:
            activation = sites.get(layer) or sites.get(layer.activation)
            neighbours.append((activation, sites.get(layer.dropout)))
            known.update(layer.children())
    links = [
        Link(first, second)
        for first, second in neighbours
        if first and second and second.is_dropout and not first.is_dropout
    ]
    reason = "it is inside a module with a forward of its own: pass an example input"
    hidden = [site for module, site in sites.items() if site.is_dropout and module not in known]
    return Survey(links + [Link(None, site, reason) for site in hidden])


def _steps(container: Any) -> Iterator[Any]:
    for module in container:
        if module is not None:
            yield from _steps(module) if is_sequential(module) else [module]
