"""The graph picture: nodes on the left, storages on the right, and the names that point to them.

A saved tensor is an arrow to a storage, never a copy.
"""

import math
from collections.abc import Mapping

from fusedlab.draw.arrows import arrow, curve
from fusedlab.draw.drawing import MONO_WIDTH, Box, Drawing, Text
from fusedlab.draw.palette import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from fusedlab.faults.display.numbers import listed, short
from fusedlab.faults.graph import (
    GradientFlow,
    Graph,
    GraphName,
    GraphNode,
    GraphSave,
    GraphStorage,
    SaveState,
)

_NODE_LEFT, _NODE_WIDTH, _STORAGE_LEFT = 46, 262, 368
_CELL, _CELLS_IN_A_ROW = 44, 6
_LINE, _GAP, _TOP = 17, 15, 26
_CHARACTERS = 46  # in a line of a node
_STATES = {
    SaveState.HELD: (BLUE, ""),
    SaveState.OVERWRITTEN: (RED, " ✗ overwritten"),
    SaveState.CHANGED: (RED, " ≠ changed"),
    SaveState.FREED: (GREY, ", freed"),
}


def draw_graph(
    graph: Graph,
    before: Graph | None = None,
    flows: Mapping[int, GradientFlow] | None = None,
    running: int | None = None,
) -> Drawing:
    """What differs from `before` stands out. `flows` has the gradients of the nodes that ran."""
    return _Picture(graph, before or graph, flows or {}, running).draw()


class _Picture:
    def __init__(
        self, graph: Graph, before: Graph, flows: Mapping[int, GradientFlow], running: int | None
    ) -> None:
        self._graph, self._before, self._flows, self._running = graph, before, flows, running
        self._drawing = Drawing(0, 0, "The graph: " + ", ".join(n.name for n in graph.nodes))
        self._spans: dict[int | None, tuple[float, float]] = {}  # each node's top and bottom
        self._pointers: list[tuple[GraphSave, float]] = []

    def draw(self) -> Drawing:
        drawing, graph = self._drawing, self._graph
        more = f" ({graph.left_out} more not drawn)" * bool(graph.left_out)
        drawing.add(Text(_NODE_LEFT, 10, f"nodes{more}", 11.5, GREY))
        drawing.add(Text(_STORAGE_LEFT, 10, "storages, and their names", 11.5, GREY))
        left = right = float(_TOP)
        for node in graph.nodes:
            left = self._node(node, left) + _GAP
        self._edges()
        drawing.width = _STORAGE_LEFT + 180
        for storage in graph.storages:
            right = self._storage(storage, max(right, self._level_of(storage))) + 10
        drawing.height = max(left - _GAP + 6, right)
        return drawing

    def _node(self, node: GraphNode, top: float) -> float:
        add, x, y = self._drawing.add, _NODE_LEFT + 10, top + 13
        add(Text(x, y, node.name, 12.5, bold=True))
        for name in (name for name in self._graph.names if name.grad_fn == node.number):
            old = self._before.name(name.text)
            has_moved = old is not None and old.grad_fn != node.number
            text = f"{name.text}.grad_fn" + " moved here" * has_moved
            y += _LINE
            add(Text(x, y, f"▸ {text}", 11.5, ORANGE if has_moved else INK, bold=has_moved))
        for saved in sorted(node.saves, key=lambda saved: saved.storage or -1):  # so none cross
            y += _LINE
            colour, remark = _STATES[saved.state]
            add(Text(x, y, _saved_text(saved) + remark, 11.5, colour, bold=colour == RED))
            self._pointers.append((saved, y))
        for text in self._gradient_lines(node):
            y += _LINE
            add(Text(x, y, text, 11.5, PURPLE, bold=node.number == self._running))
        colour, bottom = self._node_colour(node), y + 13
        add(
            Box(_NODE_LEFT, top, _NODE_WIDTH, bottom - top, colour, radius=10, opacity=0.1),
            Box(_NODE_LEFT, top, _NODE_WIDTH, bottom - top, outline=colour, radius=10),
        )
        if node.number == self._running:
            add(Text(_NODE_LEFT + _NODE_WIDTH - 10, top + 13, "runs", 11.5, colour, "end", True))
        self._spans[node.number] = (top, bottom)
        return bottom

    def _node_colour(self, node: GraphNode) -> str:
        if node.number == self._running:
            flow = self._flows.get(node.number)
            return RED if flow is None or flow.passed is None else PURPLE
        return GREY if self._before.node(node.number) else GREEN

    def _gradient_lines(self, node: GraphNode) -> list[str]:
        if node.leaf:
            return [f"{node.leaf}.grad = {listed(node.leaf_grad)}"]
        received, passed = self._flows.get(node.number, GradientFlow(()))
        got, gave = ([listed(v) for v in values or () if v] for values in (received, passed))
        line = f"gradient {', '.join(got)} → {', '.join(gave)}"
        if gave and len(line) <= _CHARACTERS:
            return [line]
        return [f"gradient {each}" for each in got] + [f"→ {each}" for each in gave]

    def _edges(self) -> None:
        """A neighbour gets a straight arrow. Any other edge goes round by the left."""
        order = list(self._spans)
        for at, node in enumerate(self._graph.nodes):
            top = self._spans[node.number][0]
            colour = PURPLE if node.number == self._running else GREY
            for target in dict.fromkeys(each for each in node.earlier if each in self._spans):
                end, distance = self._spans[target][1], at - order.index(target)
                if distance == 1:
                    points = [(_NODE_LEFT + 30.0, top), (_NODE_LEFT + 30.0, end + 1)]
                else:
                    reach = -min(12 + 9 * distance, 56)
                    points = curve((_NODE_LEFT, top + 10), (_NODE_LEFT - 1, end - 10), reach, reach)
                self._drawing.add(*arrow(points, colour))

    def _level_of(self, storage: GraphStorage) -> float:
        """Beside the first node that saved it or made it."""
        names = [name for name in self._graph.names if name.storage == storage.number]
        makers = [name.grad_fn for name in names]
        makers += [
            node.number for node in self._graph.nodes if node.leaf in {n.text for n in names}
        ]
        tops = [self._spans[maker][0] for maker in makers if maker in self._spans]
        tops += [y - 20 for saved, y in self._pointers if saved.storage == storage.number]
        return min(tops, default=0)

    def _storage(self, storage: GraphStorage, top: float) -> float:
        add, old = self._drawing.add, self._before.storage(storage.number) or storage
        values = storage.values.first
        row = storage.values.shape[-1] if len(storage.values.shape) > 1 else _CELLS_IN_A_ROW
        row = row if 1 < row <= _CELLS_IN_A_ROW else _CELLS_IN_A_ROW
        values = values[: len(values) // row * row if len(values) < storage.values.length else None]
        width = max(_CELL * min(row, len(values)), 2 * _CELL) + 10
        is_written = old.version != storage.version
        version = "no version" if storage.version is None else f"version {storage.version}"
        version += f", was {old.version}" * is_written
        width = max(width, 130 * is_written)
        add(
            Text(
                _STORAGE_LEFT + 7, top + 11, version, 11.5, ORANGE if is_written else INK, bold=True
            )
        )
        y = top + 12
        for at, value in enumerate(values):
            x, y = _STORAGE_LEFT + 5 + _CELL * (at % row), top + 32 + 20 * (at // row)
            is_new = repr(old.values.first[at : at + 1]) != repr((value,))
            shade = (ORANGE, 0.35) if is_new else (GREY, 0.16)
            add(Box(x + 1, y - 9, _CELL - 2, 18, shade[0], radius=2, opacity=shade[1]))
            add(Text(x + _CELL - 4, y, short(value), 11, anchor="end", bold=is_new))
        if len(values) < storage.values.length:
            y += _LINE
            add(Text(_STORAGE_LEFT + 7, y, f"… {storage.values.length} in all", 11, GREY))
        bottom = y + 14
        add(Box(_STORAGE_LEFT, top, width, bottom - top, outline=GREY))
        self._saved_arrows(storage, top, bottom)
        names = [name for name in self._graph.names if name.storage == storage.number]
        return max(bottom, self._names(names, _STORAGE_LEFT + width, top, bottom))

    def _saved_arrows(self, storage: GraphStorage, top: float, bottom: float) -> None:
        pointers = [(saved, y) for saved, y in self._pointers if saved.storage == storage.number]
        for at, (saved, y) in enumerate(pointers, 1):
            end = (_STORAGE_LEFT - 1, top + (bottom - top) * at / (len(pointers) + 1))
            points = curve((_NODE_LEFT + _NODE_WIDTH, y), end, 28, -34)
            is_invalid = saved.state is not SaveState.HELD
            self._drawing.add(*arrow(points, _STATES[saved.state][0], dashed=is_invalid))

    def _names(self, names: list[GraphName], edge: float, top: float, bottom: float) -> float:
        drawing, x, y = self._drawing, edge + 30, top + 10
        for name in names:
            drawing.add(*arrow([(x - 5, y), (edge + 1, min(y, bottom - 5))], INK))
            drawing.add(Text(x, y, name.text, 12.5, bold=True, mono=True))
            letter = math.ceil(12.5 * MONO_WIDTH)  # a PNG rounds each to whole pixels
            drawing.width = max(drawing.width, x + letter * len(name.text) + 4)
            for remark in name.remarks:
                y += 14
                drawing.add(Text(x, y, remark, 10.5, GREY))
                drawing.width = max(drawing.width, x + 5.6 * len(remark))
            y += _LINE
        return y - 8


def _saved_text(saved: GraphSave) -> str:
    text = f"saved {saved.slot}"
    if saved.constant is not None:
        return f"{text} = {short(saved.constant)}"
    return text if saved.version is None else f"{text} at v{saved.version}"
