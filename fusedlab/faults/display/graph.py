"""The graph picture: nodes on the left, storages on the right, and the names that point to them.

A saved tensor is an arrow to a storage. A copy is drawn only where PyTorch has made one.
"""

import math
from collections.abc import Mapping

from fusedlab.draw.arrows import arrow, curve
from fusedlab.draw.drawing import MONO_WIDTH, Box, Drawing, Text
from fusedlab.draw.numbers import number_text, tensor_lines
from fusedlab.draw.palette import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from fusedlab.faults.graph import (
    GradientFlow,
    Graph,
    GraphName,
    GraphNode,
    GraphSave,
    GraphStorage,
    SaveState,
    TensorValues,
)

_NODE_LEFT, _NODE_WIDTH, _STORAGE_LEFT = 36, 236, 318
_WIDTH = 620  # fits a notebook in a window of 1000 px, with the sidebar open
_DIGIT, _LETTER = 6.4, 5.8  # the width of a digit and of a letter, in small text
_LINE, _GAP, _TOP = 17, 15, 26
_CHARACTERS = 38  # in a line of a node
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
    """Draw a graph, and highlight what differs from `before`.

    `flows` has the gradients of the nodes that have run.
    """
    return _GraphPicture(graph, before or graph, flows or {}, running).draw()


class _GraphPicture:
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
        drawing.width = _WIDTH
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
        if node.leaf and self._graph.name(f"{node.leaf}.grad"):  # it is among the storages
            return [f"adds into {node.leaf}.grad"]
        if node.leaf:
            is_named = self._graph.name(node.leaf)
            return _labelled(
                f"{node.leaf}.grad =" if is_named else "a leaf's grad =", node.leaf_grad
            )
        received, passed = self._flows.get(node.number, GradientFlow(()))
        lines = [
            line
            for label, gradients in (("gradient", received), ("→", passed or ()))
            for at, values in enumerate(filter(None, gradients))
            for line in _labelled("and" if at else label, values)
        ]
        return [" ".join(lines)] if 0 < len(" ".join(lines)) <= _CHARACTERS else lines

    def _edges(self) -> None:
        """Draw the edges: a straight arrow to a neighbour, and a curve on the left to any other."""
        order = list(self._spans)
        for at, node in enumerate(self._graph.nodes):
            top = self._spans[node.number][0]
            colour = PURPLE if node.number == self._running else GREY
            for target in dict.fromkeys(each for each in node.earlier if each in self._spans):
                end, distance = self._spans[target][1], at - order.index(target)
                if distance == 1:
                    points = [(_NODE_LEFT + 30.0, top), (_NODE_LEFT + 30.0, end + 1)]
                else:
                    reach = -min(12 + 9 * distance, 44)
                    points = curve((_NODE_LEFT, top + 10), (_NODE_LEFT - 1, end - 10), reach, reach)
                self._drawing.add(*arrow(points, colour))

    def _level_of(self, storage: GraphStorage) -> float:
        """The y at which a storage belongs: beside the first node that saved it or made it."""
        names = [name for name in self._graph.names if name.storage == storage.number]
        makers = [name.grad_fn for name in names]
        makers += [
            node.number for node in self._graph.nodes if node.leaf in {n.text for n in names}
        ]
        tops = [self._spans[maker][0] for maker in makers if maker in self._spans]
        tops += [y - 20 for saved, y in self._pointers if saved.storage == storage.number]
        return min(tops, default=0)

    def _storage(self, storage: GraphStorage, top: float) -> float:
        """Draw a storage, with its names on its right or else above it. Return the y below it."""
        add, old = self._drawing.add, self._before.storage(storage.number) or storage
        names = [name for name in self._graph.names if name.storage == storage.number]
        texts = list(map(number_text, storage.values.first))
        cell = max(_DIGIT * max(map(len, texts), default=0) + 10, 30)
        spots, heading = _cell_spots(storage.values, cell), _heading(storage, old)
        grid = len({y for _, y in spots}), len({x for x, _ in spots})
        if len(shape := storage.values.shape) > 1 and grid != shape:
            heading += f", size {list(shape)}"
        width = max([_DIGIT * len(heading) + 4, *(x + cell for x, _ in spots)]) + 10
        are_beside = _STORAGE_LEFT + width + 30 + max(map(_width_of, names), default=0) <= _WIDTH
        if not are_beside:
            top = self._names_above(names, top)
        colour = ORANGE if old.version != storage.version else INK
        add(Text(_STORAGE_LEFT + 7, top + 11, heading, 11.5, colour, bold=True))
        y = top + 12
        for at, (text, (right, down)) in enumerate(zip(texts, spots, strict=True)):
            x, y = _STORAGE_LEFT + 5 + right, top + 32 + down
            is_new = repr(old.values.first[at : at + 1]) != repr(storage.values.first[at : at + 1])
            shade = (ORANGE, 0.35) if is_new else (GREY, 0.16)
            add(Box(x + 1, y - 9, cell - 2, 18, shade[0], radius=2, opacity=shade[1]))
            add(Text(x + cell - 4, y, text, 11, anchor="end", bold=is_new))
        if len(texts) < storage.values.length:
            y += _LINE
            add(Text(_STORAGE_LEFT + 7, y, f"… {storage.values.length} in all", 11, GREY))
        bottom = y + 14
        add(Box(_STORAGE_LEFT, top, width, bottom - top, outline=GREY))
        self._saved_arrows(storage, top, bottom)
        y = top + 10
        for name in names if are_beside else ():
            edge = _STORAGE_LEFT + width
            add(*arrow([(edge + 25, y), (edge + 1, min(y, bottom - 5))], INK))
            y = self._name(name, edge + 30, y)
        return max(bottom, y - 8)

    def _saved_arrows(self, storage: GraphStorage, top: float, bottom: float) -> None:
        pointers = [(saved, y) for saved, y in self._pointers if saved.storage == storage.number]
        for at, (saved, y) in enumerate(pointers, 1):
            end = (_STORAGE_LEFT - 1, top + (bottom - top) * at / (len(pointers) + 1))
            points = curve((_NODE_LEFT + _NODE_WIDTH, y), end, 22, -26)
            is_invalid = saved.state is not SaveState.HELD
            self._drawing.add(*arrow(points, _STATES[saved.state][0], dashed=is_invalid))

    def _names_above(self, names: list[GraphName], top: float) -> float:
        """Draw the names above a storage's box, and return the y of the box's top."""
        y, starts = top + 8, []
        for name in names:
            starts.append(y)
            y = self._name(name, _STORAGE_LEFT + 30, y)
        x = _STORAGE_LEFT + 14
        for start in starts:
            self._drawing.add(*arrow([(x + 11, start), (x, start), (x, y - 1)], INK))
        return y if names else top

    def _name(self, name: GraphName, x: float, y: float) -> float:
        self._drawing.add(Text(x, y, name.text, 12.5, bold=True, mono=True))
        self._drawing.width = max(self._drawing.width, x + _width_of(name))
        for remark in name.remarks:
            y += 14
            self._drawing.add(Text(x, y, remark, 10.5, GREY))
        return y + _LINE


def _width_of(name: GraphName) -> float:
    letter = math.ceil(12.5 * MONO_WIDTH)  # a PNG rounds each to whole pixels
    return max([letter * len(name.text), *(_LETTER * len(each) for each in name.remarks)]) + 4


def _heading(storage: GraphStorage, old: GraphStorage) -> str:
    parts = ["a copy"] * storage.is_copy
    parts.append("no version" if storage.version is None else f"version {storage.version}")
    parts += [f"was {old.version}"] * (old.version != storage.version)
    return ", ".join(parts)


def _cell_spots(values: TensorValues, cell: float) -> list[tuple[float, float]]:
    """The (x, y) of each value. Each row starts a line, and a gap follows a matrix or long row."""
    row = values.shape[-1] if values.shape else 1
    fitting = int((_WIDTH - _STORAGE_LEFT - 12) // cell)
    group = row if row > fitting else math.prod(values.shape[-2:])
    spots, y = [], -20.0
    for at in range(len(values.first)):
        if (column := at % row % fitting) == 0:
            y += 26 if at and at % group == 0 else 20
        spots.append((cell * column, y))
    return spots


def _labelled(label: str, values: TensorValues | None) -> list[str]:
    lines = tensor_lines(*values, _CHARACTERS - 4) if values else ["None"]
    if len(lines) == 1 and len(label) + len(lines[0]) < _CHARACTERS:
        return [f"{label} {lines[0]}"]
    if len(label) <= len("and"):
        return [f"{label} {lines[0]}", *(f"     {line}" for line in lines[1:])]
    return [label, *(f"     {line}" for line in lines)]


def _saved_text(saved: GraphSave) -> str:
    text = f"saved {saved.slot}"
    if saved.constant is not None:
        return f"{text} = {number_text(saved.constant)}"
    return text if saved.version is None else f"{text} at v{saved.version}"
