import pytest
import torch

from fusedlab import lab
from fusedlab.lab import kernels, panels


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    bundles = []
    monkeypatch.setattr(panels, "display", lambda data, **_: bundles.append(data))
    return bundles


def move(panel, name, value):
    panel._controls[name].widget.value = value
    return panel._output.value


def test_an_exception_in_a_callback_shows_in_the_panel_until_it_is_gone():
    @lab.panel(n=(0, 2))
    def divide(n):
        return lab.verdict(f"got {2 // n}")

    assert "ZeroDivisionError" in move(divide, "n", 0)
    assert "got 2" not in divide._output.value
    assert "ZeroDivisionError" not in move(divide, "n", 2)


def test_users_text_stays_text():
    tag = "<img src=x>"

    @lab.panel()
    def texts():
        print(tag)
        return lab.verdict(tag), tag, lab.table([tag], [[tag]]), lab.bars({tag: 1}, tag)

    assert "<img" not in texts._output.value
    assert texts._output.value.count("&lt;img src=x&gt;") >= 6


def test_long_work_waits_for_run(shown):
    runs = []

    @lab.panel(n=(1, 3))
    def slow(n):
        runs.append(n)
        yield 0.5
        yield 1.0, lab.verdict(f"ran {n}")

    assert shown[-1]["text/plain"] == "• ran 2"
    assert "press Run" in move(slow, "n", 3)
    slow._button.click()
    assert (runs, "ran 3" in slow._output.value) == ([2, 3], True)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_the_device_control_appears_with_cuda(monkeypatch, has_cuda):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    panel = lab.panel(device=lab.devices())(lambda device: lab.verdict(device))
    assert len(panel._box.children[0].children) == has_cuda


@pytest.mark.parametrize(("guess", "reply"), [("an error", "was right"), ("right gradient", "not")])
def test_a_prediction_runs_only_after_the_guess(guess, reply):
    runs = []

    @lab.predict()
    def fault():
        runs.append(1)
        torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()

    assert not runs
    assert reply in move(fault, "your_guess", guess)
    assert "Version error" in fault._output.value


def test_bad_controls_are_named():
    with pytest.raises(TypeError, match="the control size must be"):
        lab.panel(size=3)(lambda size: None)
    panel = lab.panel(way=["a", "b"])(lambda way: way)
    with pytest.raises(ValueError, match="way has no option 'c'"):
        panel.case("label", way="c")
    with pytest.raises(TypeError, match="no control wya"):
        panel.case("label", wya="a")


def test_gradients_that_are_missing_or_nan_are_not_right():
    ones = torch.ones(2)
    assert lab.gradients(ones, ones).good
    assert not lab.gradients(None, ones).good
    assert not lab.gradients(ones * torch.nan, ones).good
    assert not lab.gradients(ones * 1.001, ones).good


def test_without_a_compiler_inductor_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(OSError, match="no C\\+\\+ compiler"):
        kernels.inductor_calls(torch.relu, torch.ones(2))
