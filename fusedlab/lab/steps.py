"""Step through a function line by line, with each saved tensor as it was saved and as it is now."""

import linecache
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from fusedlab.draw.grids import ValueRow, listing, value_rows
from fusedlab.lab.blocks import Verdict, first_values
from fusedlab.lab.panels import Function, Panel, seeded
from fusedlab.observe import graph, internals


@dataclass(frozen=True)
class _Save:
    node: str
    tensor: Tensor
    values: list[float]
    version: int | None


@dataclass(frozen=True)
class _Step:
    source: str
    verdict: Verdict
    rows: list[ValueRow]


def stepper(function: Function) -> Panel:
    """A slider over the lines that the function runs. Keep its tensors small."""
    with seeded():
        steps = _Walk().through(function)

    def body(step: int = len(steps)) -> object:
        now = steps[step - 1]
        return [now.verdict, listing([s.source for s in steps], step - 1), value_rows(now.rows)]

    return Panel(body, {"step": (1, len(steps))}, body).open()


class _Walk:
    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._saves: list[_Save] = []
        self._line: int | None = None

    def through(self, function: Function) -> list[_Step]:
        def trace(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code is not function.__code__:
                return None
            if event in ("line", "return") and self._line is not None:
                source = linecache.getline(frame.f_code.co_filename, self._line).strip()
                self._look(source, frame.f_locals)
            self._line = None if event == "call" else frame.f_lineno
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            function()
        finally:
            sys.settrace(before)
        return self._steps

    def _look(self, source: str, variables: dict[str, Any]) -> None:
        tensors = {name: value for name, value in variables.items() if isinstance(value, Tensor)}
        for node in graph.unvisited(graph.nodes_of(list(tensors.values())), self):
            self._saves += [
                _Save(graph.node_name(node), saved, first_values(saved), internals.version(saved))
                for _, saved in graph.saved_by(node)
                if isinstance(saved, Tensor) and saved.dim() > 0  # not the 2 of `x * 2`
            ]
        rows = []
        owners: dict[int, str] = {}
        for name, tensor in tensors.items():
            owner = owners.setdefault(tensor.untyped_storage().data_ptr(), name)
            shared = f", same memory as {owner}" if owner != name else ""
            rows.append(
                ValueRow(name, first_values(tensor), f"version {internals.version(tensor)}{shared}")
            )
        verdict = Verdict("Every saved tensor is as it was saved.", True)
        for save in self._saves:
            now, version = first_values(save.tensor), internals.version(save.tensor)
            rows.append(ValueRow(f"{save.node} saved", save.values, f"version {save.version}"))
            rows.append(ValueRow("and would now read", now, f"version {version}", save.values))
            if version != save.version:
                versions = f"version {save.version}, and it is now at version {version}"
                verdict = Verdict(f"Backward would raise: {save.node} saved {versions}.", False)
            elif repr(now) != repr(save.values):
                verdict = Verdict(f"{save.node} would read changed values, with no error.", False)
        if not self._saves:
            verdict = Verdict("Nothing is saved yet.", None)
        self._steps.append(_Step(source, verdict, rows))
