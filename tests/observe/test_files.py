"""Under an overlay, a program sees what it sees on a real disk, and the disk stays as it was."""

import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from fusedlab.observe.files import Overlay


def append():
    with open("notes.txt", "a") as file:
        file.write(" and new")


def replace_folder():
    shutil.rmtree("run")
    os.makedirs("run/deep")
    Path("run/deep/new.txt").write_text("new")


PROGRAMS = {
    "append": append,
    "overwrite": lambda: Path("notes.txt").write_text("new"),
    "truncate": lambda: os.truncate("notes.txt", 1),
    "remove": lambda: os.remove("notes.txt"),
    "move": lambda: os.replace("notes.txt", "run/log.txt"),
    "copy": lambda: shutil.copy("run/log.txt", "notes.txt"),
    "replace a folder": replace_folder,
    "torch.save": lambda: torch.save(1, "notes.txt"),
}


def view():
    paths = map(Path, ["notes.txt", "run/log.txt", "run/deep/new.txt"])
    return [path.read_bytes() if path.exists() else None for path in paths]


def disk(folder):
    (folder / "run").mkdir(parents=True)
    (folder / "notes.txt").write_text("old")
    (folder / "run/log.txt").write_text("log")
    return chdir(folder)


def overlay(folder, **options):
    options = {"free": [], "may_start_programs": False} | options
    return Overlay(str(folder / "copies"), **options).installed()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_sees_its_changes_and_the_disk_does_not(name, tmp_path):
    with disk(tmp_path / "real"):
        before = view()
        PROGRAMS[name]()
        after = view()
    with disk(tmp_path / "covered"):
        with overlay(tmp_path):
            PROGRAMS[name]()
            assert view() == after != before
        assert view() == before


def test_a_write_through_a_link_does_not_reach_the_disk(tmp_path):
    with disk(tmp_path / "work"):
        Path("link.txt").symlink_to("notes.txt")
        with overlay(tmp_path):
            Path("link.txt").write_text("new")
            assert Path("link.txt").read_text() == "new"
        assert Path("link.txt").read_text() == "old"


@pytest.mark.parametrize("exception", ["a free folder", "other code"])
def test_a_free_folder_and_other_code_are_not_redirected(exception, tmp_path):
    options = {"free": ["."]} if exception == "a free folder" else {"applies": lambda: False}
    with disk(tmp_path / "work"):
        with overlay(tmp_path, **options):
            append()
        assert Path("notes.txt").read_text() == "old and new"


def test_starting_a_program_can_be_refused(tmp_path):
    with overlay(tmp_path), pytest.raises(PermissionError):
        subprocess.run([sys.executable, "-c", "pass"])
