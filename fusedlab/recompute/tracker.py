"""Follow a forward pass: which storages each call fills, writes and saves.

1. Each storage that a call fills gets a state. A write ends that state, and begins another.
2. The result of a cheap call also gets a step, which says how to recompute it (`describe.py`).
3. A saved tensor that has a step goes to the planner, which decides whether to free it.

`measure` runs the same tracker as a forecast, which plans alike and frees nothing.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.observe import internals, saved_hooks
from fusedlab.observe.calls import Interceptor, RecomputeMode
from fusedlab.observe.internals import plain_version
from fusedlab.observe.objects import tensors_in
from fusedlab.observe.storages import StorageTable, is_shared_with_outside
from fusedlab.ops.internals import is_transformed
from fusedlab.recompute.describe import SMALL, WITH_STATISTICS, TrackedCall
from fusedlab.recompute.internals import is_plain, may_be_in_checkpoint
from fusedlab.recompute.planner import Planner, StorageState, is_negligible
from fusedlab.recompute.report import KeptBecause, ReportRow
from fusedlab.recompute.rules import ATTENTION, CHEAP, OpKind
from fusedlab.recompute.saved import ForecastTensor, FreeableTensor

_COPY_NODES = ("ToCopyBackward0", "CloneBackward0")
# A matmul folds a strided argument by a reshape, which copies. Its nodes, last first:
_FOLD, _COPY_TO_FOLD = "UnsafeViewBackward0", "CloneBackward0"
_BEFORE_FOLD = ("ExpandBackward0", "ToCopyBackward0")
_DROPOUT_NODES = ("MulBackward0", "NativeDropoutBackward0")
_SOFTMAX_NODES = ("SoftmaxBackward0", "SafeSoftmaxBackward0")


class _PackHook:
    """Autograd keeps it as long as any saved tensor, so it has the call only while that runs."""

    call: TrackedCall | None = None

    def __init__(self, kind: type[FreeableTensor]) -> None:
        self._kind = kind

    @internals.never_compiled(nor_callees=True)
    def __call__(self, tensor: Tensor) -> FreeableTensor:
        with internals.no_function_modes():
            if (call := self.call) is None:  # on a thread that has inherited the hooks
                return self._kind(tensor)
            saved = self._kind(tensor, call.is_input(tensor))
            call.saved.append((tensor, saved))
            if not saved.is_original:  # now, before a write gives an argument a new history
                _look_for_copy(call, internals.base_of(tensor))
            return saved


class Tracker:
    """Put `begin` before a call and `end` after it, with `hooks` on in between."""

    _kinds = CHEAP

    def __init__(self, is_forecast: bool = False) -> None:
        self._is_forecast = is_forecast
        self._kind = ForecastTensor if is_forecast else FreeableTensor
        self._pack = _PackHook(self._kind)
        self.hooks = saved_hooks.Hooks(self._pack, saved_hooks.unpack)
        self._states = StorageTable[StorageState]()
        self._planner = Planner()
        self._saves = weakref.WeakKeyDictionary[FreeableTensor, None]()  # the nodes', in order
        self._largest = 0

    def can_track(self, tensors: list[Tensor]) -> bool:
        """Whether a call on these tensors may be tracked.

        A checkpoint runs its code twice, once outside `lean`, and must save the same both times.
        A mode beneath ours may change what a call computes, and would not be there to do it again.
        """
        return not (
            may_be_in_checkpoint()
            or is_transformed()
            or internals.has_modes_other_than((RecomputeMode, Interceptor))
        ) and all(map(is_plain, tensors))

    def invalidate(self, tensors: list[Tensor]) -> None:
        """A call that is not tracked, or that has failed, may write to any of its tensors."""
        for tensor in tensors:
            if state := self._states.get(internals.storage_of(tensor)):
                state.invalidate()

    def may_snapshot(self, tensor: Tensor) -> bool:
        """False once other code may have a pointer to it, which a write would leave behind."""
        if (state := self._states.get(tensor.untyped_storage())) is None:
            return not stays_anyway(tensor)
        state.check_for_writes(tensor)
        return state.is_valid

    def note_snapshot(self, tensor: Tensor) -> None:
        if state := self._states.get(tensor.untyped_storage()):
            state.keeps_mark, state.step = True, None  # to free it would gain nothing now

    def begin(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> TrackedCall:
        storages = list(map(Tensor.untyped_storage, tensors))
        versions = list(map(plain_version, tensors))
        call = TrackedCall(name, func, args, kwargs, tensors, storages, versions, self._is_forecast)
        # Most kernels may take a writable pointer just to read. A join, with its many parts, won't.
        only_reads = CHEAP.get(func) is OpKind.JOIN
        for tensor, storage in zip(tensors, storages, strict=True):
            if state := self._states.get(storage):
                state.check_for_writes(tensor)
                if state.is_watched and not only_reads:
                    state.stop_watching()
                    call.unwatched.append((state, tensor))
                if state.is_valid and state.dtype is tensor.dtype:
                    call.known[id(tensor)] = state
        self._pack.call = call
        return call

    def failed(self, call: TrackedCall) -> None:
        self._pack.call = None
        self.invalidate(call.tensors)

    def end(self, call: TrackedCall, result: Any) -> None:
        self._pack.call = None
        written = self._note_writes(call)
        for original, copy in call.copies:
            self._note_copy(call, original, copy)
        if call.func in ATTENTION:
            self._note_dropout_in_attention(call)
        made = None
        for tensor in (result,) if type(result) is Tensor else tensors_in(result):
            if (writes := id(tensor) in written) or self._is_new(tensor, call):
                state = self._new_state(tensor, call.name)
                kind = self._kinds.get(call.func)
                if kind and tensor is result and state.is_valid and torch.is_grad_enabled():
                    self._note_step(made := state, tensor, call, kind, writes)
        for index, (tensor, saved) in enumerate(call.saved):
            if not stays_anyway(tensor):
                self._note_save(call, index, saved, tensor, made)
        # A forecast has no end of a block, at which to decide on the last layers.
        if call.saved or self._is_forecast:
            self._planner.sweep_now_and_then()

    def finish(self) -> list[ReportRow]:
        """End a forward pass: free what can be freed, and list the storages that are saved."""
        self._planner.sweep()
        self._planner = Planner()
        for state in self._states.values():
            state.stop_watching()
        rows = [] if self._is_forecast else self._report_rows()
        self._states.clear()
        self._saves.clear()
        self._largest = 0
        return rows

    def _report_rows(self) -> list[ReportRow]:
        """What is held for a freed tensor can change after it is freed, so count that only now."""
        saves = list(self._saves)
        held = {_memory_of(saved.tensor): saved for saved in saves if saved.tensor is not None}
        freed = {each.row: each.recomputation for each in saves if each.row and each.recomputation}
        counted, followed = set(held), set(freed.values())
        for row, recomputation in freed.items():
            row.extra_bytes = 0
            for tensor in recomputation.tensors_held(followed):
                if (memory := _memory_of(tensor)) not in counted and not self._is_weight(tensor):
                    counted.add(memory)
                    row.extra_bytes += tensor.untyped_storage().nbytes()
        return [*freed, *(saved.row or _untracked_row(saved) for saved in held.values())]

    def _is_weight(self, tensor: Tensor) -> bool:
        return stays_anyway(tensor)

    def _new_state(self, tensor: Tensor, maker: str) -> StorageState:
        """A call has just filled the tensor, and no one has had the chance to write to it."""
        storage = tensor.untyped_storage()
        row = ReportRow(maker, storage.nbytes(), KeptBecause.COSTLY)
        state = self._states[storage] = StorageState(row, weakref.ref(storage), tensor.dtype, True)
        if type(tensor) is Tensor and not self._is_forecast:  # a fake has no values to go wrong
            state.watch(tensor)
        return state

    def _know(self, call: TrackedCall, inner: Tensor, maker: str) -> StorageState:
        """For a tensor that the call made and saved."""
        state = self._states.get(inner.untyped_storage()) or self._new_state(inner, maker)
        call.known[id(inner)] = state
        return state

    def _is_new(self, tensor: Tensor, call: TrackedCall) -> bool:
        if id(tensor) in call.known or not is_plain(tensor) or call.name == ".grad":
            return False
        storage = tensor.untyped_storage()
        if storage in call.storages or storage in self._states:
            return False
        return storage.nbytes() > 0 and not is_shared_with_outside(storage)

    def _note_writes(self, call: TrackedCall) -> list[int]:
        """Return the ids of the known tensors that the call wrote to."""
        if call.func in WITH_STATISTICS:  # they are updated with no version bump
            self.invalidate([each for each in call.tensors[1:] if not each.requires_grad])
        written = []
        if (versions := list(map(plain_version, call.tensors))) != call.versions:
            changes = zip(call.tensors, versions, call.versions, strict=True)
            self.invalidate(written := [tensor for tensor, new, old in changes if new != old])
        for state, tensor in call.unwatched:
            if tensor.untyped_storage() is not state.storage():  # as after `.data =` or `set_`
                state.invalidate()
            elif state.is_valid:
                state.watch(tensor)
        return [id(tensor) for tensor in written if id(tensor) in call.known]

    def _note_step(
        self, state: StorageState, result: Tensor, call: TrackedCall, kind: OpKind, writes: bool
    ) -> None:
        if not call.is_for_budget:
            if is_negligible(state.row.nbytes, self._largest):
                state.row.kept_because = KeptBecause.SMALL
                return
            state.row.kept_because = KeptBecause.NO_SOURCE
        if kind is OpKind.COPY:
            call.describe_copy(state, result, call.tensors[0])
        elif kind is OpKind.DROPOUT:
            if len(call.saved) == 1:  # with no gradient to compute, PyTorch saves no mask
                self._note_dropout(call, state, result, call.tensors[0], call.saved[0][0], writes)
        elif kind is OpKind.MAX_POOLING:
            if call.saved and not _is_dilated(call):
                self._know(call, indices := call.saved[-1][0], f"{call.name} (inside)")
                call.describe_pooling(state, result, indices)
        elif call.func in WITH_STATISTICS:
            call.describe_norm(state, result)
        else:
            call.describe_result(state, result, writes)
        if call.is_for_budget or not state.step:
            return
        if kind is OpKind.JOIN or (kind is OpKind.REARRANGEMENT and _is_enlargement(state)):
            self._keep_parts(state, call)

    def _note_dropout(
        self,
        call: TrackedCall,
        state: StorageState,
        result: Tensor,
        x: Tensor,
        mask: Tensor,
        writes: bool = False,
    ) -> None:
        """PyTorch has drawn the mask and saved it. The result is the input times that mask."""
        self._know(call, mask, "dropout_noise")
        call.describe_mask(mask)
        state.row.maker = "mul"
        if "alpha" not in call.name:  # which adds something as well
            call.describe_dropped(state, result, x, mask, writes)

    def _note_dropout_in_attention(self, call: TrackedCall) -> None:
        """With no fused kernel, attention saves its weights, a mask, and the dropped weights."""
        saved = (tensor for tensor, _ in call.saved)
        tensors = [each for each in saved if each.untyped_storage() not in call.storages]
        nodes = [tensor.grad_fn for tensor in tensors]
        for dropped in map(internals.base_of, tensors):
            node = dropped.grad_fn
            softmax = node and node.name() in _DROPOUT_NODES and _before(node)
            if softmax and softmax.name() in _SOFTMAX_NODES and softmax in nodes:
                at = nodes.index(softmax)
                weights, mask = tensors[at : at + 2]
                self._know(call, weights, f"{call.name} (inside)")
                self._note_dropout(call, self._know(call, dropped, ""), dropped, weights, mask)

    def _note_copy(self, call: TrackedCall, original: Tensor, copy: Tensor) -> None:
        if self._is_new(copy, call):
            state = self._new_state(copy, f"{call.name} (a copy)")
            state.row.kept_because = KeptBecause.NO_SOURCE
            call.describe_copy(state, copy, original)
            call.describe_original(original, copy, state)

    def _keep_parts(self, whole: StorageState, call: TrackedCall) -> None:
        """The parts may take less memory: a DenseNet's joins share them, and a repeat has few."""
        whole.parts = parts = []
        sources = set(map(id, whole.sources))
        for part in call.tensors:
            if (state := call.known.get(id(part))) and id(state) in sources:
                parts.append(saved := self._kind.holding(part))
                self._add_user(state, saved)
        self._planner.add(whole)

    def _note_save(
        self,
        call: TrackedCall,
        index: int,
        saved: FreeableTensor,
        tensor: Tensor,
        made: StorageState | None,
    ) -> None:
        if id(tensor) not in call.known and not is_plain(tensor):
            return
        self._saves[saved] = None
        storage = tensor.untyped_storage()
        state = self._states.get(storage)
        if state is None and storage not in call.storages:
            saved.inside = call.name
            if made and made.step and _is_worth_running_again(storage.nbytes(), made, call):
                state = self._new_state(tensor, f"{call.name} (inside)")
                state.step, state.sources = replace(made.step, inner=index), made.sources
        if state is None:
            return
        if state.dtype is not tensor.dtype:
            state.invalidate()
        if not state.row.is_needed:
            state.row.is_needed = True
            self._largest = max(self._largest, state.row.nbytes)
        self._add_user(state, saved)

    def _add_user(self, state: StorageState, saved: FreeableTensor) -> None:
        saved.row = state.row
        state.users.join(saved)
        is_cheap = state.step and not state.step.is_for_budget
        if is_cheap and state.is_valid and state.row.kept_because is not KeptBecause.IN_USE:
            self._planner.add(state)


def stays_anyway(tensor: Tensor) -> bool:
    """As a weight does, or any other leaf that is trained."""
    if tensor.requires_grad and tensor.is_leaf:
        return True
    base = internals.base_of(tensor)
    return type(base) is not Tensor and isinstance(base, nn.Parameter)  # which is slow


def _is_worth_running_again(nbytes: int, result: StorageState, call: TrackedCall) -> bool:
    """For something that a call saved on the way to its result."""
    is_large = nbytes * SMALL > result.row.nbytes and call.func not in WITH_STATISTICS
    step = result.step
    return is_large and step is not None and step.func is call.func and not step.writes


def _is_dilated(pooling: TrackedCall) -> bool:
    """Such a window can hold nothing but padding, and then its index points at no maximum."""
    dilation = pooling.args[4] if len(pooling.args) > 4 else pooling.kwargs.get("dilation", 1)
    return set(dilation) != {1} if isinstance(dilation, (tuple, list)) else dilation != 1


def _is_enlargement(state: StorageState) -> bool:
    source = state.sources[0]
    return isinstance(source, StorageState) and 2 * source.row.nbytes <= state.row.nbytes


def _look_for_copy(call: TrackedCall, saved: Tensor) -> None:
    """Autocast, matmuls and in-place activations save a copy of an argument. Its nodes tell."""
    node = saved.grad_fn
    name = node and node.name()
    if name in _COPY_NODES and (argument := _argument_of(node, call)) is not None:
        call.copies.append((argument, saved))
    elif name == _FOLD and (node := _before(node)).name() == _COPY_TO_FOLD:
        for step in _BEFORE_FOLD:
            if _argument_of(node, call) is None and _before(node).name() == step:
                node = _before(node)
        argument = _argument_of(node, call)
        if argument is not None and argument.numel() == saved.numel():
            call.copies.append((argument, saved.detach().view(argument.shape)))


def _argument_of(node: Any, call: TrackedCall) -> Tensor | None:
    """The call's argument that went straight into this node."""
    edge = node.next_functions[0]
    return next((each for each in call.tensors if (each.grad_fn, each.output_nr) == edge), None)


def _before(node: Any) -> Any:
    return node.next_functions[0][0]


def _memory_of(tensor: Tensor) -> int:
    """The same for a tensor and its snapshot."""
    if internals.has_values(tensor):
        return internals.address_of(tensor)
    return internals.identity(tensor.untyped_storage())


def _untracked_row(saved: FreeableTensor) -> ReportRow:
    nbytes = saved.tensor.untyped_storage().nbytes()
    if saved.inside:
        return ReportRow(f"{saved.inside} (inside)", nbytes, KeptBecause.COSTLY)
    return ReportRow("an input", nbytes, KeptBecause.OUTSIDE)
