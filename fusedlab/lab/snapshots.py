"""Whether a silent fault has changed the gradient, for an experiment that names no reference.

The reference is then the same code with a snapshot of each saved tensor. It counts only if its own
run has no finding, since a snapshot does not reach everything, and if its losses are the same.
"""

import contextlib
import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fusedlab.faults.explain import explain
from fusedlab.lab.panels import seeded
from fusedlab.observe import graph
from fusedlab.observe.calls import Call, Interceptor, Observer, tensors_in
from fusedlab.observe.patches import observing
from fusedlab.observe.storages import snapshot_of


class _BackwardLog(Observer):
    """The losses of each backward pass, and the gradients that it gives to leaves or returns."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self.interceptor = Interceptor(self)

    def before(self, call: Call) -> None:
        if call.kind == "backward":
            self.losses += (loss.detach().clone() for loss in tensors_in(call.args[0]))
            nodes = graph.behind(graph.roots_of(call.args[0]))
            leaves = (node for node in nodes if graph.leaf_of(node) is not None)
            call.notes = [node.register_prehook(self._note) for node in leaves]

    def after(self, call: Call, result: Any) -> None:
        if call.kind == "backward":
            self._note(result)
            for hook in call.notes:
                hook.remove()

    def _note(self, gradients: object) -> None:
        self.gradients += (
            each.detach().to_dense().flatten().clone() for each in tensors_in(gradients)
        )


def gradient_and_reference(run: Callable[[], object]) -> tuple[Tensor, Tensor] | None:
    """Return a run's gradients as one flat tensor, and the reference's. It calls `run` twice.

    None if the reference does not count.
    """
    log, _ = _logged(run, contextlib.nullcontext)
    snapshots, is_clean = _logged(
        run, lambda: saved_tensors_hooks(snapshot_of, lambda saved: saved)
    )
    are_alike = [each.shape for each in log.gradients] == [t.shape for t in snapshots.gradients]
    if (
        is_clean
        and are_alike
        and log.gradients
        and all(map(torch.equal, log.losses, snapshots.losses))
    ):
        return torch.cat(log.gradients), torch.cat(snapshots.gradients)
    return None


def _logged(
    run: Callable[[], object], hooks: Callable[[], AbstractContextManager[None]]
) -> tuple[_BackwardLog, bool]:
    """Call `run` under the hooks. Return its log, and whether `explain` found the run clean."""
    log = _BackwardLog()

    def attempt() -> None:
        with observing(log.interceptor), hooks():
            run()

    with seeded(), contextlib.redirect_stdout(io.StringIO()):
        report = explain(attempt)
    return log, not (report.error or report.findings or report.blind_spots)
