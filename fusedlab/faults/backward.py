"""The recorder's work during backward: follow each node as it runs, and call in the judge."""

import sys
import weakref
from collections import deque
from functools import wraps
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedlab.faults.errors import Errors, mismatch_in
from fusedlab.faults.findings import Findings
from fusedlab.faults.judge import Judge
from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.crossings import Crossings
from fusedlab.faults.record.gradients import Gradients, Lent
from fusedlab.faults.record.journal import Pass, Reach
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import NodeRecord, Nodes
from fusedlab.faults.record.packing import Packing, Token
from fusedlab.faults.record.saves import Save
from fusedlab.faults.reruns import Reruns
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import COMPILED, Call, Interceptor, Op, tensors_in
from fusedlab.observe.internals import never_compiled
from fusedlab.observe.places import Locator, Place


class BackwardWatch:
    """Has the ledger audit each save just before backward uses it."""

    def __init__(self, ledger: Ledger, interceptor: Interceptor, locator: Locator) -> None:
        self._ledger, self._interceptor, self._locator = ledger, interceptor, locator
        self.nodes = Nodes(ledger, interceptor, self._prehook)
        self.crossings = Crossings(ledger, self.nodes)
        self.packing = Packing(ledger)
        self.findings = Findings(ledger, self.crossings)
        self._gradients = Gradients(ledger)
        self._judge = Judge(ledger, self.findings, interceptor)
        self._reruns = Reruns(ledger, self.findings, self._judge, interceptor)
        self._errors = Errors(ledger, self.findings)
        self._running: tuple[NodeRecord, Pass] | None = None
        self._latest: deque[NodeRecord] = deque(maxlen=4)  # several, as devices run side by side
        self._accumulators: weakref.WeakSet[Account] = weakref.WeakSet()
        self._saved_gradients: list[list[tuple[Save, int | None]]] = []  # for each pass

    def accumulates_into(self, account: Account) -> None:
        """It is some tensor's `.grad`, which backward writes with no call."""
        self._accumulators.add(account)

    def is_old_news(self, call: Call, gradient: Tensor | None) -> bool:
        """Whether reading or clearing a `.grad` has shown nothing that the books lack."""
        if gradient is None:
            return len(call.tensors) == 1
        return self._ledger.accounts.of(gradient) in self._accumulators

    def begin(self, call: Call) -> None:
        ledger, (ends, seeds, keeps_graph, makes_graph, *_) = self._ledger, call.args
        roots = [end.node for end in ends if not isinstance(end, Tensor)]
        roots = [node for node in roots + graph.nodes_of(tensors_in(ends)) if node is not None]
        self.nodes.discover(roots + graph.nodes_of(call.tensors), call, None, range(0))
        ledger.begin_backward(
            self._locator.here(), roots, sys._getframe(), keeps_graph, makes_graph
        )
        self._locator.waiting = ledger.passes[0].frame
        saves = (save for account in self._accumulators for save in account.live_saves())
        self._saved_gradients.append([(save, save.version()) for save in saves])
        self._gradients.given(tensors_in(seeds))
        if record := self._running_record():
            self._reruns.outputs_came_again(record, tensors_in(ends))

    def end(
        self, call: Call, place: Place | None, outputs: list[Tensor], error: BaseException | None
    ) -> None:
        ledger, this = self._ledger, self._ledger.passes[-1]
        try:
            for save, version in self._saved_gradients.pop():
                if save.counter is not None and not save.bumped_by and save.version() != version:
                    ledger.write(save.account, save.counter, Op.BACKWARD, place, version)
            if error is not None:
                self._running = None
                self.raised(error)
            elif this.makes_graph or len(ledger.passes) == 1:
                leaves = graph.leaves_among(every := graph.behind(this.roots))
                ledger.last_reach = Reach(set(map(internals.node_number, every)), set(leaves))
                if this.makes_graph:
                    grads = tensors_in([leaf.grad for leaf in leaves.values()])
                    self.nodes.discover(graph.nodes_of(outputs + grads), call, place, range(0))
            self._finish_node()
        finally:
            ledger.end_backward()
            self._latest.clear()
            if not ledger.passes:
                self._locator.waiting = None
                self.packing.backward_ended()
                self._judge.backward_ended()

    def raised(self, error: BaseException) -> None:
        if not isinstance(error, RuntimeError) or self.findings.of_error(error):
            return
        if mismatch := mismatch_in(error):
            for save in self._ledger.saves:
                if save.shape == mismatch.shape and save.will_raise():
                    self._ledger.audit(save)  # no node runs for a checkpoint's input
        self._errors.explain(error, list(reversed(self._latest)))

    def call_ran(self, call: Call, read: list[Tensor], written: list[Tensor]) -> None:
        if self._ledger.passes and (record := self._running_record()):
            for save in self._judge.read_again(record, read, written):
                self._ledger.audit(save)
                self._judge.judge_read(record, save, call)

    def unpacked(self, token: Token, tensor: Tensor) -> None:
        again = self.packing.recomputed(tensor)
        if token.save.slot == "noise":
            self._reruns.noise_came_back(token, tensor, again)
        if not self._reruns.is_as_packed(token.save, tensor):
            for save in (token.save, *token.copies, *([again.token.save] if again else [])):
                self._ledger.audit(save)
            self._reruns.came_back_changed(token, tensor, again)

    def watch_hook(self, tensor: Tensor, key: int) -> None:
        """A tensor's hooks get the gradient before its node's hooks do."""
        hooks, tell = internals.hooks_of(tensor), self._interceptor.tell
        hook, watch = hooks[key], weakref.ref(self)

        @wraps(hook)
        @never_compiled(nor_callees=False)
        def watched(gradient: Tensor) -> Any:
            lent = (this := watch()) and tell(this._gradients.lend, gradient)
            result = hook(gradient)
            if this and lent:
                tell(this._take_back, [lent])
            return result

        hooks[key] = watched

    @never_compiled(nor_callees=True)
    def _prehook(self, gradients: tuple[Tensor | None, ...]) -> None:
        self._interceptor.tell(self._node_runs, gradients)

    def _node_runs(self, gradients: tuple[Tensor | None, ...]) -> None:
        node = internals.running_node()
        if (record := self.nodes.record_of(node)) is None:
            return
        self._finish_node()
        self._latest.append(record)
        self.packing.next_node()
        for save in (*record.saves, *record.guessed):
            self._ledger.audit(save)
        self._judge.node_runs(record)
        if self._ledger.passes:
            self._running = record, self._ledger.passes[-1]
        if isinstance(node, BackwardCFunction) and not record.name.startswith(COMPILED):
            self._ledger.forget_sums()
            if lent := [each for each in map(self._gradients.lend, gradients) if each]:
                graph.after_next_run(node, lambda _: self._interceptor.tell(self._take_back, lent))

    def _take_back(self, lent: list[Lent]) -> None:
        self._ledger.forget_sums()
        for each in lent:
            self._ledger.audit(each.save)
            self._judge.gradient_came_back(each)

    def _running_record(self) -> NodeRecord | None:
        return self.nodes.record_of(internals.running_node())

    def _finish_node(self) -> None:
        if self._running:
            record, backward = self._running
            self.nodes.finish(record, backward.event, frees=not backward.keeps_graph)
        self._running = None
