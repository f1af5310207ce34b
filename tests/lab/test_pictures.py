"""The timeline, the graph and the verdict against plain saved-tensor hooks and plain PyTorch."""

import base64
import random
import re
import sys
import weakref
from collections import Counter

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import fusedlab
from fusedlab.draw.numbers import number_text, tensor_lines
from fusedlab.faults.display.graph import draw_graph
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.faults.graph import SaveState
from fusedlab.lab.outcomes import outcome
from fusedlab.lab.stepping import run as stepping
from fusedlab.lab.stepping.narration import narrate
from tests.draw.reading import texts
from tests.lab.test_stepper import X, define, stepped

NEW = [
    "{a} * {b}", "{a} + {b}", "{a}.relu()", "{a}.tanh()", "{a}.sin()", "{a}.t()", "{a} @ {b}",
    "{a}.clone()", "{a}.detach()", "{a}[:]", "{a} * 2", "{a}.t() * 10",
]  # fmt: skip
WRITES = [
    "{a} += 1", "{a} *= {a}", "{a} *= {b}", "{a}.addcmul_({a}, {b})", "{a}.tanh_()", "{a}.sin_()",
    "{a}[1] *= {a}[0]", "{a}[0] *= c", "{a}[0] /= {b}[1].exp()", "{a}[0] = {b}[1]",
    "{a}[1:].relu_()", "{a}[0].sin_()", "{a}[0].mul_(3)", "{a}[0].pow_(2)", "{a}[1].clamp_(0, 1)",
    "torch.nn.functional.silu({a}[:1], inplace=True)", "{a}[1:, index] = c",
    "torch.nn.functional.dropout({a}[0], inplace=True)", "{a}[0].masked_fill_(c > 2, 0)",
    "{a}[index] = {b} * 1", "torch._foreach_mul_([{a}[0], {a}[1]], [c, c])",
    "torch._foreach_mul_([{a}[0], c], [c, c])", "torch.alpha_dropout_({a}[0], 0.5, True)",
    "with torch.no_grad(): {a} += 1", "with torch.no_grad(): c += 1",
]  # fmt: skip
UNCOUNTED = ["{a}.data.mul_(2)", "{a}.data[0] += 1", "c.data.add_(1)"]
START = [
    "w = torch.tensor([[0.5, -1.0], [0.25, 1.5]], requires_grad=True)",
    "c, index = torch.tensor([2.0, 3.0]), torch.tensor([1, 0])",
    "v0 = w + 0",
]
SEEDS = range(200)
RAISES, WORKS, LUCKY, WRONG = ("error", False), ("right", True), ("right", None), ("wrong", False)
FITS = 640  # at 88%, in a window of 1000 px with the sidebar open


def random_program(seed):
    draw, lines, count = random.Random(seed), list(START), 1
    for _ in range(draw.randint(2, 5)):
        names = {name: f"v{draw.randrange(max(0, count - 3), count)}" for name in "ab"}
        if draw.random() < 0.55:
            lines.append(draw.choice(WRITES + UNCOUNTED * 4).format(**names))
        else:
            lines.append(f"v{count} = " + draw.choice(NEW).format(**names))
            count += 1
    return [*lines, f"loss = (v{count - 1} + v{draw.randrange(count)} + w).sum()"]


class Seen:
    """A save, as a plain hook sees it."""

    def __init__(self, tensor):
        frame = sys._getframe()
        while frame.f_code.co_filename != "program":
            frame = frame.f_back
        self.line, self.version, self.tensor = frame.f_lineno, tensor._version, tensor.detach()


def run(lines, pack=None, unpack=None):
    torch.manual_seed(0)
    space = {"torch": torch}
    with saved_tensors_hooks(pack, unpack) if pack else torch.enable_grad():
        exec(compile("\n".join(lines), "program", "exec"), space)
    return space


def gradient(lines, *hooks):
    try:
        return run([*lines, "loss.backward()"], *hooks)["w"].grad
    except RuntimeError:
        return None


def sharing(storages):
    return Counter(Counter(storages).values())


def is_a_copy(tensor, lines_before):
    """Whether it has the values that a variable, or one of its rows, had before."""
    variables = (t for name, t in run(lines_before).items() if name.startswith("v"))
    parts = (part for t in variables for part in (t, *t, t[:1], t[1:]))
    return any(repr(part.tolist()) == repr(tensor.tolist()) for part in parts)


def test_saves_versions_copies_and_verdict_are_pytorchs(monkeypatch):
    monkeypatch.setattr(stepping, "MAX_NODES", 1000)
    monkeypatch.setattr("fusedlab.lab.outcomes.pictures_of", lambda report: [])
    verdicts, copies = set(), 0
    for seed in SEEDS:
        lines, made, held = random_program(seed), [], weakref.WeakSet()

        def pack(tensor, made=made, held=held):
            held.add(seen := Seen(tensor))
            made.append((seen.line, seen.version, seen.tensor))
            return seen

        try:
            run(lines)
        except RuntimeError:  # PyTorch refuses one of the writes
            continue
        space = run(lines, pack, lambda seen: seen.tensor)

        report = fusedlab.explain(run, lines)
        saves = [event for event in report.timeline.events if event.kind == "save"]
        assert report.blind_spots == []
        assert sorted((e.place.line, e.version) for e in saves) == sorted(m[:2] for m in made), (
            lines
        )
        memory = [tensor.untyped_storage().data_ptr() for *_, tensor in made]
        assert sharing(e.lane for e in saves) == sharing(memory), lines
        named = {t.untyped_storage().data_ptr() for t in space.values() if torch.is_tensor(t)}
        unnamed = (m for m, at in zip(made, memory, strict=True) if at not in named)
        real_copies = Counter(line for line, _, t in unnamed if is_a_copy(t, lines[: line - 1]))
        drawn_copies = Counter(e.place.line for e in saves if e.copy_of is not None)
        assert drawn_copies == real_copies, lines
        copies += drawn_copies.total()
        assert draw_timeline(report.timeline).width <= FITS

        whole = "\n".join([*lines, "loss.backward()"])
        torch.manual_seed(0)
        steps = stepped(whole)
        graph = [moment for moment in steps.moments if moment.flows is None][-1].graph
        pointers = [s for node in graph.nodes for s in node.saves if s.constant is None]
        shown = [(s.version, s.state is SaveState.OVERWRITTEN) for s in pointers]
        truth = [(seen.version, seen.tensor._version != seen.version) for seen in held]
        assert sorted(shown) == sorted(truth), lines
        memory = (seen.tensor.untyped_storage().data_ptr() for seen in held)
        assert sharing(s.storage for s in pointers) == sharing(memory), lines
        for name in graph.names:
            if space[name.text]._base is None and not name.remarks:
                drawn = graph.storage(name.storage).values
                assert repr(list(drawn.first)) == repr(space[name.text].flatten().tolist()), lines
        assert draw_graph(graph).width <= FITS

        got, right = gradient(lines), gradient(lines, torch.clone, lambda saved: saved)
        if got is None:
            expected = {RAISES}
        elif torch.allclose(got, right, 1e-5, 1e-6, equal_nan=True):
            expected = {WORKS, LUCKY}
        else:
            expected = {WRONG}
        if got is not None:
            last = steps.moments[-1].graph
            drawn = last.storage(last.name("w.grad").storage)
            assert repr((drawn.values.first, drawn.version)) == repr(
                (tuple(got.flatten().tolist()), got._version)
            ), lines
        verdicts.add(verdict := (steps.kind, steps.verdict.good))
        assert verdict in expected, lines
        in_a_panel = outcome(define(whole)).blocks[0]
        assert re.sub(r"cell\d+", "", in_a_panel.text) == re.sub(r"cell\d+", "", steps.verdict.text)
    assert verdicts == {RAISES, WORKS, LUCKY, WRONG}
    assert copies >= 10


def test_a_wrong_save_with_a_right_gradient_is_right_by_luck():
    body = X + "y = x.relu()\nloss = y.sum()\ny.data.mul_(2)\nloss.backward()"
    steps, panel = stepped(body), outcome(define(body))
    assert (steps.kind, steps.verdict.good) == (panel.kind, panel.blocks[0].good) == LUCKY
    assert "Right by luck" in steps.verdict.text


def test_a_fault_that_no_snapshot_reaches_is_not_called_lucky():
    body = X + (
        "def block(x):\n    return x.exp().add_(1).sin()\n"
        "from torch.utils.checkpoint import checkpoint\n"
        "checkpoint(block, x, use_reentrant=False).sum().backward()"
    )
    assert stepped(body).verdict.good is False


def test_a_gradient_is_a_storage_that_can_be_written():
    *_, before, after = stepped(X + "(x * x).sum().backward()\nx.grad.zero_()").moments
    old, new = (m.graph.storage(m.graph.name("x.grad").storage) for m in (before, after))
    assert (old.values.first, new.values.first, new.version - old.version) == ((2, 4), (0, 0), 1)
    assert "`x.grad`" in narrate(after, before)


def test_each_turn_of_a_loop_is_a_row_with_its_copy_and_its_versions():
    body = "x, slopes = torch.ones(2, 2), torch.ones(2, requires_grad=True)\n"
    body += "for row in range(2):\n    x[row] *= slopes\nx.sum().backward()"
    drawing = draw_timeline(fusedlab.explain(define(body)).timeline)
    marks = sorted((s.y, s.x, s.text) for s in drawing.shapes if hasattr(s, "text"))
    in_order = [text for *_, text in marks if re.fullmatch(r"v\d|Mul saves a copy", text)]
    assert in_order == ["Mul saves a copy", "v1", "v2", "Mul saves a copy", "v3", "v4"]


def test_rows_from_two_files_say_which():
    forward = define("return torch.ones(2, requires_grad=True).exp()")
    report = fusedlab.explain(lambda: forward().add_(1).sum().backward())
    drawn = texts(draw_timeline(report.timeline, report.findings[0]))
    assert drawn[forward.__code__.co_filename].y < drawn["test_pictures.py"].y


def test_a_tensor_is_drawn_whole_in_its_own_shape_and_order():
    graph = stepped("x = torch.arange(1.0, 7).view(2, 3)\nz = x.t() * 10").moments[-1].graph
    at = texts(draw_graph(graph))
    cells = sorted(["10", "20", "30", "40", "50", "60"], key=lambda text: (at[text].y, at[text].x))
    assert cells == ["10", "40", "20", "50", "30", "60"]
    assert len({at[text].y for text in cells}) == 3
    assert graph.storage(graph.name("x").storage).values.shape == (2, 3)


def test_a_stored_report_has_its_pictures_as_images():
    report = fusedlab.explain(define(X + "x.exp().add_(1).sum().backward()"))
    html = report._repr_html_()
    images = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', html)
    assert "<svg" not in html
    assert [b"Exp" in base64.b64decode(image) for image in images] == [True, True]


@pytest.mark.parametrize(
    ("value", "text"),
    [(15552, "15552"), (4.003, "4.003"), (0.25, "0.25"), (4.00003, "4.000"), (-0.0, "0")],
)
def test_a_number_can_be_checked_by_hand(value, text):
    assert number_text(torch.tensor(value, dtype=torch.float32).item()) == text


def test_any_number_is_shown_to_four_digits():
    torch.manual_seed(0)
    for value in (torch.randn(500) * 10.0 ** torch.randint(-9, 12, (500,))).tolist():
        assert float(number_text(value)) == pytest.approx(value, rel=5e-4, abs=0)


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3), (3, 1), (2, 3, 4), (2, 18)])
def test_a_gradient_is_written_as_pytorch_prints_it(shape):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape)
    lines = tensor_lines(tensor.flatten().tolist(), shape, 34)
    assert eval(" ".join(lines)) == tensor.tolist()
    assert max(map(len, lines)) <= 34
