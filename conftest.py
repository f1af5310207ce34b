from pathlib import Path


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(Path(__file__).parent / "tests/lab/nbval.cfg")


def pytest_collectstart(collector):
    """A picture is stored without its HTML. In these lessons, other HTML only repeats the text."""
    if collector.name.endswith(("10_build_autograd.ipynb", "12_puzzles.ipynb")):
        collector.skip_compare += ("text/html",)
