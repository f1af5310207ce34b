"""`make notebooks` stores no timing that is noisy, and no lesson whose panel has raised."""

import nbformat
import pytest

from tools import steady_timings
from tools.refresh_notebooks import lessons_named, refresh


def steady_result(monkeypatch, tries):
    """Each try is the seconds of two variants, and the cores that other programs kept busy."""
    tries = iter(tries)
    monkeypatch.setattr(steady_timings, "with_load", lambda take: next(tries))
    return steady_timings.steady(print, list)()


def test_a_timing_is_repeated_until_two_agree_for_every_variant(monkeypatch):
    tries = [((1.0, 5.0), 0), ((1.0, 2.0), 0), ((3.0, 2.0), 0), ((1.1, 2.1), 0)]
    assert steady_result(monkeypatch, tries) == (1.1, 2.1)


@pytest.mark.parametrize(
    ("tries", "reason"),
    [([((1.0, 2.0), 0.9)] * 8, "8 of 8"), ([((1.0, 2.0**at), 0) for at in range(8)], "0 of 8")],
    ids=["under load", "noisy"],
)
def test_a_timing_is_refused(monkeypatch, tries, reason):
    with pytest.raises(RuntimeError, match=f"noisy timings: {reason}"):
        steady_result(monkeypatch, tries)


def test_a_lesson_with_noisy_timings_is_left_as_it_was(tmp_path):
    cell = """
from fusedlab import lab
from tools import steady_timings
steady_timings.MAX_RATIO = 0.5  # which no two times meet
steady_timings.MAX_WAIT = 0

@lab.panel()
def clock():
    return lab.times(lab.time_steps({"nothing": dict}, seconds=0))
"""
    path = tmp_path / "lesson.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]), path)
    before = path.read_bytes()
    assert "noisy timings" in refresh(path)
    assert path.read_bytes() == before


def test_lessons_are_chosen_by_the_start_of_their_names():
    assert [path.name[:2] for path in lessons_named(["08", "11_fit"])] == ["08", "11"]
    with pytest.raises(SystemExit, match="'99'"):
        lessons_named(["99"])
