from pathlib import Path


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(Path(__file__).parent / "tests/lab/nbval.cfg")
