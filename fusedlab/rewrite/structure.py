"""The pairs of an nn.Sequential, whose data flow is its order."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from fusedlab.rewrite.candidates import TRANSFORMER_LAYERS, Link, Site, Slot, is_hooked

# Each returns a new tensor and does not save it.
_MAY_BE_OVERWRITTEN = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
)
_NEVER_WRITE = (
    *_MAY_BE_OVERWRITTEN,
    nn.MaxPool1d,
    nn.MaxPool2d,
    nn.AvgPool2d,
    nn.Softmax,
    nn.LogSoftmax,
)


class _Step(NamedTuple):
    module: nn.Module
    site: Site | None
    is_watched: bool  # by a hook on a container that ends or begins here


def is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def links_by_order(model: nn.Module, sites: dict[Slot, Site]) -> list[Link]:
    steps = list(_steps(model, sites))
    links, covered = [], {step.site for step in steps}
    for at, step in enumerate(steps):
        following = steps[at + 1] if at + 1 < len(steps) else None
        if step.site and not step.site.is_dropout and following and following.site:
            if following.site.is_dropout:
                links.append(_link(steps, at))
        elif type(step.module) in TRANSFORMER_LAYERS and "forward" not in vars(step.module):
            activation, dropout = (
                sites.get(Slot(step.module, n)) for n in ("activation", "dropout")
            )
            covered |= {site for slot, site in sites.items() if slot.parent is step.module}
            if activation and dropout:
                may_overwrite = _is_plain(step.module.get_submodule("linear1"), _MAY_BE_OVERWRITTEN)
                is_saved = _saves_its_input(step.module.get_submodule("linear2"))
                links.append(Link(activation, dropout, None, may_overwrite, False, is_saved))
    hidden = dict.fromkeys(
        site for site in sites.values() if site.is_dropout and site not in covered
    )
    reason = "it is inside a module with a forward of its own: pass an example input"
    return links + [Link(None, site, reason) for site in hidden]


def _link(steps: list[_Step], at: int) -> Link:
    activation, dropout = steps[at : at + 2]
    link = Link(activation.site, dropout.site)
    if dropout.is_watched:
        link.obstacle = "a hook on the container reads the activation's output"
    if at and not activation.is_watched:
        link.may_overwrite = _is_plain(steps[at - 1].module, _MAY_BE_OVERWRITTEN)
    passes_on = (nn.Identity, nn.Flatten, nn.Unflatten)
    reader = next((s.module for s in steps[at + 2 :] if not isinstance(s.module, passes_on)), None)
    link.output_is_written = reader is not None and not _is_plain(reader, _NEVER_WRITE)
    link.output_is_saved = at + 2 < len(steps) and _saves_its_input(steps[at + 2].module)
    return link


def _saves_its_input(module: nn.Module) -> bool:
    is_linear = _is_plain(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))
    is_unpadded = getattr(module, "padding_mode", "zeros") == "zeros"  # or it saves a padded copy
    return is_linear and is_unpadded and all(each.requires_grad for each in module.parameters())


def _steps(container: nn.Module, sites: dict[Slot, Site]) -> Iterator[_Step]:
    follows_hook = False
    for attribute, module in container._modules.items():
        if module is None:
            continue
        inner = [_Step(module, sites.get(Slot(container, attribute)), False)]
        has_hook = is_sequential(module) and is_hooked(module)
        if is_sequential(module):
            inner = list(_steps(module, sites))
        if inner and (follows_hook or has_hook):
            inner[0] = inner[0]._replace(is_watched=True)
        follows_hook = has_hook or (follows_hook and not inner)
        yield from inner


def _is_plain(module: nn.Module, types: tuple[type, ...]) -> bool:
    return type(module) in types and not is_hooked(module)
