"""`estimate` is a dry run: files stay as they are, and no fake tensor outlives it unnoticed."""

import asyncio
import functools
import gc
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fusedlab

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def net():
    return nn.Linear(4, 4)


def estimate_then(action, net):
    """`action` gets the output of a training step."""

    def step():
        (output := net(torch.ones(8, 4)).exp()).sum().backward()
        action(output)

    assert fusedlab.estimate(step).saved_bytes == 2 * 8 * 4 * 4


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def add_row(database):
    with database:
        database.execute("create table if not exists losses (step)")
        database.execute("insert into losses values (1)")


def add_row_to_file():
    with closing(sqlite3.connect("log.db")) as database:
        add_row(database)


def save_and_rename(output):
    torch.save(output, "run/new.pt")
    os.replace("run/new.pt", "run/last.pt")


def make_folders(output):
    Path("new/deep").mkdir(parents=True)
    Path("new/deep/note").write_text("hello")
    assert Path("new/deep/note").read_text() == "hello"


def save_on_a_thread(output):
    threading.Thread(target=torch.save, args=(output, "run/last.pt")).start()


CHANGES = {
    "torch.save": lambda output: torch.save(output, "run/last.pt"),
    "to a Path": lambda output: torch.save({"output": output}, Path("run/last.pt")),
    "save and rename": save_and_rename,
    "on a thread": save_on_a_thread,
    "NumPy": lambda output: np.save("run/array", np.ones(3)),
    "text": lambda output: Path("notes.txt").write_text("new"),
    "make folders": make_folders,
    "remove a file": lambda output: Path("run/last.pt").unlink(),
    "remove a folder": lambda output: shutil.rmtree("run"),
    "rename a folder": lambda output: os.rename("run", "old"),
    "copy": lambda output: shutil.copy("notes.txt", "run/last.pt"),
    "sqlite": lambda output: add_row_to_file(),
}


@pytest.fixture
def folder(tmp_path, monkeypatch, net):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    torch.save(net.state_dict(), "run/last.pt")
    Path("notes.txt").write_text("old")
    add_row_to_file()
    return tmp_path


@pytest.mark.parametrize("name", CHANGES)
def test_files_stay_as_they_were(name, net, folder):
    before = contents(folder)
    estimate_then(CHANGES[name], net)
    assert contents(folder) == before


def test_a_file_that_was_open_before_gets_only_the_programs_own_lines(net, folder):
    logger, handler = logging.Logger("training"), logging.FileHandler("train.log")
    logger.addHandler(handler)
    with closing(handler), open("notes.txt", "w") as file:
        file.write("before ")
        estimate_then(lambda _: (file.write("during "), logger.error("during")), net)
        file.write("after")
        logger.error("after")
    assert Path("notes.txt").read_text() == "before after"
    assert Path("train.log").read_text() == "after\n"


def test_a_file_that_the_function_leaves_open_takes_later_lines(net, folder):
    files = []
    estimate_then(lambda _: files.append(open("notes.txt", "a")), net)  # noqa: SIM115
    with files[0] as file:
        file.write(" and new")
    assert Path("notes.txt").read_text() == "old and new"


def test_a_database_that_was_open_before_gets_no_row(net, folder):
    with closing(sqlite3.connect("log.db")) as database:
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            estimate_then(lambda _: add_row(database), net)
        add_row(database)
        assert database.execute("select count(*) from losses").fetchone() == (2,)


def test_a_thread_pool_from_before_saves_no_fake_checkpoint(net, folder):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        before = contents(folder)
        estimate_then(lambda output: pool.submit(torch.save, output, "run/last.pt").result(), net)
    assert contents(folder) == before


def test_another_program_is_refused(net, folder):
    with pytest.raises(PermissionError, match="may not start a program"):
        estimate_then(lambda _: subprocess.run([sys.executable, "-c", "pass"]), net)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4)])
def test_a_cached_table_is_real_afterwards_and_other_caches_stay(cache, net):
    table, name = cache(lambda n: torch.arange(n).sin()), cache(lambda n: str(n))
    estimate_then(lambda _: (table(4), name(4)), net)
    assert torch.equal(table(4), torch.arange(4).sin())
    assert name.cache_info().currsize == 1


def test_a_cached_property_is_real_afterwards(net):
    class Tables:
        @functools.cached_property
        def ones(self):
            return torch.ones(2)

    tables = Tables()
    estimate_then(lambda _: tables.ones, net)
    assert tables.ones.tolist() == [1, 1]


OUTPUTS = ["earlier"]


def keep_output(module, inputs, output):
    OUTPUTS.append(output)


@pytest.mark.parametrize(
    "register",
    [
        lambda net: net.register_forward_hook(keep_output),
        lambda net: nn.modules.module.register_module_forward_hook(keep_output),
        lambda net: net.register_full_backward_pre_hook(lambda _, grads: OUTPUTS.append(grads)),
    ],
    ids=["a module's", "a global one", "in backward"],
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hooks_list_gets_no_fake(register, net):
    with register(net):
        estimate_then(lambda _: None, net)
    assert OUTPUTS == ["earlier"]


def test_a_fake_that_cannot_be_taken_back_warns_and_cannot_be_used(net):
    def remember():
        kept = yield
        while True:
            yield kept

    next(memory := remember())
    with pytest.warns(RuntimeWarning, match="stored a fake tensor") as caught:
        estimate_then(memory.send, net)
    assert caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="fake tensor"):
        net(next(memory))


def test_odd_objects_may_be_within_the_functions_reach(net):
    class Slotted:
        __slots__ = ("never_set",)

    with closing(asyncio.new_event_loop()) as loop:
        loader = DataLoader(TensorDataset(torch.ones(8, 4)), 8)
        odd = [TypeVar("T"), Future(), loop.create_future(), (n for n in [1]), Slotted(), loader]
        net.odd = [*odd, threading.Lock(), list[int], np.ones(2), gc]
        estimate_then(lambda _: len(odd), net)
