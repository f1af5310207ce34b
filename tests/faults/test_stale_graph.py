"""A stale graph's finding names the variables that carry it, and the repairs that may apply."""

import json
import re
import runpy

import pytest

import fusedlab
from tests.faults.stale_programs import START, STORIES, TWO_HEADS


def explain(source, folder):
    (folder / "script.py").write_text(START + source)
    return fusedlab.explain(runpy.run_path, str(folder / "script.py"))


@pytest.mark.parametrize("name", STORIES)
def test_carriers_and_repairs(name, tmp_path):
    carriers, source, fixes = STORIES[name]
    report = explain(source, tmp_path)
    finding = report.findings[0]
    assert report.blind_spots == []
    assert [carrier.name for carrier in finding.carriers] == carriers
    for carrier in finding.carriers:
        assert any(word in carrier.made_at.source for word in re.findall("[a-z_]+", carrier.name))
    actions = [choice.action for choice in finding.choices]
    assert actions == sorted(actions)
    assert set(fixes) <= set(actions)
    assert all(choice.do in finding.fix for choice in finding.choices)


@pytest.mark.parametrize(("name", "applies"), [("two heads", True), ("LSTM", False)])
def test_a_graph_cannot_be_retained_past_a_step(name, applies, tmp_path):
    choices = explain(STORIES[name][1], tmp_path).findings[0].choices
    assert ("retain graph" in [choice.action for choice in choices]) == applies


def test_a_choice_that_was_not_run_has_no_diff(tmp_path):
    choices = json.loads(explain(TWO_HEADS, tmp_path).to_json())["findings"][0]["choices"]
    assert {tuple(choice) for choice in choices} == {("action", "do", "trains", "diff")}
    assert {choice["diff"] for choice in choices} == {None}


def test_a_second_backward_names_the_old_forward_and_the_backward_that_freed_it(tmp_path):
    finding = explain(TWO_HEADS, tmp_path).findings[0]
    lines = [place.source for place in (finding.saved_at, finding.written_at, finding.noticed_at)]
    assert (finding.kind, lines) == ("freed", TWO_HEADS.splitlines()[1:4])
