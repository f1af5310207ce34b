"""The observer behind `explain` and `watch`: it books what each call writes, aliases and saves."""

import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fusedlab.faults.findings import Findings
from fusedlab.faults.judge import Judge
from fusedlab.faults.record.ledger import EXPORTS, Ledger
from fusedlab.faults.record.lines import LineWatch
from fusedlab.faults.record.nodes import Nodes
from fusedlab.faults.record.storages import Lane, Save
from fusedlab.faults.record.undeclared import UndeclaredWrites
from fusedlab.faults.refusals import refusal_in
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.internals import Node, never_compiled
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator, Place

# Calls that may write to an argument and leave its version counter alone.
_MAY_WRITE_UNCOUNTED = re.compile(
    r"_fused_\w+|\w*(batch|instance)_norm\w*|\w*fake_quant\w*|_amp_\w+|apply_|map2?_"
    r"|all_(reduce|gather|to_all)\w*|reduce(_scatter\w*)?|broadcast(_buffers)?|i?recv"
)


@dataclass(slots=True)
class _Before:
    versions: list[int | None]
    first_node: int
    extra: Any = None


class Recorder(Observer):
    """One recording. Read `findings`, `ledger` and `interceptor.blind_spots` afterwards."""

    def __init__(self, root: FrameType) -> None:
        self.interceptor = Interceptor(self)
        self.ledger = Ledger()
        self.findings = Findings(self.ledger)
        self._locator = Locator(root)
        self._judge = Judge(self.ledger, self.findings, self.interceptor)
        self._nodes = Nodes(self.ledger, self.interceptor, self._prehook)
        self._lines = LineWatch(self.ledger, self._locator, self.interceptor)
        self._undeclared = UndeclaredWrites(self.ledger, self.findings, self._nodes)
        self._gradients: weakref.WeakSet[Lane] = weakref.WeakSet()
        self._checkpoint_inputs: weakref.WeakKeyDictionary[Any, Save] = weakref.WeakKeyDictionary()

    @contextmanager
    def recording(self) -> Iterator[None]:
        if not self.interceptor.tell(internals.shows_saved_tensors):
            self.interceptor.cannot_see("what nodes save, because this PyTorch does not show it")
        try:
            with observing(self.interceptor):
                try:
                    yield
                except RuntimeError as error:  # `ctx.saved_tensors` can raise outside any call
                    self.interceptor.tell(self._judge.explain, error)
                    raise
        finally:
            self._lines.stop()
            self._nodes.forget()
            self.ledger.lanes.clear()

    def before(self, call: Call) -> None:
        versions = [internals.version(tensor) for tensor in call.tensors]
        call.notes = notes = _Before(versions, internals.next_node_number())
        if self._judge.changed_on_ctx:
            self._judge.call_reads(call)
        if call.kind == "function":
            notes.extra = self._undeclared.before_function(call)
        elif call.kind == "backward":
            edges = [root.node for root in call.args[0] if not isinstance(root, Tensor)]
            self._nodes.discover(edges + graph.nodes_of(call.tensors), call, None, range(0))
            self._judge.begin(self._locator.here(), keeps_graph=call.args[2])
            notes.extra = [
                (save.counter, save.version(), save)
                for lane in self._gradients
                for save in lane.live_saves()
            ]
        elif call.name == ".data =":
            notes.extra = self.ledger.lanes.of(call.tensors[0])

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
            made = self._nodes.discover(roots, call, place, numbers)
            self._undeclared.check_use(call, made, place)
        if call.kind == "function":
            self._nodes.dirty_ctx = None
            self._undeclared.after_function(call, call.notes.extra, outputs, place)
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
            self.findings.add_refusal(refusal, error, call, place)

    def marked_dirty(self, ctx: Node) -> None:
        self._nodes.dirty_ctx = ctx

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
        save = self.ledger.save(tensor, "a saved-tensor hook", self._locator.here(), kept_by="hook")
        if self._judge.in_backward and save.lane.recomputed is None:
            save.lane.recomputed = save
        return save

    def unpacked(self, token: Save, tensor: Tensor) -> None:
        self._judge.unpacked(token, tensor)

    @never_compiled(nor_callees=True)
    def _prehook(self, gradients: Any) -> None:
        self.interceptor.tell(self._node_runs)

    def _node_runs(self) -> None:
        if record := self._nodes.record_of(internals.running_node()):
            self._judge.node_runs(record)

    def _end_backward(
        self, call: Call, place: Place | None, error: BaseException | None = None
    ) -> None:
        for counter, version, save in call.notes.extra:
            if save.bumped_by is None and save.version() != version:
                self.ledger.write(save.lane, counter, "backward", place, version)
        if error is not None:
            self._judge.explain(error)
        self._judge.end()
        if not self._judge.in_backward:
            self._undeclared.clear()

    def _book_writes(self, call: Call, place: Place | None) -> list[Tensor]:
        ledger, written = self.ledger, []
        if call.name == "version reset":
            for tensor in call.tensors:
                ledger.reset(tensor, place)
            return []
        booked = set()
        for tensor, before in zip(call.tensors, call.notes.versions, strict=True):
            if (after := internals.version(tensor)) != before:
                written.append(tensor)
                # An operand that is a view of the target shows the same step of the same counter.
                lane = ledger.lanes.of(tensor)
                if (lane, before, after) not in booked:
                    booked.add((lane, before, after))
                    ledger.write(lane, tensor, call.name, place, before)
        if call.name == ".data =":
            ledger.rebind(call.tensors[0], call.notes.extra, place)
        elif call.kind == "function" or _MAY_WRITE_UNCOUNTED.fullmatch(call.name):
            for lane in {ledger.lanes.of(tensor) for tensor in call.tensors}:
                if lane.saves and ledger.has_news(lane):
                    ledger.uncounted(lane, call.name, place)
        return written

    def _book_aliases(
        self, call: Call, outputs: list[Tensor], written: list[Tensor], place: Place | None
    ) -> None:
        lanes = self.ledger.lanes
        if call.name in EXPORTS:
            lane = lanes.of(call.tensors[0])
            lane.add_alias(call.tensors[0], lane, call.name, place)
            self.ledger.export(lane)
        elif call.name == ".grad" and outputs:
            self._gradients.add(lanes.of(outputs[0]))
        sources = {lanes.of(tensor): tensor for tensor in reversed(call.tensors)}
        for output in outputs:
            lane = lanes.of(output)
            if lane not in sources:
                lane.made_by = lane.made_by or (call.name, place)
                lane.chains.pop(id(output), None)
            elif not any(output is tensor for tensor in written):
                lane.add_alias(sources[lane], output, call.name, place)
