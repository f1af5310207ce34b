"""Run a `fusedlab` command in a process of its own."""

import os
import subprocess
import sys
import tempfile
import traceback

import torch

from fusedlab.cli import main
from tests.forks import a_fork_can_run_backward, fork


def command(folder, *arguments, afresh=False, name="explain"):
    """A fork saves importing torch. Only a new interpreter ends as Python does, with atexit."""
    words = [name, *map(str, arguments)]
    if afresh or not a_fork_can_run_backward():
        line = [sys.executable, "-m", "fusedlab", *words]
        text = {"encoding": "utf-8", "errors": "surrogateescape"}
        done = subprocess.run(line, cwd=folder, capture_output=True)
        done.stdout, done.stderr = done.stdout.decode(**text), done.stderr.decode(**text)
        return done
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        if (child := fork()) == 0:
            _run(folder, words, out, err)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0), err.seek(0)
        texts = (file.read().decode(errors="surrogateescape") for file in (out, err))
        return subprocess.CompletedProcess(words, status, *texts)


def _run(folder, words, *files):
    status = 99
    try:
        os.chdir(folder)
        torch.set_num_threads(1)
        sys.stdout, sys.stderr = (os.fdopen(each.fileno(), "w", 1, "utf-8") for each in files)
        status = main(words)
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
