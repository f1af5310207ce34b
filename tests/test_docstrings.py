"""The examples that `help()` shows run, and print what they say."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

import fusedlab
from fusedlab.ops.activations import ACTIVATIONS

PACKAGE = Path(fusedlab.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    # Their examples need the names of a notebook, and the tests of the lab run them.
    if not {PACKAGE / "lab", PACKAGE / "draw"} & set(path.parents)
    and ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_a_modules_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(import_module(name.removesuffix(".__init__")))
    assert (failed, tried > 0) == (0, True)


def test_act_dropouts_docstring_lists_every_activation():
    entry = re.search(r"activation: (.*?)\n +p: ", fusedlab.nn.ActDropout.__doc__, re.DOTALL)[1]
    assert re.findall(r'"(\w+)"', entry) == list(ACTIVATIONS)
