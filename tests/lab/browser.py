"""A JupyterLab of our own on loopback, and a Chromium page on one of its notebooks."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from fusedlab.cli.lessons import with_line_numbers

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
IDLE = """() => {
    const session = window.jupyterapp?.shell.currentWidget?.sessionContext?.session;
    return session?.kernel?.status === 'idle' && session.kernel.connectionStatus === 'connected';
}"""


@contextlib.contextmanager
def jupyterlab(home: Path, notebooks: Path):
    """Serve copies of the notebooks. Yields the server's address and token."""
    shutil.copytree(notebooks, home / "notebooks")
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none", "kernelShutdown": True},
    }
    for name, values in settings.items():
        path = home / "settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTER_CONFIG_DIR": "config",
    }
    env = with_line_numbers() | {name: str(home / folder) for name, folder in folders.items()}
    env["JUPYTER_TOKEN"] = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=home / "notebooks", env=env, stderr=log)
    try:
        while not (found := [p for p in home.glob("runtime/jpserver-*.json") if p.stat().st_size]):
            assert server.poll() is None, (home / "server.log").read_text()
            time.sleep(0.2)
        yield json.loads(found[0].read_text())["url"], env["JUPYTER_TOKEN"]
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def lesson_after_run_all(server, name: str):
    url, token = server
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # the sandbox refuses root
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=FLAGS, chromium_sandbox=not is_root
        )
        page = browser.new_page(viewport={"width": 1000, "height": 1400})
        page.set_default_timeout(120_000)
        page.goto(f"{url}lab/tree/{name}?token={token}&reset")
        page.wait_for_function(IDLE)
        command(page, "notebook:run-all-cells")
        page.wait_for_function(IDLE)
        try:
            yield page
        finally:
            page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")


def command(page, name, **arguments):
    script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
    page.evaluate(script, [name, arguments])
