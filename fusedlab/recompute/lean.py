"""`with lean():`, which frees saved tensors in forward and recomputes them in backward.

1. The function mode here sees each call, and `rules.py` says whether it is cheap.
2. `tracker.py` notes the storages that the call fills, writes and saves.
3. `describe.py` writes a cheap call down as a step (`steps.py`).
4. `planner.py` frees a saved tensor once steps lead to it from tensors that are held anyway.
5. When backward asks for that tensor, `saved.py` runs those steps.

With a budget, `budget_tracker.py` writes down costly calls too (`costly.py`), and `budget.py` picks
more tensors to free. Cross-entropy has a way of its own to use less memory, in `loss.py`.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import wraps
from numbers import Real
from typing import Any, cast

import torch

from fusedlab.draw.tables import bytes_in
from fusedlab.observe import internals, interrupts, saved_hooks
from fusedlab.observe.calls import RecomputeMode, needs_plain_saves
from fusedlab.observe.internals import F
from fusedlab.observe.objects import tensors_in
from fusedlab.observe.patches import for_every_mode
from fusedlab.recompute.budget_tracker import BudgetTracker
from fusedlab.recompute.internals import body_of
from fusedlab.recompute.loss import chunked_cross_entropy, loss_arguments
from fusedlab.recompute.report import LeanReport
from fusedlab.recompute.rules import CallKind, classify
from fusedlab.recompute.tracker import Tracker


def lean(budget: float | str | None = None) -> "LeanContext":
    """Use less activation memory, with the same outputs, gradients and random numbers.

    Put it around the forward pass, like autocast, or around a whole training loop. It frees each
    saved tensor that cheap calls can recompute from tensors that are held anyway. Backward may run
    inside or outside the block.

    Args:
        budget: The most that a forward pass may hold for backward, in bytes or as in "2GiB". To
            meet it, matmuls, convolutions and attention are recomputed too, the cheapest first.
            0 gives the least peak that `lean` can find. The report says if it was not met.

    Returns:
        A context manager that gives a `LeanReport`. It serves any number of steps, and it is also
        a decorator.

    Raises:
        TypeError, ValueError: If the budget is not a size.
        RuntimeError: In backward, if a saved tensor was overwritten, as without `lean`.

    Example:
        >>> import torch, fusedlab
        >>> from torch import nn
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
        >>> for budget in (None, "48KiB"):
        ...     with fusedlab.lean(budget) as report:
        ...         loss = model(torch.randn(32, 64)).sum()
        ...     loss.backward()
        ...     print(report.held_bytes // 1024, "KiB")
        72 KiB
        41 KiB
    """
    if callable(budget):
        raise TypeError("as a decorator, lean needs its brackets: @fusedlab.lean()")
    return LeanContext(None if budget is None else _bytes_of(budget))


def _bytes_of(budget: Any) -> int:
    is_computed = isinstance(budget, Real) and not isinstance(budget, bool)
    try:  # a number between 0 and 1 would be meant as a share
        return bytes_in(int(budget) if is_computed and not 0 < abs(budget) < 1 else budget)
    except (TypeError, ValueError, OverflowError) as error:
        wanted = f'budget must be a number of bytes, or text such as "2GiB", but got {budget!r}'
        raise (ValueError if is_computed or isinstance(budget, str) else TypeError)(
            wanted
        ) from error


class LeanContext:
    """Each entry begins a block of its own, on whichever thread."""

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self._blocks: dict[int, list[AbstractContextManager[LeanReport]]] = {}  # by thread

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("lean would end before this function's body runs: use `with` inside it")

        @wraps(function, updated=())
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(F, decorated)

    @internals.never_compiled(nor_callees=True)
    def __enter__(self) -> LeanReport:
        if torch.compiler.is_compiling():
            return LeanReport()
        self._blocks.setdefault(threading.get_ident(), []).append(block := _lean(self._budget))
        return block.__enter__()

    @internals.never_compiled(nor_callees=True)
    @interrupts.ends_a_block
    def __exit__(self, *error: Any) -> None:
        if not torch.compiler.is_compiling() and (
            blocks := self._blocks.get(threading.get_ident())
        ):
            blocks.pop().__exit__(*error)


@interrupts.interrupt_safe
def _lean(budget: int | None) -> Iterator[LeanReport]:
    mode = LeanMode(budget)
    with internals.naming_what_is_missing(), for_every_mode:
        internals.swap_mode_stack(lambda modes: [*modes, mode])
        try:
            yield mode.report
        except RuntimeError as error:
            if "Materializing a storage in the loop" in str(error):  # see `watch_for_writes`
                error.add_note(
                    "lean watches this tensor for writes, so C++ code has to take its pointer "
                    "before a parallel loop. Or call `tensor.data_ptr()` before that code."
                )
            raise
        finally:
            internals.swap_mode_stack(lambda modes: [each for each in modes if each is not mode])
            mode.finish()


class LeanMode(RecomputeMode):
    """Its saved-tensor hooks are on only for the length of a call."""

    def __init__(self, budget: int | None) -> None:
        super().__init__()
        self.report = LeanReport(budget)
        self._tracker = Tracker() if budget is None else BudgetTracker(budget)

    @internals.never_compiled(nor_callees=False)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._handle(func, args, kwargs)

    @internals.never_compiled(nor_callees=True)
    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, kind = classify(func, args, kwargs)
        if kind is CallKind.IGNORED:
            return func(*args, **kwargs)
        if kind is CallKind.TRACKED:
            return self._track(name, func, args, kwargs)
        if kind is CallKind.TRACKED_IF_COPY:
            return self._track_if_copy(name, func, args, kwargs)
        if kind is CallKind.LOSS:
            return self._track(name, *self._loss_call(func, args, kwargs))
        if kind is CallKind.BACKWARD:
            self.finish()
            return func(*args, **kwargs)
        steps_aside = kind is CallKind.UNSAFE or needs_plain_saves()
        with internals.no_function_modes():
            tensors = self._tensors_to_track(args, kwargs, steps_aside)
        if tensors is None:
            return func(*args, **kwargs)
        with self:
            return body_of(func)(*args, **kwargs)

    @interrupts.holds_interrupts
    def _track(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracker, steps_aside = self._tracker, needs_plain_saves()  # `explain` checks every save
        with internals.no_function_modes():
            if (tensors := self._tensors_to_track(args, kwargs, steps_aside)) is not None:
                call = tracker.begin(name, func, args, kwargs, tensors)
        if tensors is None:
            return func(*args, **kwargs)
        is_hooked = saved_hooks.push(tracker.hooks)
        try:
            result = func(*args, **kwargs)
        except BaseException:
            with internals.no_function_modes():
                tracker.failed(call)
            raise
        finally:
            if is_hooked:
                saved_hooks.pop()
        with internals.no_function_modes():
            tracker.end(call, result)
        interrupts.deliver()
        return result

    def _track_if_copy(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """It neither saves nor writes, so there is time to track it once it has made a copy."""
        result = func(*args, **kwargs)
        with internals.no_function_modes():
            is_copy = result is not args[0] and internals.base_of(result) is result
            if is_copy and (tensors := self._tensors_to_track(args, kwargs, False)):
                self._tracker.end(self._tracker.begin(name, func, args, kwargs, tensors), result)
        return result

    def _loss_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function to call, and its arguments."""
        steps_aside = needs_plain_saves()
        with internals.no_function_modes():
            tensors = self._tensors_to_track(args, kwargs, steps_aside)
            may_snapshot = tensors and self._tracker.may_snapshot(args[0])
            if may_snapshot and (arguments := loss_arguments(args, kwargs)):
                self._tracker.note_snapshot(args[0])
                return chunked_cross_entropy, arguments, {}
        return func, args, kwargs

    def _tensors_to_track(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], steps_aside: bool
    ) -> list[torch.Tensor] | None:
        """None if the call has to run as it is. Then none of its tensors is trusted again."""
        tensors = tensors_in((*args, *kwargs.values()))
        if steps_aside or not self._tracker.can_track(tensors):
            self._tracker.invalidate(tensors)
            return None
        return tensors

    def before_unseen_code(self, tensors: list[torch.Tensor]) -> None:
        with internals.no_function_modes():
            self._tracker.invalidate(tensors)

    @internals.never_compiled(nor_callees=True)
    def finish(self) -> None:
        with internals.no_function_modes():
            if rows := self._tracker.finish():
                self.report._fill(rows)
