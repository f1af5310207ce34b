"""The observer behind `explain` and `watch`: it books what each call writes, aliases and saves.

An event flows one way: from here into the ledger, which the judge only reads, and on to a finding.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fusedlab.faults.backward import BackwardWatch
from fusedlab.faults.data import Unchecked
from fusedlab.faults.record import effects
from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.forwards import Forwards
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.lines import LineWatch
from fusedlab.faults.record.packing import Token
from fusedlab.faults.record.saves import Save
from fusedlab.faults.record.undeclared import FunctionInput, UndeclaredWrites
from fusedlab.faults.refusals import refusal_in, refused_tensor
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor, Observer, Op, tensors_in
from fusedlab.observe.internals import Node
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator, Place
from fusedlab.observe.steps import after_each_step

_GRADS = frozenset({Op.GRAD, Op.SET_GRAD})


@dataclass(slots=True)
class _Notes:
    versions: list[int | None]
    first_node: int
    outputs: Sequence[Tensor] = ()
    function_inputs: Sequence[FunctionInput] = ()
    old_account: Account | None = None  # of the tensor whose `.data` is assigned


class Recorder(Observer):
    """One recording. Read `findings`, `ledger` and `interceptor.blind_spots` afterwards."""

    needs_plain_saves = True

    def __init__(self, root: FrameType) -> None:
        self.interceptor = Interceptor(self)
        self.ledger = Ledger()
        self._locator = Locator(root)
        self._backward = BackwardWatch(self.ledger, self.interceptor, self._locator)
        self.nodes, self.findings = self._backward.nodes, self._backward.findings
        self._lines = LineWatch(self.ledger, self._locator, self.interceptor)
        self._undeclared = UndeclaredWrites(self.ledger, self.nodes)
        self._forwards = Forwards(self.ledger)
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
                    self.interceptor.tell(self._backward.raised, error)
                    raise
        finally:
            self._lines.stop()
            self.nodes.forget()
            self.ledger.accounts.clear()

    def before(self, call: Call) -> None:
        versions = list(map(internals.version, call.tensors))
        call.notes = notes = _Notes(versions, internals.next_node_number())
        if self.ledger.passes and internals.has_saved_tensor_hooks():
            self._backward.packing.note(call.tensors)
        if call.kind == "function":
            notes.function_inputs = self._undeclared.before_function(call)
            self._forwards.begin(call)
        elif call.kind == "backward":
            self._backward.begin(call)
        elif call.name == Op.SET_DATA:
            notes.old_account = self.ledger.accounts.of(call.tensors[0])

    def after(self, call: Call, result: Any) -> None:
        if call.name in _GRADS and self._backward.is_old_news(call, result):
            return  # half of an optimizer's calls
        place, outputs = self._locator.here(ours=3), tensors_in(result)  # this, `tell` and `run`
        if call.kind == "backward":
            self._end_backward(call, place, outputs)
            return
        ledger, call.notes.outputs = self.ledger, outputs
        written = effects.book_writes(ledger, call, place)
        effects.book_aliases(ledger, call, outputs, written, place)
        if ledger.passes or self._forwards.running:
            read = effects.read_by(ledger, call, outputs, written)
            self._forwards.note(read, written, call.name, place)
            self._backward.call_ran(call, read, written)
        made = self._discover(call, outputs, written, place) if torch.is_grad_enabled() else []
        if call.kind == "function":
            self.nodes.dirty_ctx = None
            self._undeclared.after_function(call, call.notes.function_inputs, outputs, place)
            own = min(made, key=internals.node_number, default=None)
            self._forwards.end(call, outputs, self.nodes.record_of(own), place)
        elif call.name in _GRADS:
            self._backward.accumulates_into(ledger.accounts.of([*call.tensors, *outputs][-1]))
        elif call.name == Op.REGISTER_HOOK:
            self._backward.watch_hook(call.tensors[0], result.id)
        if ledger.exported:
            self._lines.start(place)

    def failed(self, call: Call, error: BaseException) -> None:
        place = self._locator.here()
        if call.kind == "backward":
            self._end_backward(call, place, [], error)
        else:
            effects.book_writes(self.ledger, call, place)
            self._forwards.end(call, [], None, place)
        refusal = refusal_in(str(error), call) if isinstance(error, RuntimeError) else None
        if refusal and call.tensors and not self.findings.of_error(error):
            tensor = refused_tensor(refusal, call)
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

    def unseen_backward(self) -> None:
        self.interceptor.cannot_see(Unchecked.OLDER_THREAD)

    def kept(self, tensor: Tensor, holder: object) -> None:
        if not internals.has_saved_tensor_hooks():
            place = self._locator.here()
            save = self.ledger.save(tensor, "checkpoint", place, "checkpoint", "input", known=True)
            self._checkpoint_inputs[holder] = save

    def packed(self, tensor: Tensor) -> Token:
        return self._backward.packing.packed(tensor, self._locator.here())

    def stowed(self, token: Token, content: object) -> None:
        self._backward.packing.stowed(token, content)

    def unpacked(self, token: Token, tensor: Tensor) -> None:
        self._backward.unpacked(token, tensor)

    def _discover(
        self, call: Call, outputs: list[Tensor], written: list[Tensor], place: Place | None
    ) -> list[Node]:
        # A write through a view puts its node on the base.
        ends = [output for output in outputs if not any(output is each for each in written)]
        ends += (internals.base_of(t) for each in written for t in internals.layers_of(each))
        roots = graph.nodes_of(ends)
        numbers = range(call.notes.first_node, internals.next_node_number())
        made = self.nodes.discover(roots, call, place, numbers)
        self._undeclared.check_use(call, made, place)
        if self.ledger.backwards and place and not self.ledger.passes:
            self._backward.crossings.note(call, made, place)
        return made

    def _end_backward(
        self,
        call: Call,
        place: Place | None,
        outputs: list[Tensor],
        error: BaseException | None = None,
    ) -> None:
        self._backward.end(call, place, outputs, error)
        if not self.ledger.passes:
            self._undeclared.clear()
