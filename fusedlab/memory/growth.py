"""The observer behind `find_leaks`: which site made each storage and node, and when a step ends.

1. It sets no saved-tensor hook, since one that detaches would undo a cycle. It sees each call's
   tensors, what new nodes saved, and the gradient that goes into each node.
2. A step ends when an optimizer steps, or when the program calls the same model or backward from
   the same place again. In a loop that does neither, any line that comes again ends one.
3. Within one call of a model, or in backward, no step ends.
4. If backward runs nodes from earlier steps, those steps were one forward pass, and no growth.
"""

import ast
import gc
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import compress
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fusedlab.memory.reach import saved_tensors
from fusedlab.memory.sites import Cycle, LiveNode, LiveStorage, Series, Site, StepSample
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor, Observer, Op
from fusedlab.observe.internals import Node
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.objects import tensors_in, tensors_inside
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator, Place
from fusedlab.observe.steps import after_each_step
from fusedlab.observe.storages import StorageTable
from fusedlab.observe.syntax import nodes_at
from fusedlab.observe.variables import variable_name

_GRADIENT_ACCESS = (Op.GRAD, Op.SET_GRAD)
_TO_NUMPY = ("numpy", "__array__")
_CHECKS_FOR_A_CYCLE = 2  # the first runs of a site, since each check walks the graph


class GrowthListener:
    """What wants to hear of a run. Its methods run hidden from every mode."""

    def step_ended(self, risen: list[Site], by: Optimizer | Site | None) -> None:
        """`by` is None in a loop with no model, no backward and no optimizer."""

    def call_ended(self) -> None:
        """Its results have been counted."""

    def between_calls(self) -> None:
        """No call is under way on the first thread, so a mode may be switched on or off."""


class GrowthRecorder(Observer):
    def __init__(self, root: FrameType) -> None:
        self.interceptor = Interceptor(self)
        self.listeners: list[GrowthListener] = []
        self.storages = StorageTable[LiveStorage](on_free=self._note_free)
        self.sites: dict[Place | None, Site] = {}
        self.alive: Counter[str] = Counter()
        self.curve = Series[StepSample]()
        self.made = Series[int]()  # the bytes that each step made
        self.step = self.setup_steps = self._made = self._unit = 0
        self.older = Site(None)  # what was there before, or was loaded with no call
        self._locator, self._mark = Locator(root), object()
        self._thread, self._open_calls, self._backwards = threading.get_ident(), 0, 0
        self._model = 0  # the id of the outermost running module
        self._arrivals: dict[tuple[Site, int], int] = {}  # in this step, each with its unit
        self._ran: dict[Site, None] = {}
        self._oldest_used = 0  # the step of the oldest node that this backward pass has run
        self._has_trained = False  # since the last step ended
        self._last_ended_by_optimizer = False
        self._model_loops: set[object] = set()

    @interrupt_safe
    def recording(self) -> Iterator[None]:
        """Call `close` once the live storages have been looked at."""
        tell = self.interceptor.tell
        tell(self._find_older_tensors)
        with observing(self.interceptor), after_each_step(partial(tell, self._optimizer_stepped)):
            yield

    def close(self) -> None:
        self.storages.clear()
        self.listeners.clear()

    @property
    def steps(self) -> int:
        """Without those of the loops that ran before the model first did."""
        return self.step - self.setup_steps

    def record_of(self, node: Node) -> LiveNode | None:
        return node.metadata.get(self._mark)

    def record_for(self, tensor: Tensor) -> LiveNode | LiveStorage | None:
        """Of its node if it has one, or else of its storage."""
        nodes = filter(None, graph.nodes_of([tensor]))
        return next(map(self.record_of, nodes), None) or self._find(tensor)

    def is_carried(self, tensor: Tensor, node: Node) -> bool:
        """Whether a later step has read a tensor like this one, as it does a hidden state."""
        made = self.record_of(node)
        return (
            made is not None
            and not tensor.is_nested
            and made.site.carried.get(node.name()) == tensor.shape
        )

    def before(self, call: Call) -> None:
        is_outermost = not self._open_calls
        self._open_calls += 1
        if call.name not in _GRADIENT_ACCESS:
            site = call.notes = self._site_here()
            if not self._backwards and site.place and not site.place.in_optimizer:
                self._arrive(site, site.place, call)
            for tensor in call.tensors:
                self._read(tensor, site)
            if call.name in _TO_NUMPY and (live := self._find(call.tensors[0])):
                live.site.is_read_later = True  # NumPy's reads cannot be seen
        if is_outermost and call.kind == "op" and threading.get_ident() == self._thread:
            for listener in self.listeners:
                listener.between_calls()
        if call.kind == "backward":
            self._backwards += 1
            self._oldest_used = self.step
            self._locator.waiting = sys._getframe(1)

    def after(self, call: Call, result: Any) -> None:
        self._end(call)
        site, results = call.notes, tensors_in(result)
        if site is None:  # most are an optimizer's, of a gradient that is known
            if results and not self._find(result):
                self._see(result, self._site_here())
            return
        first = call.tensors[0] if call.tensors else None
        was_saved = False
        if first is not None and (call.name == Op.SET_ITEM or result is first):
            results = [first] if (base := internals.base_of(first)) is first else [first, base]
            was_saved = bool((old := self._find(first)) and old.is_saved)
        else:
            results += self._after_backward(call, site) if call.kind == "backward" else []
            for tensor in results:
                self._see_result(tensor, call)
        nodes = self._see_nodes(results, site)
        if site.runs < _CHECKS_FOR_A_CYCLE and (nodes or call.name == Op.REGISTER_HOOK):
            self._look_for_cycle(call, results, nodes, was_saved)
        for listener in self.listeners:
            listener.call_ended()

    def failed(self, call: Call, error: BaseException) -> None:
        self._end(call)

    def end_step(self, by: Optimizer | Site | None) -> None:
        if not self.steps:
            self._find_older_tensors()
        risen, self._last_ended_by_optimizer = self._end_runs(), isinstance(by, Optimizer)
        self.step += 1
        self._arrivals.clear()
        self.curve.add(StepSample(self.steps, +self.alive))
        self.made.add(self._made)
        self._made, self._has_trained = 0, False
        for listener in self.listeners:
            listener.step_ended(risen, by)

    def end_last_step(self) -> None:
        """What comes after an optimizer's last step, such as logging, belongs to that step."""
        if self._last_ended_by_optimizer:
            self._end_runs()
        elif any(site.runs for site in self._ran):
            self._end_runs()
            self.step += 1  # with no sample, as the program's functions have returned

    def _end_runs(self) -> list[Site]:
        """The sites that have risen."""
        due = [site for site in self._ran if self._has_trained or not site.waits_for_backward]
        for site in due:
            del self._ran[site]
        return [site for site in due if site.end_run(self.step)]

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._has_trained = True
        self.end_step(optimizer)

    def _arrive(self, site: Site, place: Place, call: Call) -> None:
        """Rules 2 and 3."""
        model = _model_just_called() if place.module else 0
        self._unit += model is not None
        self._model = self._model if model is None else model
        comes_again = self._arrivals.get((site, self._model), self._unit) != self._unit
        if place.module or call.kind == "backward":
            if not self._model_loops:  # loops up to here have set things up
                self.setup_steps, self.curve, self.made = self.step, Series(), Series()
                self._made = 0
            self._model_loops.add(_outermost_loop(place))
            if comes_again:
                self.end_step(site)
        elif comes_again and (loop := _outermost_loop(place)) and loop not in self._model_loops:
            is_over_weights = any(isinstance(each, nn.Parameter) for each in call.tensors)
            if threading.get_ident() == self._thread and not is_over_weights:
                self.end_step(None)
        site.last_step, self._arrivals[site, self._model] = self.step, self._unit

    def _end(self, call: Call) -> None:
        self._open_calls -= 1
        if call.kind == "backward":
            self._backwards -= 1
            self._locator.waiting = self._locator.waiting if self._backwards else None

    def _after_backward(self, call: Call, site: Site) -> list[Tensor]:
        """The gradients that have a graph of their own."""
        roots, _, _, creates_graph, *_ = call.args
        self._has_trained |= not creates_graph or self._oldest_used < self.step
        if self._oldest_used < self.step:  # rule 4
            for each in self.sites.values():
                if each.last_step >= self._oldest_used:
                    each.wait_for_backward()
        if not (creates_graph and call.kwargs.get("accumulate_grad")):
            return []
        leaves = graph.leaves_among(graph.behind(graph.roots_of(roots))).values()
        leaves_with_graph = [t for t in leaves if t.grad is not None and t.grad.requires_grad]
        gradients = tensors_in([leaf.grad for leaf in leaves_with_graph])
        inputs = [leaf for leaf in leaves_with_graph if not isinstance(leaf, nn.Parameter)]
        if inputs and site.runs < _CHECKS_FOR_A_CYCLE:
            self._see_nodes(gradients, site)
            name = f"{variable_name(inputs[0]) or 'an input'}.grad"
            self._blame(Cycle("grad", site.place, name), [*inputs, *gradients])
        return gradients

    def _site_here(self) -> Site:
        place = self._locator.here(ours=2)
        return self.sites.get(place) or self.sites.setdefault(place, Site(place))

    def _see_result(self, tensor: Tensor, call: Call) -> None:
        site, alive_before = call.notes, call.notes.bytes
        new = self._see(tensor, site)
        if new and 0 < alive_before < site.bytes and not site.extends_itself:
            own = (old for old in map(self._find, call.tensors) if old and old.site is site)
            site.extends_itself = any(
                0 < old.bytes < new.bytes and old.run == new.run - 1 for old in own
            )

    def _find(self, tensor: Tensor) -> LiveStorage | None:
        return self.storages.get(internals.storage_of(tensor))

    def _see(self, tensor: Tensor, site: Site) -> LiveStorage | None:
        if (storage := internals.storage_of(tensor)) is None:
            return None
        if (live := self.storages.get(storage)) is None and internals.has_values(tensor):
            live = LiveStorage(site, storage.nbytes(), str(storage.device), site.runs, self.step)
            self.storages[storage] = live
            site.bytes += live.bytes
            self.alive[live.device] += live.bytes
            if site is not self.older:
                self._made += live.bytes
                self._ran[site] = None
        return live

    def _note_free(self, live: LiveStorage) -> None:
        live.site.bytes -= live.bytes
        self.alive[live.device] -= live.bytes

    def _read(self, tensor: Tensor, reader: Site) -> None:
        if (live := self._see(tensor, reader)) is None:
            return
        if (
            tensor.requires_grad
            and not (graph.is_leaf(tensor) or tensor.is_nested)
            and (node := next(iter(graph.nodes_of([tensor])), None))
        ):
            made = self.record_of(node)
            if made and made.step < self.step:
                made.site.carried[node.name()] = tensor.shape
        if live.site is not reader and live.read_in != self.step:
            live.read_in = self.step
            live.site.bytes_read += live.bytes
            live.site.is_read_later |= live.step < self.step - 1

    def _see_nodes(self, tensors: list[Tensor], site: Site) -> list[Node]:
        nodes = list(graph.unvisited(graph.nodes_of(tensors), self._mark))
        for node in nodes:
            site.nodes += 1
            self._ran[site] = None
            node.metadata[self._mark] = LiveNode(site, site.runs, self.step)
            is_leaf = graph.leaf_of(node) is not None  # that node may serve many steps
            node.register_prehook(
                partial(_tell, weakref.ref(self), site, None if is_leaf else self.step)
            )
            for tensor in saved_tensors(node):
                if live := self._see(tensor, site):
                    live.is_saved = True
        return nodes

    def _node_runs(self, site: Site, step: int | None, gradients: tuple[Any, ...]) -> None:
        if step is not None:
            self._oldest_used = min(self._oldest_used, step)
        for gradient in tensors_in(gradients):
            self._see(gradient, site)

    def _look_for_cycle(
        self, call: Call, results: list[Tensor], nodes: list[Node], was_saved: bool
    ) -> None:
        """Does a node now hold a tensor whose history leads back to that node?"""
        if call.name == Op.REGISTER_HOOK:
            kind, results, held = "hook", call.tensors[:1], tensors_inside(call.args[1:])
            ends = graph.nodes_of(results)
        else:
            kind, ends = "write" if was_saved else "output", graph.nodes_of(results)
            holders = graph.behind(filter(None, ends)) if was_saved else nodes
            held = [tensor for node in holders for tensor in saved_tensors(node)]
            ends = nodes if was_saved else [end for end in ends if end in nodes]
        if any(node is not None and node in ends for node in graph.nodes_of(held)):
            self._blame(Cycle(kind, call.notes.place), results)

    def _blame(self, cycle: Cycle, tensors: list[Tensor]) -> None:
        """All that is behind these tensors will stay, unless a backward pass frees it."""
        nodes = graph.behind(filter(None, graph.nodes_of(tensors)))
        saved = [tensor for node in nodes for tensor in saved_tensors(node)]
        for live in (*map(self.record_of, nodes), *map(self._find, (*tensors, *saved))):
            if live:
                live.site.cycle = cycle

    def _find_older_tensors(self) -> None:
        """Or a list of batches would seem to grow as the program first uses each one."""
        everything = gc.get_objects()
        kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, Tensor)}
        for tensor in compress(everything, map(kinds.__contains__, map(type, everything))):
            if not nn.parameter.is_lazy(tensor):
                self._see(tensor, self.older)


@internals.never_compiled(nor_callees=True)
def _tell(
    reference: Callable[[], GrowthRecorder | None], site: Site, step: int | None, gradients: Any
) -> None:
    if recorder := reference():
        recorder.interceptor.tell(recorder._node_runs, site, step, gradients)


def _model_just_called() -> int | None:
    """Its id, once for each call. To keep the call's frame would keep its tensors, so flag it."""
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame is not None:
        outermost = frame if frame.f_code is internals.MODULE_CALL else outermost
        frame = frame.f_back
    if outermost is None or not outermost.f_trace_lines:
        return None
    outermost.f_trace_lines = False
    return id(outermost.f_locals["self"])


@lru_cache(maxsize=4096)
def _outermost_loop(place: Place) -> object:
    for line in reversed((place, *place.callers)):
        for node in reversed(nodes_at(line)):
            if isinstance(node, (ast.For, ast.While)):
                return line.file, node.lineno
    return None
