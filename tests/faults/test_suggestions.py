"""Advice has no proof, but its code must run and compute what the write computed."""

import runpy

import pytest
import torch

import fusedlab

START = "import torch\ni = 2\ny = torch.ones(2, 2, requires_grad=True).exp()\nz = y.sum()\n"
VALUES = ["i+1", "-i", "i if i else 1", "i*i", "i/3", "i**i", "i and 3", "(k := i)", "(\n i\n -1)"]


def finding_for(tmp_path, write):
    (tmp_path / "s.py").write_text(f"{START}{write}\nz.backward()\n")
    return fusedlab.explain(runpy.run_path, str(tmp_path / "s.py")).findings[0]


def assert_same_and_fixed(write, suggestion):
    written, suggested = {}, {}
    exec(START + write, written)
    exec(f"{START}{suggestion}\nz.backward()", suggested)
    assert torch.equal(suggested["y"], written["y"])


@pytest.mark.parametrize("operator", ["+=", "-=", "*=", "/=", "**=", "%="])
def test_an_operator_spelled_out(tmp_path, operator):
    for at, value in enumerate(VALUES):
        (folder := tmp_path / str(at)).mkdir()
        write = f"y {operator} {value}"
        assert_same_and_fixed(write, finding_for(folder, write).suggestion)


@pytest.mark.parametrize("call", ["add_(i, alpha=3)", "clamp_(max=i)", "masked_fill_(y > 0, i)"])
def test_a_method_out_of_place(tmp_path, call):
    finding = finding_for(tmp_path, f"y.{call}")
    assert_same_and_fixed(
        f"y.{call}", f"y = y.{call.replace(finding.written_by, finding.suggestion)}"
    )


def test_a_method_that_exists_only_in_place(tmp_path):
    finding = finding_for(tmp_path, "y.fill_diagonal_(0)")
    assert finding.suggestion is None
    assert ".clone()" in finding.fix
    assert_same_and_fixed("y.fill_diagonal_(0)", "y = y.clone().fill_diagonal_(0)")


@pytest.mark.parametrize("write", ["t -= 1", "t.sub_(1)"])
def test_a_helper_is_told_to_return_the_new_tensor(tmp_path, write):
    assert "return the new one" in finding_for(tmp_path, f"def f(t):\n    {write}\nf(y)").fix
