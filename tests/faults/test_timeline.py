import torch

import fusedlab
from fusedlab.draw.drawing import Line
from fusedlab.draw.palette import RED
from fusedlab.faults.display.timeline import draw_timeline
from tests.draw.reading import texts


def program():
    x = torch.ones(2, requires_grad=True).exp()
    y = x.tanh()
    y += 1
    y.sum().backward()


def test_each_mark_stands_in_its_lines_row_and_its_storages_lane():
    report = fusedlab.explain(program)
    drawing = draw_timeline(report.timeline, report.findings[0])
    at = texts(drawing)
    save, write = at["Tanh saves v0"], at["v1"]
    assert save.y == at["y = x.tanh()"].y
    assert write.y == at["y += 1"].y == at["+= writes"].y
    assert at["✗ needs v0, finds v1"].y == at["y.sum().backward()"].y
    assert at["y"].x < write.x < save.x < at["y"].x + 40
    link = next(s for s in drawing.shapes if isinstance(s, Line) and s.colour == RED)
    assert (link.points[0][1], link.points[-1][1]) == (save.y, write.y)


def test_a_clean_run_has_a_lane_for_each_saved_storage_and_nothing_red():
    def clean():
        x = torch.ones(2, requires_grad=True).exp()
        y = x.tanh()
        y.sum().backward()

    drawing = draw_timeline(fusedlab.explain(clean).timeline)
    at = texts(drawing)
    assert at["Exp saves v0"].x - at["x"].x == at["Tanh saves v0"].x - at["y"].x
    assert at["x"].x < at["y"].x
    assert RED not in drawing.svg()


def made_elsewhere():
    return torch.ones(2), torch.ones(2, requires_grad=True).clone()


def test_lanes_are_named_after_variables():
    def run():
        x = torch.ones(2).requires_grad_()
        mask, hidden = made_elsewhere()
        y = x.sin() if mask.any() else x
        y *= mask
        hidden.add_(y).mul_(torch.tensor([1.0, 2.0])).sum().backward()

    names = {event.tensor for event in fusedlab.explain(run).timeline.events}
    assert names == {"x", "y", "mask", "hidden", "torch.tensor([1.0, 2.0])", None}


def test_a_finding_carries_the_graph_around_its_node():
    def deep():
        x = torch.ones(2, requires_grad=True)
        for at in range(40):
            x = x.tanh()
            if at == 20:
                x += 1
        x.sum().backward()

    report = fusedlab.explain(deep)
    graph = report.findings[0].graph
    assert [node.name[:3] for node in graph.nodes] == ["Tan", "Tan", "Tan", "Add", "Tan"]
    assert graph.left_out == 38
    overwritten = graph.nodes[2].saves[0]
    assert (overwritten.version, graph.storage(overwritten.storage).version) == (0, 1)
    assert "saved result at v0 ✗ overwritten" in report.to_html()
