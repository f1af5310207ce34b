"""From the links that were seen to the modules that change, and the reasons for the rest."""

from dataclasses import dataclass, field

import torch

from fusedlab.observe import graph
from fusedlab.rewrite.candidates import Link, Site, Survey, Use, objection
from fusedlab.rewrite.forwards import needs_one_bit


@dataclass(frozen=True)
class Pair:
    """A fused pair, by the names of its modules. `bytes_saved` is for the example, if any."""

    activation: str
    dropout: str
    inplace: bool
    bytes_saved: int | None


@dataclass(frozen=True)
class Skip:
    """A pair that was left alone. A side that is not a module has no name."""

    activation: str | None
    dropout: str | None
    reason: str


@dataclass
class Plan:
    fused: list[Pair] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    changed: set[Site] = field(default_factory=set)
    overwritten: set[Site] = field(default_factory=set)  # activations before an in-place dropout


def make_plan(survey: Survey) -> Plan:
    plan = Plan()
    for link in dict.fromkeys(survey.links):
        if reason := link.obstacle or _add(link, survey, plan):
            first, second = (s.name if s else None for s in (link.activation, link.dropout))
            plan.skipped.append(Skip(first, second, reason))
    return plan


def _add(link: Link, survey: Survey, plan: Plan) -> str | None:
    """Put the pair into the plan, or say why not."""
    activation, dropout = link.activation, link.dropout
    assert activation is not None
    assert dropout is not None
    if reason := objection(activation) or objection(dropout):
        return reason
    gains = {site: _gain(site, survey) for site in (activation, dropout)}
    halves = {site for site, gain in gains.items() if gain > 0}
    if _saves_output(activation):
        if dropout.module.inplace:  # backward would fail
            halves.add(activation)
            plan.overwritten.add(activation)
            if survey.uses is not None and not needs_one_bit(activation.module):
                gains[activation] = -sum(use.bytes for use in survey.uses[activation])  # a copy
        elif survey.uses is None and dropout.module.p == 0:
            halves.discard(activation)  # the next layer gets that same output, and may well hold it
    if not halves:
        return f"it would free nothing: {_why_nothing(dropout, survey)}"
    if all(site.is_fused for site in halves):
        return "it is fused already"
    saved = sum(gains[site] for site in halves - plan.changed)  # a shared module counts once
    plan.changed |= halves
    inplace = getattr(activation.module, "inplace", False) or dropout.module.inplace
    plan.fused.append(
        Pair(activation.name, dropout.name, inplace, None if survey.uses is None else saved)
    )
    return None


def _gain(site: Site, survey: Survey) -> int:
    """How many bytes less this module would hold. With no example, only the sign tells."""
    if site.is_dropout:
        can_gain = isinstance(site.module, torch.nn.Dropout) and 0 < site.module.p < 1
    else:
        can_gain = needs_one_bit(site.module)
    if not can_gain or survey.uses is None:
        return int(can_gain)
    return sum(_held_by_stock(site, use) - (use.elements + 7) // 8 for use in survey.uses[site])


def _held_by_stock(site: Site, use: Use) -> int:
    if site.is_dropout:
        has_bool_mask = use.on_cuda and not site.module.inplace
        return use.elements if has_bool_mask else use.bytes
    is_held_anyway = use.others_save_output if _saves_output(site) else use.others_save_input
    return 0 if is_held_anyway else use.bytes


def _saves_output(activation: Site) -> bool:
    """Ask PyTorch, where it depends on the activation, on `inplace` and on the release."""
    module = activation.module
    with torch.inference_mode(False), torch.enable_grad():
        output = type(module).forward(module, torch.ones(1, requires_grad=True).clone())
    return "result" in dict(graph.saved_by(output.grad_fn))


def _why_nothing(dropout: Site, survey: Survey) -> str:
    if survey.uses is not None and not survey.uses[dropout]:
        return "no gradient flows through it"
    if isinstance(dropout.module, torch.nn.Dropout):
        return f"a dropout with p={dropout.module.p:g} holds no mask"
    return "a mask of whole channels is small already, and the activation's tensor has to stay"
