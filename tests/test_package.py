"""The package as users get it: a wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest

from fusedlab.cli import main
from tests.lab.course import FOLDER, LESSONS

LAB_EXTRA = ["ipywidgets", "matplotlib", "jupyterlab", "sklearn", "IPython", "PIL"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=FOLDER.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def without_the_lab_extra(code, installed, folder):
    hide = f"import sys; sys.modules.update(dict.fromkeys({LAB_EXTRA}))\n"
    check = f"import fusedlab; assert fusedlab.__file__.startswith({str(installed)!r})\n"
    return subprocess.run(
        [sys.executable, "-c", hide + check + code],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )


def test_the_ops_and_commands_need_no_extra(installed, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, fusedlab\n"
        "x = torch.ones(9, requires_grad=True)\n"
        "fusedlab.functional.relu_dropout(x + 0, inplace=True).sum().backward()\n"
        "x.exp().add_(1).sum().backward()\n"
    )
    code = """from fusedlab.cli import main
import torch
assert "<b>" in fusedlab.measure(torch.ones, 9)._repr_html_()
main(["lessons", "course"])
main(["assignment", "homework"])
sys.exit(main(["explain", "--html", "page.html", "train.py"]))"""
    result = without_the_lab_extra(code, installed, tmp_path)
    assert (result.returncode, "Version error: add_ on line 4" in result.stderr) == (1, True)
    assert sorted(path.name for path in (tmp_path / "course").iterdir()) == LESSONS
    assert not [
        path for path in (tmp_path / "course").iterdir() if b"SOLUTION" in path.read_bytes()
    ]
    assert b"SOLUTION" in (tmp_path / "homework/source/puzzles/puzzles.ipynb").read_bytes()
    assert (installed / "fusedlab/py.typed").exists()


@pytest.mark.parametrize(
    "code", ["from fusedlab import lab", "from fusedlab.cli import main; main(['lab'])"]
)
def test_a_missing_extra_gets_a_remedy(installed, tmp_path, code):
    result = without_the_lab_extra(code, installed, tmp_path)
    assert result.stderr.splitlines()[-1].endswith('pip install "fusedlab[lab]"')
    assert not list(tmp_path.iterdir())


def test_importing_loads_nothing_heavy():
    heavy = {*LAB_EXTRA, "numba", "triton", "torch._dynamo"}
    code = f"import sys, fusedlab; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_lessons_never_overwrites_a_learners_work(tmp_path, capsys):
    folder = tmp_path / "my course" / "é"
    main(["lessons", str(folder)])
    (folder / LESSONS[0]).write_text("my notes")
    (folder / LESSONS[1]).unlink()
    main(["lessons", str(folder)])
    assert (folder / LESSONS[0]).read_text() == "my notes"
    assert (folder / LESSONS[1]).read_bytes() == (FOLDER / LESSONS[1]).read_bytes()
    assert f"1 copied, {len(LESSONS) - 1} already there" in capsys.readouterr().out


def test_lessons_refuses_a_file_for_a_folder(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(["lessons", str(tmp_path / "file")])
    assert "it is not a folder" in capsys.readouterr().err


def test_lab_copies_the_lessons_and_starts_jupyterlab(tmp_path, capfd):
    assert main(["lab", str(tmp_path), "--version"]) == 0
    assert (tmp_path / LESSONS[0]).exists()
    assert capfd.readouterr().out.splitlines().count(version("jupyterlab")) == 1
