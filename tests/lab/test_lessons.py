"""Run each lesson in a kernel, then fire all its controls. nbval compares the stored outputs."""

import ast
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.lab.answers import edited, run_cell
from tests.lab.course import FOLDER, LESSONS, outputs, read, verdicts

MATCHES = "Works, and the gradient matches"
WRONG = "No error. The gradient is wrong"


def version_error(at=r"\d", expected=r"\d"):
    return rf"Version error: .* \(version {at}, expected {expected}\)"


# What each case of the five threads does today, written down apart from the lessons.
CASES = {
    "01": {
        "Fused": MATCHES,
    },
    "06": {
        **dict.fromkeys(
            [".data", "NumPy", "saved-tensor hook", "checkpoint", "Fused optimizer"],
            r"Silently wrong: .* on line \d+ of cell \[\d+\] changed .* The gradient is wrong",
        ),
    },
    "16": {
        "A1": version_error(2, 1),
        "A9": MATCHES,
        "A2, ReLU": "Right by luck",
        "A2, sigmoid": "Silently wrong: .* The gradient is wrong",
        "A3": "Error on line .* bool tensor",
        "A4": "Silently wrong: .* no mark_dirty. The gradient is wrong",
        "A4, on a leaf": "8 of 8 weights changed",
        "A5": "Silently wrong: .* The gradient is wrong",
        "A6": "The output is the input: False",
        "A6, fixed": "The output is the input: True",
        "A7": "Forbidden write: .* a leaf that requires grad",
        **dict.fromkeys(["A3, fixed", "A4, fixed", "A5, fixed"], MATCHES),
        "A8, TorchScript": "The random draw is fused: False",
        "A8, torch.compile": r"It saves \[torch.bool, torch.bool\]",
        "A8, in place": r"The writes that are left: \['copy_.default'\]",
        "D7": r"Eager moves 56\.0 bytes per element",
        "D7, the floor": r"Floor moves 16\.0 bytes per element",
    },
    "17": {
        "B1": version_error(2, 1),
        "B1, dropout out of place": MATCHES,
        "B2": version_error(2, 1),
        "B2, anomaly mode": "It is float16, and the trace names relu\\.$",
        "B3": MATCHES,
        "B4, ReLU alone": MATCHES,
        "B4, ReLU then dropout": MATCHES,
        "B4, ReLU then + 1": MATCHES,
        "B5, ReLU then add_": version_error(1, 0),
        "B5, ReLU then dropout in place": version_error(1, 0),
        "B6, exp then mul_": "Version error: .* ExpBackward0",
        "B7, off in forward only": MATCHES,
        "B7, on in forward only": version_error(),
        "C1": "Version error: an assignment .* MulBackward0",
        "C2": "Forbidden write: .* a view of a leaf",
        "C3": version_error(),
        "C4": MATCHES,
        "C5, x = linear(x)": MATCHES,
        "C5, x += 1": version_error(),
        "C6": MATCHES,
        "C7": "All 3 give the same results",
    },
    "18": {
        "D1": MATCHES,
        "D2": version_error(),
        **{f"D3, {name}": version_error() for name in ("leaky_relu", "elu", "gelu", "silu")},
        **dict.fromkeys(["D4, sigmoid", "D4, *= 2", "D5, cat", "D5, clone"], MATCHES),
        "D6": ".* ReluBackward0. Through the view it is CopySlices",
        "E1": r".* 819\.[56] / 835\.[56] MiB",
        "E1, then": r".* 819\.[56] / 1619\.[56] MiB",
        **dict.fromkeys(["E2", "E2, then"], r".* 2401\.6 / 2417\.6 MiB"),
        "E3": r".* 817\.6 / 833\.6 MiB",
        "E3, then": r".* 817\.6 / 1617\.6 MiB",
        "E4, as posted": "Error on line .* not tuple",
        "E4, unpacked": WRONG,
        "E4, fixed": MATCHES,
        **dict.fromkeys(["E5, memory", "E6, memory"], r".* 1617\.6 / 1633\.6 MiB"),
        "E5, gradient": WRONG,
        "E6, gradient": MATCHES,
        **dict.fromkeys(["E7, 5 blocks", "E7, 50 blocks"], r".* 64\.0 / 64\.0 MiB"),
    },
}
# Over all its settings, each of these panels gives one verdict for each pattern, and no other.
PANELS = {
    "05": {"by_hand": ["✓ By hand"], "guess": ["Choose", "right. The answer: no less", "wrong"]},
    "06": {"training": ["5 of 5 nets lose", "0 of 5 nets lose"]},
    "08": {"inductor": [r"share a kernel: True|Skipped: .* C\+\+"]},
    "09": {"repaired_gan": [MATCHES, WRONG, "Version error"]},
    "11": {"combine": ["It fits", "does not fit"], "segment_curve": ["12 segments"]},
    "13": {"second_opinion": ["✓ Profiler"], "guess": ["Choose", "right. The answer: 2", "wrong"]},
    "14": {
        "guess": ["Choose", "right. The answer: about half", "wrong"],
        "segments": ["16 layers, 4 segments .* 8 units", "36 layers, 6 segments .* 12 units"],
    },
    "17": {"relaxation": ["covers ReLU: True"]},
    "19": {
        "running_total": ["Leak: `total` grows by", "Leak: `total` grows with", "No leak found"],
        "stored_slice": ["Leak: `firsts` grows by 512.0 KiB", "No leak found"],
        "normalise": ["Leak: memory that no variable holds", "No leak found"],
    },
}
SWEEP = f"""
import sys
sys.path.append({str(FOLDER.parent)!r})
from tests.lab.sweep import sweep
print(sweep(globals()))
"""


@pytest.mark.parametrize("name", LESSONS)
def test_outcomes_and_every_control(name):
    notebook = read(name)
    notebook.cells.append(nbformat.v4.new_code_cell(SWEEP))
    NotebookClient(notebook, timeout=600).execute()

    said = dict(line[2:].split(" · ", 1) for line in verdicts(notebook) if " · " in line)
    for label, outcome in CASES.get(name[:2], {}).items():
        assert re.match(outcome, said[label]), (label, said[label])
    assert not [output for output in outputs(notebook) if output.get("name") == "stderr"]
    seen = ast.literal_eval(notebook.cells[-1].outputs[-1].text)
    print(seen)
    for panel, patterns in PANELS.get(name[:2], {}).items():
        assert all(re.search("|".join(patterns), verdict) for verdict in seen[panel]), seen[panel]
        assert all(re.search(pattern, "\n".join(seen[panel])) for pattern in patterns), seen[panel]
    # Only these two panels show an error that is not about a write.
    for panel in seen.keys() - {"posted", "repairs", "peak MB"}:
        assert not [verdict for verdict in seen[panel] if re.search("Error|raised \\w", verdict)]


def test_every_case_of_the_threads_has_an_expected_outcome():
    counts = {"A": 9, "B": 7, "C": 7, "D": 7, "E": 7}
    ids = {f"{thread}{at + 1}" for thread, count in counts.items() for at in range(count)}
    assert ids <= {label[:2] for cases in CASES.values() for label in cases}


@pytest.mark.parametrize("name", LESSONS)
def test_reads_well_with_no_kernel(name):
    text, notebook = (FOLDER / name).read_text("utf-8"), read(name)
    assert len(text) < 250_000
    assert not re.search(r"VBox|widget-view|widget-state|ipykernel_\d|/tmp/|/home/|site-pack", text)
    assert str(FOLDER.parent) not in text
    for cell in notebook.cells:
        if re.search(r"^@lab\.(panel|experiment|stepper|case|predict|guess)", cell.source, re.M):
            data = cell.outputs[0].data
            assert data["image/png"]
            assert re.match("[✓✗•] ", data["text/plain"])
        assert not re.search(r"^#+ [A-E]\d", cell.source, re.M)  # a heading names an idea
        for link in re.findall(r"\]\((\w+\.ipynb)\)", cell.source):
            assert link in LESSONS


def test_lesson_09_runs_on_with_a_model_of_the_learners_own():
    cells = [cell.source for cell in read("09_your_own_model.ipynb").cells if "outputs" in cell]
    first = next(at for at, cell in enumerate(cells) if "def build" in cell)
    own = "return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Dropout())"
    cells[first] = edited(cells[first], "return Net()", own, "(2048, 64)", "(2, 3, 8, 8)")
    names = {}
    for cell in [cells[0], *cells[first:]]:
        run_cell(re.sub("^%.*", "", cell, flags=re.M).replace("epochs=10", "epochs=5"), names)
    assert (names["before_and_after"]._failure, names["training"]._failure) == (None, None)


def test_each_path_has_what_its_lessons_build_on_and_every_lesson_is_on_a_path():
    def links(text):
        return re.findall(r"\]\((\w+\.ipynb)\)", text)

    start, *others = LESSONS
    text = next(cell.source for cell in read(start).cells if "## Four paths" in cell.source)
    paths = [links(table) for table in re.findall(r"(?:^\| \[.*\n)+", text, re.M)]
    assert len(paths) == 4
    assert {name for path in paths for name in path} == {n for n in others if "_forum_" not in n}
    for path in paths:
        for at, name in enumerate(path):
            needed = links(read(name).cells[0].source.partition("It builds on")[2])
            assert needed, name
            assert set(needed) <= {start, *path[:at]}, name
            ending = [cell.source for cell in read(name).cells if cell.cell_type == "markdown"][-1]
            assert set(path[at + 1 : at + 2]) <= set(links(ending)), f"{name} leads to the next"


def test_the_lab_plans_fit_their_hours():
    """A plan gives each lesson at least the minutes that the table of lessons does."""
    text = (FOLDER.parent / "docs/teaching.md").read_text("utf-8")
    minutes = {n: int(m) for n, m in re.findall(r"^\| (\d\d) [^|]+\|[^|]+\| (\d+) \|$", text, re.M)}
    sessions = re.findall(r"^\| \d \| ([\d, ]+) \| (\d+) \|", text, re.M)
    assert len(sessions) > 1
    for lessons, total in sessions:
        assert sum(minutes[each] for each in lessons.split(", ")) == int(total) <= 80
