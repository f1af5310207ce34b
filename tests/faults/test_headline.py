import runpy

import torch
from IPython.core.interactiveshell import InteractiveShell

import fusedlab

LIBRARY = """def block(x):
    out = x.relu()
    out += x
    return out
"""


def test_a_fault_in_an_installed_package_is_blamed_on_its_line(tmp_path):
    file = tmp_path / "site-packages" / "nets" / "blocks.py"
    file.parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    block = runpy.run_path(str(file))["block"]

    def step():
        loss = 0
        loss += block(torch.ones(2, requires_grad=True)).sum()
        loss.backward()

    report = fusedlab.explain(step)
    assert report.verdict == (
        "Version error: += on line 3 of nets/blocks.py overwrote what ReluBackward0 saved on "
        "line 2 (version 1, expected 0)."
    )
    assert "`out = out + x`" in report.findings[0].fix
    assert report.findings[0].written_at.file == __file__
    text = str(report)
    assert text.index("nets/blocks.py:2") < text.index("loss += block")


def test_a_second_cell_is_named_too():
    shell = InteractiveShell.instance()
    source = "import torch\ndef forward():\n    return torch.ones(2, requires_grad=True).exp()"
    first = shell.run_cell(source, store_history=True).execution_count
    source = "import fusedlab\nfusedlab.explain(lambda: forward().mul_(2).sum().backward())"
    second = shell.run_cell(source, store_history=True)
    assert second.result.verdict.startswith(
        f"Version error: mul_ on line 2 of cell [{second.execution_count}] overwrote what "
        f"ExpBackward0 saved on line 3 of cell [{first}] ("
    )


def test_the_step_is_the_one_in_which_the_fault_first_came():
    class Wrapping(torch.optim.SGD):
        def step(self):
            inner.step()

    weight = torch.ones(2, requires_grad=True)
    inner, optimizer = torch.optim.SGD([weight]), Wrapping([weight])

    def train(first_bad):
        for step in range(1, 6):
            y = weight.exp()
            y.data.mul_(1 + (step >= first_bad))
            y.sum().backward()
            optimizer.step()

    assert fusedlab.explain(train, 3).verdict.endswith("nothing was raised, after step 2.")
    assert fusedlab.explain(train, 1).verdict.endswith("nothing was raised.")
