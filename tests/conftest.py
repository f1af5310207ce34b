import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.stand_in import device as stand_in

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read once, when the kernels are defined

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run tests that need about 10 GB")
    parser.addoption("--every-lesson", action="store_true", help="open them all in the browser")
    parser.addoption("--trainers", action="store_true", help="run lean in Trainer and Lightning")
    parser.addoption("--stand-in", action="store_true", help="run on the stand-in accelerator")


def pytest_sessionstart(session):
    if (config := session.config).getoption("--stand-in"):
        stand_in.register(config.cache.mkdir("stand_in"))


def pytest_collection_modifyitems(config, items):
    """The stand-in changes the whole process, so either all tests run on it or none does."""
    wanted = config.getoption("--stand-in")
    items[:] = [item for item in items if bool(item.get_closest_marker("stand_in")) == wanted]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if wanted and any(word in item.name for word in stand_in.LACKS):
            item.add_marker(pytest.mark.skip(reason="the stand-in cannot do this"))
        if item.get_closest_marker("huge") and not config.getoption("--huge"):
            item.add_marker(pytest.mark.skip(reason="needs --huge"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """A shell's background job, as CI may be, starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param(stand_in.NAME, marks=pytest.mark.stand_in),
    ]
)
def device(request):
    return request.param
