import base64
import doctest
import inspect
import io
import math
import sys
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

import fusedlab
from fusedlab import lab
from fusedlab.bench.compiler import compile_obstacle
from fusedlab.lab import kernels, panels, screen


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    bundles = []
    monkeypatch.setattr(screen, "display", lambda data, **_: bundles.append(data))
    return bundles


def move(panel, name, value):
    panel._controls[name].widget.value = value
    return panel._screen.output.value


def test_an_exception_in_a_callback_shows_in_the_panel_until_it_is_gone():
    @lab.panel(n=(0, 2))
    def divide(n):
        return lab.verdict(f"got {2 // n}")

    assert "ZeroDivisionError" in move(divide, "n", 0)
    assert "got 2" not in divide._screen.output.value
    assert "ZeroDivisionError" not in move(divide, "n", 2)


def test_users_text_stays_text():
    tag = "<img src=x>"

    @lab.panel()
    def texts():
        print(tag)
        return lab.verdict(tag), tag, lab.table([tag], [[tag]]), lab.bars({tag: 1}, tag)

    assert "<img" not in texts._screen.output.value
    assert texts._screen.output.value.count("&lt;img src=x&gt;") >= 6


def test_long_work_waits_for_run(shown):
    runs = []

    @lab.panel(n=(1, 3))
    def slow(n):
        runs.append(n)
        yield 0.5
        yield 1.0, lab.verdict(f"ran {n}")

    assert shown[-1]["text/plain"] == "• ran 2"
    assert "press Run" in move(slow, "n", 3)
    slow._screen.button.click()
    assert (runs, "ran 3" in slow._screen.output.value) == ([2, 3], True)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_the_device_control_appears_with_cuda(monkeypatch, has_cuda):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: has_cuda)
        devices = lab.devices()
    panel = lab.panel(device=devices)(lambda device: lab.verdict(device))
    assert len(panel._screen.controls.children) == has_cuda


@pytest.mark.parametrize(
    ("guess", "reply"), [("an error", "was right"), ("right gradient", "was wrong")]
)
def test_a_prediction_runs_only_after_the_guess(guess, reply):
    runs = []

    @lab.predict()
    def fault():
        runs.append(1)
        torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()

    assert not runs
    assert reply in move(fault, "your_guess", guess)
    assert "Version error" in fault._screen.output.value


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


def test_a_gradient_of_another_shape_or_none_at_all_earns_no_tick():
    assert "shape [2], not [3]" in lab.gradients(torch.ones(2), torch.ones(3)).text
    assert lab.gradients(None, None).good is None


def test_a_default_or_a_setting_may_be_an_options_value(shown):
    @lab.panel(act={"ReLU": torch.relu, "Tanh": torch.tanh}, size={"small": 2, "large": 8})
    def sized(act=torch.tanh, size=8):
        return lab.verdict(f"{act.__name__} {size}")

    assert shown[-1]["text/plain"] == "• tanh 8"
    sized.case("by value", act=torch.relu, size="small")
    assert shown[-1]["text/plain"] == "• by value · relu 2"


def overwrites():
    torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()


def own_figure():
    figure = Figure()
    figure.subplots().plot([1, 2])
    return figure


@pytest.mark.parametrize(
    ("make", "sign"),
    [
        (lambda: fusedlab.measure(torch.ones, 999), "<svg"),
        (lambda: fusedlab.measure(torch.ones, 999).plot(), "<image"),
        (lambda: fusedlab.explain(overwrites), "saved result at v0"),
        (lambda: fusedlab.fuse(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout())), "<table"),
        (own_figure, "<image"),
        (lambda: own_figure().axes[0], "<image"),
    ],
)
def test_reports_and_figures_show_as_themselves(shown, make, sign):
    panel = lab.panel()(make)
    assert panel._failure is None
    assert sign in panel._screen.output.value
    assert len(shown[-1]["image/png"]) > 2000


def test_a_generator_may_yield_or_return_a_chart():
    def yields():
        yield lab.bars({"first": 1}, "ms")
        yield lab.verdict("done"), lab.bars({"last": 1}, "ms")

    def returns():
        yield 0.5
        return lab.bars({"last": 1}, "ms")

    for function in (yields, returns):
        screen = lab.panel()(function)._screen
        assert ">last<" in screen.output.value
        assert ">first<" not in screen.output.value
        assert screen.progress.value == 1


def test_an_interrupted_panel_drops_its_old_result_and_can_run_again():
    interrupts = [KeyboardInterrupt()]

    @lab.panel(n=(0, 2))
    def slow(n):
        if n == 2 and interrupts:
            torch.autograd.graph.save_on_cpu().__enter__()
            torch.set_grad_enabled(False)
            raise interrupts.pop()
        return lab.verdict(f"got {n}")

    assert "Interrupted" in move(slow, "n", 2)
    assert "got" not in slow._screen.output.value
    assert torch.is_grad_enabled()
    assert not fusedlab.observe.internals.has_saved_tensor_hooks()
    slow._screen.button.click()
    assert "got 2" in slow._screen.output.value


def test_a_verdict_quotes_the_lines_that_it_names():
    @lab.experiment()
    def fault():
        y = torch.ones(2, requires_grad=True).exp()
        y += 1
        y.sum().backward()

    assert "  y += 1</div>" in fault._blocks[0].html


def test_every_gpus_generator_is_seeded_and_put_back(monkeypatch):
    states = ["the notebook's"] * 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.__getitem__)
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, at: states.__setitem__(at, state)
    )
    monkeypatch.setattr(
        torch.cuda, "manual_seed_all", lambda s: states.__setitem__(slice(2), [s, s])
    )
    assert lab.panel()(lambda: lab.verdict(str(states)))._blocks[0].text == "[0, 0]"
    assert states == ["the notebook's"] * 2


@pytest.mark.parametrize(
    ("kind", "default", "readout"),
    [
        ((1e-4, 1e-2), 1e-3, "0.0010"),
        ((0.0, 1.0), 1 / 3, "0.3333333"),
        ((0, 1), 0.5, "0.50"),
        ((-math.pi, math.pi), 0.0, "0.000000"),
        ((0.0, 0.8, 0.1), 0.3, "0.30"),
        ((0, 1000, 250), 750, "750"),
    ],
)
def test_a_slider_keeps_its_default_and_shows_it(kind, default, readout):
    panel = lab.panel(rate=kind)(lambda rate=default: lab.verdict(repr(rate)))
    slider = panel._controls["rate"].widget
    assert format(slider.value, slider.readout_format) == readout
    steps = round((slider.value - slider.min) / slider.step)
    slider.value = slider.max
    slider.value = slider.min + steps * slider.step  # where a browser puts it
    assert panel._blocks[0].text == repr(default)


@pytest.mark.parametrize(
    ("kind", "default"),
    [((1, 8), 9), ((0.0, 1.0), -0.1), ((0, 10, 5), 3), ((3, 1), 2), ((0, 1), "a")],
)
def test_a_slider_refuses_a_default_that_it_cannot_take(kind, default):
    with pytest.raises(ValueError, match="depth"):
        lab.panel(depth=kind)(lambda depth=default: None)


@pytest.mark.parametrize("right", [4, 4.0, "4", torch.tensor(4)])
def test_a_guess_may_be_a_number(right):
    panel = lab.guess("How many?", [0, 4, 6])(lambda: right)
    assert "was right" in move(panel, "your_guess", "4")
    assert "was wrong" in move(panel, "your_guess", "0")


def test_a_case_leaves_its_panel_as_it_is():
    @lab.panel(n=(1, 3))
    def slow(n):
        yield 0.5, lab.verdict(f"ran {n}")

    slow.case("other", n=3)
    assert (slow._screen.progress.value, slow._blocks[0].text) == (1, "ran 2")


def test_a_figure_that_is_left_open_goes_into_the_panel():
    older = pyplot.figure()

    @lab.panel(n=(1, 3))
    def plots(n):
        pyplot.figure()
        pyplot.plot([0, 1 / (n - 1)])

    assert move(plots, "n", 3).count("<image") == 1
    assert "ZeroDivisionError" in move(plots, "n", 1)
    assert pyplot.get_fignums() == [older.number]
    pyplot.close(older)


def test_a_still_picture_has_a_limit(shown):
    @lab.panel()
    def raises():
        raise RuntimeError(("word " * 500 + "\n") * 4000)

    width, height = Image.open(io.BytesIO(base64.b64decode(shown[-1]["image/png"]))).size
    assert width < 1600
    assert 2000 < height < 3100


@pytest.mark.parametrize("delay", [0, 5], ids=["idle kernel", "busy kernel"])
def test_clicks_that_waited_behind_a_run_start_no_other(monkeypatch, delay):
    runs, clock, header = [], [100.0], {"msg_type": "comm_msg", "session": f"page {delay}"}

    def slow():
        runs.append(len(runs))
        yield 0.5
        if len(runs) == 4:
            raise KeyboardInterrupt

    first, second = lab.panel()(slow), lab.panel()(slow)
    monkeypatch.setattr(panels, "request", lambda: header)
    monkeypatch.setattr(panels, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(panels.Panel, "_stopped_at", 0)
    for clicks, count in (([first, first], 3), ([first, first, second], 4), ([second], 5)):
        header["date"] = datetime.fromtimestamp(clock[0] + 1e9, UTC)  # the browser's own clock
        for panel in clicks:
            panel._screen.button.click()
            clock[0] += delay
        assert len(runs) == count
        assert ("Interrupted" in second._screen.output.value) == (count == 4)
        clock[0] += 1


def test_an_interrupt_waits_for_an_import_and_empties_inductors_caches(tmp_path, monkeypatch):
    source = "import signal\nsignal.raise_signal(signal.SIGINT)\nis_whole = True\n"
    (tmp_path / "stopped_halfway.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch._inductor.utils", inductor := Mock())

    @lab.panel(imports=False)
    def imports(imports):
        if imports:
            __import__("stopped_halfway")

    assert "Interrupted" in move(imports, "imports", True)
    assert sys.modules.pop("stopped_halfway").is_whole
    inductor.clear_caches.assert_called_once()


@pytest.mark.parametrize("name", lab.__all__)
def test_the_example_in_each_docstring_runs(name):
    if name == "inductor_calls" and compile_obstacle():
        pytest.skip(compile_obstacle())
    function, names = getattr(lab, name), {"lab": lab, "torch": torch, "fusedlab": fusedlab}
    assert ("Args:" in function.__doc__) == bool(inspect.signature(function).parameters)
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)
