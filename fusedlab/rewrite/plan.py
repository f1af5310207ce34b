"""Decide which modules get another forward, and why the other pairs are skipped.

1. A module changes only if it would then save fewer bytes for backward.
2. One more kind changes, since backward would fail otherwise: an activation that saves its output,
   before a dropout that overwrites it.
3. A module that is in several pairs counts once.
"""

from dataclasses import dataclass, field

import torch

from fusedlab.observe import graph
from fusedlab.ops.layout import bytes_for_bits
from fusedlab.rewrite.candidates import (
    Candidate,
    CandidatePair,
    DataFlow,
    ModuleCall,
    why_not_fusable,
)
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
class FusePlan:
    fused: list[Pair] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    changed: set[Candidate] = field(default_factory=set)
    overwritten: set[Candidate] = field(default_factory=set)  # the activations of rule 2


def make_plan(flow: DataFlow) -> FusePlan:
    plan = FusePlan()
    for pair in dict.fromkeys(flow.pairs):
        if reason := pair.skip_reason or _add(pair, flow, plan):
            first, second = (s.name if s else None for s in (pair.activation, pair.dropout))
            plan.skipped.append(Skip(first, second, reason))
    return plan


def _add(pair: CandidatePair, flow: DataFlow, plan: FusePlan) -> str | None:
    """Put the pair into the plan, or say why not."""
    activation, dropout = pair.activation, pair.dropout
    assert activation is not None
    assert dropout is not None
    if reason := why_not_fusable(activation) or why_not_fusable(dropout):
        return reason
    gains = {candidate: _gain(candidate, flow) for candidate in (activation, dropout)}
    to_change = {candidate for candidate, gain in gains.items() if gain > 0}
    if _saves_output(activation):
        if dropout.module.inplace:  # rule 2
            to_change.add(activation)
            plan.overwritten.add(activation)
            if flow.calls is not None and not needs_one_bit(activation.module):
                gains[activation] = -sum(call.bytes for call in flow.calls[activation])  # a copy
        elif flow.calls is None and dropout.module.p == 0:
            # The next layer gets that same output, and may well save it.
            to_change.discard(activation)
    if not to_change:
        return f"it would free nothing: {_why_nothing(dropout, flow)}"
    if all(candidate.is_fused for candidate in to_change):
        return "it is fused already"
    saved = sum(gains[candidate] for candidate in to_change - plan.changed)  # rule 3
    plan.changed |= to_change
    inplace = getattr(activation.module, "inplace", False) or dropout.module.inplace
    plan.fused.append(
        Pair(activation.name, dropout.name, inplace, None if flow.calls is None else saved)
    )
    return None


def _gain(candidate: Candidate, flow: DataFlow) -> int:
    """How many bytes fewer this module would save. With no example, 1 if any and 0 if none."""
    if candidate.is_dropout:
        can_gain = isinstance(candidate.module, torch.nn.Dropout) and 0 < candidate.module.p < 1
    else:
        can_gain = needs_one_bit(candidate.module)
    if not can_gain or flow.calls is None:
        return int(can_gain)
    calls = [call for call in flow.calls[candidate] if not call.lacks_kernel]
    return sum(_saved_by_stock(candidate, call) - bytes_for_bits(call.elements) for call in calls)


def _saved_by_stock(candidate: Candidate, call: ModuleCall) -> int:
    if candidate.is_dropout:
        has_bool_mask = call.on_cuda and not candidate.module.inplace
        return call.elements if has_bool_mask else call.bytes
    savers = call.output_savers if _saves_output(candidate) else call.input_savers
    return 0 if savers - {candidate} else call.bytes  # if another op saves it too, nothing is freed


def _saves_output(activation: Candidate) -> bool:
    """Whether the activation saves its output. Only running it can tell, in every release."""
    module = activation.module
    with torch.inference_mode(False), torch.enable_grad():
        output = type(module).forward(module, torch.ones(1, requires_grad=True).clone())
    return "result" in dict(graph.saved_by(output.grad_fn))


def _why_nothing(dropout: Candidate, flow: DataFlow) -> str:
    if flow.calls is not None and not flow.calls[dropout]:
        return "no gradient flows through it"
    if flow.calls is not None and all(call.lacks_kernel for call in flow.calls[dropout]):
        return "fusedlab has no kernel for this device"
    if isinstance(dropout.module, torch.nn.Dropout):
        return f"a dropout with p={dropout.module.p:g} holds no mask"
    return "a mask of whole channels is small already, and the activation's tensor has to stay"
