import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_binders_environment_is_the_projects():
    assert (ROOT / "binder/environment.yml").read_text() == (ROOT / "environment.yml").read_text()


def test_repo2docker_uses_binders_files(tmp_path):
    shutil.copytree(ROOT / "binder", tmp_path / "binder")
    for name in ("environment.yml", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "repo2docker", "--no-build", "--user-id=1000"]
    dockerfile = subprocess.check_output([*command, "--user-name=jovyan", tmp_path], text=True)
    assert re.search(r'env update .*--file "binder/environment\.yml"', dockerfile)
    assert "RUN ./binder/postBuild" in dockerfile
    assert re.search(r"R2D_ENTRYPOINT.*binder/start", dockerfile)
    assert os.access(ROOT / "binder/postBuild", os.X_OK)


def test_binder_and_make_open_the_same_lesson():
    workspace = json.loads((ROOT / "binder/workspace.json").read_text())
    lesson = workspace["data"]["layout-restorer:data"]["main"]["current"].removeprefix("notebook:")
    assert (ROOT / lesson).exists()
    assert f"jupyter lab {lesson}" in (ROOT / "Makefile").read_text()
