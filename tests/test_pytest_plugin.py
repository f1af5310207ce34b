import os
import subprocess
import sys
from xml.etree import ElementTree

TESTS = """import pytest, torch
def overwritten(alias):
    y = torch.ones(2, requires_grad=True).exp()
    alias(y).mul_(2)
    y.sum().backward()
def test_clean(): overwritten(torch.clone)
def test_silent(): overwritten(lambda y: y.data)
def test_raises(): overwritten(lambda y: y)
def test_expected():
    with pytest.raises(RuntimeError): overwritten(lambda y: y)
@pytest.mark.max_memory("1MiB")
def test_over():
    rows = [torch.ones(2**17)[:1] for _ in range(1)]
    for _ in range(3): rows.append(torch.ones(2**17)[:1])
@pytest.mark.max_memory("1MiB")
def test_under():
    for _ in range(4): torch.ones(2**17)
@pytest.mark.max_memory("1MiB")
def test_no_tensor(): pass
@pytest.mark.max_memory("a lot")
def test_bad_limit(): pass
"""


def failures(folder, source, *options):
    (folder / "test_mine.py").write_text(source)
    words = ["-p", "fusedlab.pytest_plugin", "--strict-markers", "--junitxml=out.xml", *options]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", *words], cwd=folder, env=environment)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return {case.get("name"): "".join(case.itertext()) for case in cases}


def test_explain_and_the_marker(tmp_path):
    said = failures(tmp_path, TESTS, "--explain")
    passed = {name for name, text in said.items() if not text}
    assert passed == {"test_clean", "test_expected", "test_under", "test_no_tensor"}
    assert "Silently wrong: mul_ on line 4" in said["test_silent"]
    assert "Version error: mul_ on line 4" in said["test_raises"]
    assert "It needs 2.0 MiB, over its limit of 1.0 MiB." in said["test_over"]
    assert "| rows " in said["test_over"]
    assert "max_memory takes one size" in said["test_bad_limit"]


def test_with_neither_it_imports_no_torch(tmp_path):
    source = "import sys\ndef test_light(): assert 'torch' not in sys.modules\n"
    assert failures(tmp_path, source) == {"test_light": ""}
