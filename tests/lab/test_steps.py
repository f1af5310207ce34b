"""Lessons 13 to 15, worked through as a learner would: each step on top of the answers before it."""

import itertools
import re

import pytest

from fusedlab.lab.exercises import hooks, roofline
from fusedlab.lab.exercises.grading import review
from tests.lab.answers import (
    count_of,
    edited,
    graded,
    imports,
    printed_exercises,
    run_cell,
    submitted,
    with_prints,
)
from tests.lab.course import LESSONS, read

CHECKS = hooks.CHECKS | roofline.CHECKS
PRINTED = {name: pair for name, pair in printed_exercises() if name in CHECKS}
CELLS = [[cell.source for cell in read(name).cells if "outputs" in cell] for name in LESSONS[13:16]]


@pytest.fixture(autouse=True)
def _quiet_profiler(monkeypatch):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")


def solved_up_to(step):
    """The imports and functions of the cells above the step, and the answers to earlier steps."""
    names, cells = imports(), next(cells for cells in CELLS if PRINTED[step][0] in cells)
    for cell in itertools.takewhile(lambda cell: cell != PRINTED[step][0], cells):
        if earlier := re.search(r'@lab.exercise\("(.*?)"', cell):
            assert graded(PRINTED[earlier[1]][1], names).good
        elif "@lab." not in cell:
            run_cell("\n".join(re.findall(r"^(?:import|from|def) .*(?:\n .*)*", cell, re.M)), names)
    return names


def test_the_lessons_have_each_step_in_order():
    assert list(PRINTED) == list(CHECKS)


@pytest.mark.parametrize("step", CHECKS)
def test_the_starter_fails_and_the_printed_answer_passes_also_with_prints(step):
    starter, answer = PRINTED[step]
    names = solved_up_to(step)
    assert graded(starter, names).text.startswith(
        "Not yet" if step == "the roofline" else "Your turn"
    )
    for source in (answer, with_prints(answer)):
        verdict = graded(source, names)
        assert verdict.good, verdict.text


def test_a_step_names_the_earlier_one_that_it_needs():
    names = solved_up_to("keep and check")
    assert "step 1 (`keep`)" in graded(PRINTED["a recipe"][1], names).text
    assert graded(PRINTED["a checkpoint"][0], names).text.startswith("Your turn")


def test_the_small_lean_halves_what_a_net_holds():
    name, answer = submitted(PRINTED["drop it"][1], solved_up_to("drop it"))
    (chart,) = review(CHECKS[name], answer).pictures
    assert re.findall(r">([\d.]+) MiB<", chart.svg()) == ["3", "1.5"]


SIZES = "{storage.data_ptr(): storage.nbytes() for storage in storages}"
LOOP = "for size in events:\n        total += size\n        peak = max(peak, total)"
RECIPE = "lambda: function(get_x())"
FILL = "again.update(enumerate(saved_by(function, x)))"

# The step, the hint, and parts of the printed answer, each with what takes its place.
EDITS = [
    ("list the saves", "Solved", "return saved[-1]", "return len(saved) - 1", "lambda t: t", "saved.__getitem__"),
    ("list the saves", "Solved", "return saved[-1]", "return t.detach()", "return saved", "return list(saved)"),
    ("list the saves", "`t.detach()`", "t.detach()", "t"),
    ("list the saves", "no copies", "t.detach()", "t.detach().clone()"),
    ("list the saves", "just once", "    return saved\n", "    forward(); return saved\n"),
    ("list the saves", "your list has 0", "        forward()", "        pass\n    forward()"),
    ("list the saves", "the first that was saved", "return saved\n", "return saved[::-1]\n"),
    ("list the saves", "Backward is wrong", "saved[-1]", "saved[0]"),
    ("list the saves", "a new list", "(forward):\n    saved = []", "(forward, saved=[]):"),
    ("count storages", "Solved", SIZES, "dict((s.data_ptr(), len(s)) for s in storages)"),
    ("count storages", "Solved", "return sum(sizes.values())", "return sum(s.nbytes() for s in set(storages) - {w.untyped_storage() for w in weights})"),
    ("count storages", "counts once", "sum(sizes.values())", "sum(s.nbytes() for s in storages)"),
    ("count storages", "its whole storage", SIZES, "{t.untyped_storage().data_ptr(): t.nbytes for t in tensors}"),
    ("count storages", "different offsets", SIZES, "{t.data_ptr(): t.untyped_storage().nbytes() for t in tensors}"),
    ("count storages", "count twice", "sum(sizes.values())", "sum(set(sizes.values()))"),
    ("count storages", "that a weight has", "in weights", "in []"),
    ("count storages", "start anywhere", "weight.untyped_storage().data_ptr()", "weight.data_ptr()"),
    ("count storages", "start anywhere", "in weights", "in []", "for t in tensors", "for t in tensors if t.data_ptr() not in {w.untyped_storage().data_ptr() for w in weights}"),
    ("a small measure", "Solved", "lambda: model(x)", "lambda: model(x).sum()"),
    ("a small measure", "Solved", "list(model.parameters())", "[p.detach() for p in model.parameters()]"),
    ("a small measure", "With ReLU", "list(model.parameters())", "[]"),
    ("a small measure", "With ReLU", "(saved, ", "(saved[1:], "),
    ("a small measure", "With GELU", "(saved, ", "(saved[:2], "),
    ("the peak", "Solved", LOOP, "peak = max(itertools.accumulate([0, *events]))"),
    ("the peak", "Solved", LOOP, "peak = max(sum(events[:at]) for at in range(len(events) + 1))"),
    ("the peak", "For [4, 2, -4, 1] you give 3", "return peak", "return total"),
    ("the peak", "you give 8", "+= size", "+= max(size, 0)"),
    ("the peak", "you give 4, not 6", "max(peak, total)", "max(peak, size)"),
    ("the cache", "Solved", "cache.remove(size)", "del cache[cache.index(size)]"),
    ("the cache", "Solved", "cache.append(-size)", "cache.insert(0, abs(size))"),
    ("the cache", "For [2, 2, -2, 2, 2]", "cache.remove(size)", "pass"),
    ("the cache", "For [4, -4, 4]", "append(-size)", "append(size)"),
    ("the cache", "exactly its size", "size in cache", "cache and max(cache) >= size", "remove(size)", "remove(max(cache))"),
    ("keep and check", "Solved", "!= version", "> version"),
    ("keep and check", "Solved", "return kept\n", "return kept.detach()\n"),
    ("keep and check", "does no harm", "!= version", "!= 0"),
    ("keep and check", "no copy", "t.detach()", "t.data.clone()", "t._version\n", "0\n"),
    ("keep and check", "must raise", "t.detach(), t._version", "t.data, 0"),
    ("keep and check", "must raise", "!= version", "== version + 1"),
    ("keep and check", "and not `t`", "t.detach()", "t"),
    ("keep and check", "each other alive", "kept._version", "t._version"),
    ("keep and check", "each other alive", "return kept\n", "return t.detach()\n"),
    ("keep and check", "Return a function", "return get\n", "return get()\n"),
    ("a recipe", "Solved", RECIPE, "lambda f=function, get=get_x: f(get())"),
    ("a recipe", "Solved", RECIPE, "torch.no_grad()(lambda: function(get_x()).detach())"),
    ("a recipe", "keeps `y` alive", RECIPE, "keep(y)"),
    ("a recipe", "Use `keep(x)`", "get_x()", "x.detach()"),
    ("a recipe", "the detached x", "get_x()", "x"),
    ("a recipe", "y's values", RECIPE, "lambda: F.gelu(get_x())"),
    ("a recipe", "a function of no arguments", "lambda: ", ""),
    ("drop it", "Solved", 'hasattr(t, "recompute") and t._version == 0', 'not t._version and "recompute" in vars(t)'),
    ("drop it", "Solved", "return t.recompute", "recipe = t.recompute; return lambda: recipe()"),
    ("drop it", "After a write to y", " and t._version == 0", ""),
    ("drop it", "still alive", "return t.recompute", "return lambda: t.recompute()"),
    ("drop it", "do not call it yet", "return t.recompute", "return t.recompute()"),
    ("drop it", "goes unnoticed", "return keep(t)", "return t.detach"),
    ("a checkpoint", "Solved", FILL, "for at, t in enumerate(saved_by(function, x)): again[at] = t"),
    ("a checkpoint", "Solved", "number not in again", "not again"),
    ("a checkpoint", "Let go", "again.pop(number)", "again[number]"),
    ("a checkpoint", "just once", "number not in again", "True"),
    ("a checkpoint", "Use `keep(x)`", "get_x()\n", "pass\n"),
    ("a checkpoint", "The gradient is wrong", "saved_by(function, x))", "saved_by(function, x)[::-1])"),
    ("a checkpoint", "unpack's job", "    with ", "    " + FILL + "\n    with "),
    ("matmul cost", "Solved", "4 * (m * k + k * n + m * n)", "4.0 * k * (m + n) + 4 * m * n"),
    ("matmul cost", "Solved", "return 2 * m * k * n, 4 * (m * k + k * n + m * n)", "return [m * n * (k + k), 4 * sum([m * k, k * n, m * n])]"),
    ("matmul cost", "105 FLOPs", "2 * m", "m"),
    ("matmul cost", "writes the result", " + m * n", ""),
    ("matmul cost", "4 bytes per element", "4 * ", ""),
    ("matmul cost", "two numbers", "n, 4", "n + 4"),
    ("the roofline", "Solved", "max(flops / speed, moved / bandwidth)", "sorted([moved / bandwidth, flops / speed])[1]"),
    ("the roofline", "Solved", "max(flops / speed, moved / bandwidth)", "max(flops * bandwidth, moved * speed) / speed / bandwidth"),
    ("the roofline", "You say 4.2", "speed, moved / bandwidth)", "speed + moved / bandwidth, 0)"),
    ("the roofline", "You say 0.2", "max", "min"),
    ("the roofline", "You say 1.5", "flops / speed", "0"),
    ("predict the pair", "Solved", "32 * n", "(8 + 4 + 8 + 12) * n"),
    ("predict the pair", "Solved", "8 * n / bandwidth", "2 * 4 * (n / bandwidth)"),
    ("predict the pair", "stock time stands for 28", "32", "28"),
    ("predict the pair", "fused time stands for 4", "8 * n", "4 * n"),
    ("predict the pair", "fused time stands for 8.12", "8 * n", "8.125 * n"),
]  # fmt: skip
LATER = {"list the saves": "a small measure", "count storages": "a small measure"}
LATER |= {"keep and check": "a recipe", "a recipe": "drop it"}


@pytest.mark.parametrize("row", EDITS, ids=lambda row: f"{row[0]}: {row[3]}")
def test_other_answers_get_the_right_hint(row):
    step, hint, *edits = row
    names = solved_up_to(LATER.get(step, step) if hint == "Solved" else step)
    verdict = graded(edited(PRINTED[step][1], *edits), names)
    assert hint in verdict.text
    assert verdict.good == (hint == "Solved")
    if verdict.good and step in LATER:
        assert graded(PRINTED[LATER[step]][1], names).good


@pytest.mark.parametrize("name", CHECKS)
def test_each_has_three_right_answers_and_three_wrong_ones(name):
    assert 1 + count_of(EDITS, name, right=True) >= 3  # with the printed one
    assert count_of(EDITS, name, right=False) >= 3
