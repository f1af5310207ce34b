import itertools
import json

import pytest

from fusedlab.bench import timing
from fusedlab.cli import main


def test_bench_prints_and_stores_what_it_measured(tmp_path, capsys):
    path = tmp_path / "bench.json"
    assert main(["bench", "--suite", "channels", "--seconds", "0.01", "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    table = report["tables"]["channels"]
    assert (report["format_version"], set(table)) == (1, {"title", "columns", "rows"})
    assert report["machine"]["back end"].startswith("numba")
    printed = capsys.readouterr().out
    assert [row[0] for row in table["rows"]] == ["channelwise ReLU + dropout", "HalfReLU"]
    for _, microseconds, rival, ratio in table["rows"]:
        assert f"{microseconds:.1f} | {rival}" in printed
        assert ratio > 0


def test_each_variant_gets_its_own_median_and_preparing_is_off_the_clock(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        return lambda: clock.__setitem__(0, clock[0] + seconds)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    steps = {"quick": taking(0.002), "slow": taking(0.05)}
    times = timing.interleaved(steps, seconds=1, prepare=taking(0.01))
    assert times == pytest.approx({"quick": 0.002, "slow": 0.05})


def test_a_machine_that_changes_speed_leaves_the_ratio_alone(monkeypatch):
    clock, calls = [0.0], itertools.count(-6)  # six calls come before the first round

    def taking(seconds):  # it is twice as slow from the middle of the third round on
        return lambda: clock.__setitem__(0, clock[0] + seconds * (1 + (next(calls) >= 5)))

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    times = timing.interleaved({"one": taking(1), "other": taking(3)}, seconds=0)
    assert times["other"] / times["one"] == pytest.approx(3)


def test_no_variant_always_follows_the_same_one(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "MIN_ROUNDS", 40)
    calls = []
    timing.interleaved({name: lambda name=name: calls.append(name) for name in "abc"}, seconds=0)
    assert set(itertools.pairwise(calls)) >= set(itertools.permutations("abc", 2))
