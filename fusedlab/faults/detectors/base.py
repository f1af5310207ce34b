"""The interface through which a detector follows a recording."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fusedlab.faults.check import Checker
from fusedlab.faults.saves import NodeSave
from fusedlab.faults.trace import NodeRecord
from fusedlab.observe.calls import Call, Observer
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Locator, Place


@dataclass(slots=True)
class CallEffects:
    """What the recorder has learnt of one call. It is the call's `notes`."""

    versions: list[int | None]  # the arguments' versions before the call
    hidden_saves: list[list[NodeSave]] | None  # for each CopySlices, if it writes through a view
    first_node: int  # the number that its first node gets
    place: Place | None = None
    outputs: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    nodes: Sequence[Node] = ()  # the nodes that the call made
    detector_state: dict[object, Any] = field(default_factory=dict)

    def unwritten_outputs(self) -> list[Tensor]:
        return [each for each in self.outputs if not any(each is t for t in self.written)]


class Detector(Observer):
    """Finds one rare kind of fault. Override the events that you need, these or an `Observer`'s.

    `before`, `after` and `failed` come once the recorder has dealt with the call. A backward pass
    gets `pass_ends` in place of `after`. Report through `self.checker`.
    """

    def __init__(
        self, checker: Checker, locator: Locator, record_for: Callable[[Node], NodeRecord]
    ) -> None:
        self.checker, self.trace, self.interceptor = checker, checker.trace, checker.interceptor
        self.locator = locator
        self.record_for = record_for  # call it to get `node_runs` for a node
        self.start()

    def start(self) -> None:
        """Set up the detector's own state."""

    def note_writes(self, call: Call, effects: CallEffects) -> None:
        """Add to the trace what the call changed. Its new nodes have not been read yet."""

    def node_packed(self, record: NodeRecord, save: NodeSave, call: Call | None) -> None:
        """A new node holds what a saved-tensor hook made of a tensor."""

    def node_runs(self, node: Node, record: NodeRecord, gradients: Sequence[Tensor | None]) -> None:
        """A node is about to run, and its saved tensors have been checked."""

    def pass_ends(self, call: Call, has_failed: bool) -> None:
        """The innermost backward pass is about to return or raise."""

    def backward_ended(self) -> None:
        """No backward pass is running any more."""

    def explain_error(self, error: RuntimeError) -> None:
        """Backward has raised. If the detector knows why, it adds a finding."""

    def stop(self) -> None:
        """The recording is over."""


class DetectorHost(Observer):
    """Passes on to its detectors the events that the recorder itself has no use for."""

    detectors: list[Detector]

    def unseen_function(self, ctx: Node) -> None:
        for detector in self.detectors:
            detector.unseen_function(ctx)

    def unseen_backward(self) -> None:
        for detector in self.detectors:
            detector.unseen_backward()

    def kept(self, tensor: Tensor, holder: object) -> None:
        for detector in self.detectors:
            detector.kept(tensor, holder)

    def packed(self, tensor: Tensor) -> Any:
        return next(filter(None, [detector.packed(tensor) for detector in self.detectors]), None)

    def hook_returned(self, token: Any, content: object) -> None:
        for detector in self.detectors:
            detector.hook_returned(token, content)

    def unpacked(self, token: Any, tensor: Tensor) -> None:
        for detector in self.detectors:
            detector.unpacked(token, tensor)
