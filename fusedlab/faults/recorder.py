"""The observer behind `explain` and `watch`: it books what each call writes, aliases and saves.

An event flows one way: from here into the ledger, which the judge only reads, and on to a finding.
"""

import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fusedlab.faults.data import Finding
from fusedlab.faults.findings import Findings
from fusedlab.faults.graph import Graph
from fusedlab.faults.judge import Judge, mismatch_in
from fusedlab.faults.record.accounts import Account, Save
from fusedlab.faults.record.ledger import EXPORTS, Ledger
from fusedlab.faults.record.lines import LineWatch
from fusedlab.faults.record.nodes import NodeRecord, Nodes
from fusedlab.faults.record.snapshot import Camera
from fusedlab.faults.record.undeclared import FunctionInput, UndeclaredWrites
from fusedlab.faults.refusals import refusal_in
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, Op, tensors_in
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.internals import Node, never_compiled
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator, Place
from fusedlab.observe.steps import after_each_step

# Calls that may write to an argument and leave its version counter alone.
_MAY_WRITE_UNCOUNTED = re.compile(
    r"_fused_\w+|\w*(batch|instance)_norm\w*|\w*fake_quant\w*|_amp_\w+|apply_|map2?_"
    r"|all_(reduce|gather|to_all)\w*|reduce(_scatter\w*)?|broadcast(_buffers)?|i?recv"
)


@dataclass(slots=True)
class _Before:
    versions: list[int | None]
    first_node: int
    function_inputs: Sequence[FunctionInput] = ()
    saved_gradients: Sequence[tuple[Save, int | None]] = ()  # backward may add into these
    old_account: Account | None = None  # of the tensor whose `.data` is assigned


class Recorder(Observer):
    """One recording. Read `findings`, `ledger` and `interceptor.blind_spots` afterwards."""

    needs_plain_saves = True

    def __init__(self, root: FrameType) -> None:
        self.interceptor = Interceptor(self)
        self.ledger = Ledger()
        self.findings = Findings(self.ledger, self._picture)
        self._roots: list[list[Node]] = []  # of each backward pass that is running
        self._locator = Locator(root)
        self._judge = Judge(self.ledger, self.findings, self.interceptor)
        self.nodes = Nodes(self.ledger, self.interceptor, self._prehook)
        self._lines = LineWatch(self.ledger, self._locator, self.interceptor)
        self._undeclared = UndeclaredWrites(self.ledger, self.nodes)
        self._running: NodeRecord | None = None  # whose saves go when it has run
        self._gradients: weakref.WeakSet[Account] = weakref.WeakSet()
        self._checkpoint_inputs: weakref.WeakKeyDictionary[Any, Save] = weakref.WeakKeyDictionary()

    @interrupt_safe
    def recording(self) -> Iterator[None]:
        if not self.interceptor.tell(internals.shows_saved_tensors):
            self.interceptor.cannot_see("what nodes save, because this PyTorch does not show it")
        try:
            with observing(self.interceptor), after_each_step(lambda _: self.ledger.end_step()):
                try:
                    yield
                except RuntimeError as error:  # `ctx.saved_tensors` can raise outside any call
                    self.interceptor.tell(self._raised, error)
                    raise
        finally:
            self._lines.stop()
            self.nodes.forget()
            self.ledger.accounts.clear()

    def before(self, call: Call) -> None:
        versions = [internals.version(tensor) for tensor in call.tensors]
        call.notes = notes = _Before(versions, internals.next_node_number())
        if self._judge.changed_on_ctx:
            self._judge.call_reads(call)
        if call.kind == "function":
            notes.function_inputs = self._undeclared.before_function(call)
        elif call.kind == "backward":
            edges = [root.node for root in call.args[0] if not isinstance(root, Tensor)]
            self._roots.append(edges + graph.nodes_of(call.tensors))
            self.nodes.discover(list(self._roots[-1]), call, None, range(0))
            self.ledger.begin_backward(self._locator.here(), keeps_graph=call.args[2])
            saves = (save for account in self._gradients for save in account.live_saves())
            notes.saved_gradients = [(save, save.version()) for save in saves]
        elif call.name == Op.SET_DATA:
            notes.old_account = self.ledger.accounts.of(call.tensors[0])

    def after(self, call: Call, result: Any) -> None:
        place, outputs = self._locator.here(), tensors_in(result)
        if call.kind == "backward":
            self._end_backward(call, place)
            written, records = [], call.args[3]
        else:
            written, records = self._book_writes(call, place), torch.is_grad_enabled()
            self._book_aliases(call, outputs, written, place)
        if records:
            # A write through a view puts its node on the base.
            ends = [output for output in outputs if not any(output is w for w in written)]
            roots = graph.nodes_of([*ends, *map(internals.base_of, written)])
            numbers = range(call.notes.first_node, internals.next_node_number())
            made = self.nodes.discover(roots, call, place, numbers)
            self._undeclared.check_use(call, made, place)
        if call.kind == "function":
            self.nodes.dirty_ctx = None
            self._undeclared.after_function(call, call.notes.function_inputs, outputs, place)
        if self.ledger.exported:
            self._lines.start(place)

    def failed(self, call: Call, error: BaseException) -> None:
        place = self._locator.here()
        if call.kind == "backward":
            self._end_backward(call, place, error)
        else:
            self._book_writes(call, place)
        refusal = refusal_in(str(error)) if isinstance(error, RuntimeError) else None
        if refusal and call.tensors and not self.findings.of_error(error):
            tensor = _refused_tensor(call)
            event = self.ledger.refuse(tensor, call.name, place)
            self.findings.add_refusal(refusal, error, tensor, event)

    def marked_dirty(self, ctx: Node) -> None:
        self.nodes.dirty_ctx = ctx

    def unseen_function(self, ctx: Node) -> None:
        name = graph.node_name(ctx).removesuffix("Backward")
        self.interceptor.cannot_see(
            f"all that {name} does, because it runs through a name that was bound to {name}.apply "
            "earlier. Call it as written here, or run the script with `fusedlab explain`"
        )

    def kept(self, tensor: Tensor, holder: object) -> None:
        if not internals.has_saved_tensor_hooks():
            place = self._locator.here()
            save = self.ledger.save(tensor, "checkpoint", place, "checkpoint", "input", known=True)
            self._checkpoint_inputs[holder] = save

    def packed(self, tensor: Tensor) -> Save:
        return self.ledger.save(tensor, "a saved-tensor hook", self._locator.here(), kept_by="hook")

    def unpacked(self, token: Save, tensor: Tensor) -> None:
        """Hooks may round or recompute, so a difference counts only if a write explains it."""
        account = self.ledger.accounts.of(tensor)
        if original := (token if account is token.account else account.recomputed):
            self.ledger.audit(original)
            self._judge.unpacked(token, original, tensor)

    @never_compiled(nor_callees=True)
    def _prehook(self, gradients: Any) -> None:
        self.interceptor.tell(self._node_runs)

    def _node_runs(self) -> None:
        if record := self.nodes.record_of(internals.running_node()):
            self._finish_node()
            for save in record.saves:
                self.ledger.audit(save)
            self._judge.node_runs(record)
            if self.ledger.passes and not self.ledger.passes[-1].keeps_graph:
                self._running = record

    def _picture(self, finding: Finding) -> Graph | None:
        return Camera(self.nodes).around(list(chain(*self._roots)), finding.save_event)

    def _finish_node(self) -> None:
        if self._running:
            self.nodes.finish(self._running)
        self._running = None

    def _raised(self, error: BaseException) -> None:
        if (mismatch := mismatch_in(error)) and not self.findings.of_error(error):
            for save in self.ledger.saves:
                if save.shape == mismatch.shape:  # no node runs for a checkpoint's input
                    self.ledger.audit(save)
            self._judge.explain(error, mismatch)

    def _end_backward(
        self, call: Call, place: Place | None, error: BaseException | None = None
    ) -> None:
        for save, version in call.notes.saved_gradients:
            if save.bumped_by is None and save.version() != version:
                self.ledger.write(save.account, save.counter, Op.BACKWARD, place, version)
        if error is not None:
            self._raised(error)
        self._finish_node()
        self._judge.backward_ended()
        self.ledger.end_backward()
        self._roots.pop()
        if not self.ledger.passes:
            self._undeclared.clear()

    def _book_writes(self, call: Call, place: Place | None) -> list[Tensor]:
        ledger, written = self.ledger, []
        if call.name == Op.RESET:
            for tensor in call.tensors:
                ledger.reset(tensor, place)
            return []
        booked = set()
        for tensor, before in zip(call.tensors, call.notes.versions, strict=True):
            if (after := internals.version(tensor)) != before:
                written.append(tensor)
                # An operand that is a view of the target shows the same step of the same counter.
                account = ledger.accounts.of(tensor)
                if (account, before, after) not in booked:
                    booked.add((account, before, after))
                    ledger.write(account, tensor, call.name, place, before)
        if call.name == Op.SET_DATA:
            ledger.rebind(call.tensors[0], call.notes.old_account, place)
        elif call.kind == "function" or _MAY_WRITE_UNCOUNTED.fullmatch(call.name):
            for account in dict.fromkeys(map(ledger.accounts.of, call.tensors)):
                if account.saves and ledger.has_news(account):
                    ledger.uncounted(account, call.name, place)
        return written

    def _book_aliases(
        self, call: Call, outputs: list[Tensor], written: list[Tensor], place: Place | None
    ) -> None:
        accounts = self.ledger.accounts
        if call.name in EXPORTS:
            account = accounts.of(call.tensors[0])
            account.add_alias(call.tensors[0], account, call.name, place)
            self.ledger.export(account)
        elif call.name == ".grad" and outputs:
            self._gradients.add(accounts.of(outputs[0]))
        sources = {accounts.of(tensor): tensor for tensor in reversed(call.tensors)}
        for output in outputs:
            account = accounts.of(output)
            if account not in sources:
                account.made_by = account.made_by or (call.name, place)
                account.chains.pop(id(output), None)
            elif not any(output is tensor for tensor in written):
                account.add_alias(sources[account], output, call.name, place)


def _refused_tensor(call: Call) -> Tensor:
    if isinstance(out := call.kwargs.get("out"), Tensor):
        return out
    return next(filter(internals.is_guarded_view, call.tensors), call.tensors[0])
