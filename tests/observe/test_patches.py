import threading
from types import SimpleNamespace

import pytest
import torch

from fusedlab.observe import internals
from fusedlab.observe.calls import Interceptor, Observer
from fusedlab.observe.patches import Patches, observing


class Base:
    def greet(self):
        return "hello"


class Child(Base):
    pass


def louder(original, *args):
    return original(*args).upper()


@pytest.mark.parametrize("owner", ["Base", "Child"])
def test_a_patch_lasts_until_its_last_user_leaves(owner):
    patches, before = Patches([(f"{__name__}:{owner}", "greet", louder, None)]), Base.greet
    with patches:
        with pytest.raises(ZeroDivisionError), patches:
            _ = 1 / 0
        assert Child().greet() == "HELLO"
    assert (Base.greet, "greet" in vars(Child)) == (before, False)


def test_a_missing_name_is_noted_and_the_rest_is_patched():
    rows = [(f"{__name__}:Base", name, louder, "greetings") for name in ("gone", "greet")]
    with (patches := Patches(rows)):
        assert Base().greet() == "HELLO"
    assert patches.unseen == ["greetings, because this PyTorch has no gone"]


class Names(Observer):
    def __init__(self):
        self.seen = []

    def before(self, call):
        self.seen.append(call.name)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return grad.neg()


def test_an_observer_sees_functions_backward_and_new_threads():
    x = torch.ones((), requires_grad=True)
    with observing(interceptor := Interceptor(names := Names())):
        Square.apply(x).backward()
        (thread := threading.Thread(target=lambda: x.cos())).start()
        thread.join()
    x.tan()
    wanted = ["Square.apply", "square", "backward", "neg", "cos"]
    assert [name for name in names.seen if name in (*wanted, "tan")] == wanted
    assert (interceptor.blind_spots, internals.mode_stack()) == ([], [])


def test_an_observers_error_is_a_blind_spot_and_changes_no_result():
    broken = SimpleNamespace(before=lambda call: 1 / 0, after=lambda call, result: None)
    with observing(interceptor := Interceptor(broken)):
        result = torch.ones(2).sum()
    assert result == 2
    assert "ZeroDivisionError" in interceptor.blind_spots[0]
