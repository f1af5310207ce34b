"""The observer that keeps the books: who holds each storage for backward, and for how long."""

import threading
import weakref
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from fusedlab.memory.books import Books
from fusedlab.memory.forecast import Before, Forecast
from fusedlab.memory.hooks import Hooks, Saved
from fusedlab.memory.owners import Owners
from fusedlab.memory.packed import tensors_inside
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Locator


class _Notes(NamedTuple):
    first_save: int
    first_hold: int
    for_forecast: Before | None
    is_hooked: bool


class Holdings(Observer):
    def __init__(self, root: FrameType, books: Books) -> None:
        self.interceptor = Interceptor(self)
        self.books, self.owners, self.forecast = books, Owners(books), Forecast(books)
        self.hooks = Hooks(self.owners, Locator(root), lambda *args: self.interceptor.tell(*args))
        self.backward_depth = 0
        self._thread = threading.get_ident()
        self._mark = object()

    def before(self, call: Call) -> None:
        for tensor in call.tensors:
            self.owners.see(tensor)
        if call.kind == "backward":
            self.backward_depth += 1
            self._read_graph(call.tensors, is_new=False)
            self.hooks.look_again()
        elif threading.get_ident() != self._thread and not self.backward_depth:
            self.books.cannot_count("what other threads allocated")
        starts = len(self.hooks.saves), len(self.books.holds)
        call.notes = _Notes(*starts, self.forecast.before(call), self.hooks.push())

    def after(self, call: Call, result: Any) -> None:
        self._end(call)
        notes, results = call.notes, tensors_in(result)
        if call.kind == "backward":
            self.owners.after_backward(results)
        is_new = call.kind == "function" or not internals.allows_saved_tensor_hooks()
        if is_new or len(self.hooks.saves) > notes.first_save:
            written = map(internals.base_of, call.tensors[:1])
            self._read_graph([*results, *written], is_new)
        for save in self.hooks.saves[notes.first_save :]:
            save.node = save.node or f"{call.name} (on a view)"
        if notes.for_forecast:
            holds = self.books.holds[notes.first_hold :]
            self.forecast.after(call, notes.for_forecast, results, holds)

    def failed(self, call: Call, error: BaseException) -> None:
        self._end(call)

    def unseen_function(self, ctx: Any) -> None:
        """No hooks are on for its saves, so count them as it makes them, until its backward."""
        node: Any = weakref.proxy(ctx)
        name, holders = graph.node_name(ctx), []

        def save_for_backward(*tensors: Tensor | None) -> None:
            node.to_save = tensors
            for tensor in tensors_in(tensors):
                holders.append(holder := Saved())
                self.interceptor.tell(self.hooks.keep, tensor, holder, name)

        ctx.save_for_backward = save_for_backward
        ctx.register_hook(lambda *_: holders.clear())

    def kept(self, tensor: Tensor, holder: object) -> None:
        self.hooks.keep(tensor, holder, "checkpoint").slot = "input"

    def _end(self, call: Call) -> None:
        self.backward_depth -= call.kind == "backward"
        if call.notes and call.notes.is_hooked:
            internals.pop_saved_tensor_hooks()

    def _read_graph(self, tensors: list[Tensor], is_new: bool) -> None:
        """Name the saves of each new node, and count those that got past our hooks."""
        for node in graph.unvisited(graph.nodes_of(tensors), self._mark):
            for slot, saved in graph.saved_by(node):
                if isinstance(saved, Saved) and saved.save and not saved.save.node:
                    saved.save.node, saved.save.slot = graph.node_name(node), slot
                else:
                    self._keep_for(node, slot, saved, is_new)

    def _keep_for(self, node: Node, slot: str, saved: object, is_new: bool) -> None:
        holder = node.metadata[self._mark] = node.metadata[self._mark] or Saved()
        for tensor in tensors_inside(saved.content if isinstance(saved, Saved) else saved):
            save = self.hooks.keep(tensor, holder, graph.node_name(node))
            save.slot = slot
            if not is_new:
                save.place = None  # the line that is running now did not save it
