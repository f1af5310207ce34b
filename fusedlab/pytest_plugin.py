"""`pytest --explain`, and the marker `max_memory`. With neither, this imports no torch."""

import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("fusedlab").addoption(
        "--explain",
        action="store_true",
        dest="fusedlab_explain",
        help="fail on a silently wrong gradient, and name the lines behind a version error",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "max_memory(limit): fail if the test's tensors need more, such as '512MiB'"
    )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    with ExitStack() as stack:
        if item.config.getoption("fusedlab_explain"):
            stack.enter_context(_explaining(sys._getframe()))
        if marker := item.get_closest_marker("max_memory"):
            stack.enter_context(_within_limit(marker, sys._getframe()))
        return (yield)


@contextmanager
def _explaining(root: FrameType) -> Iterator[None]:
    """A test may expect the version error, so only a silent fault fails one that has passed."""
    from fusedlab.faults.data import FindingKind
    from fusedlab.faults.display.text import finding_text
    from fusedlab.faults.explain import SHOWN, Explanation, recording

    __tracebackhide__ = True
    report = Explanation()
    try:
        with recording(report, root):
            yield
    except Exception as error:
        for finding in report.findings[:SHOWN]:
            error.add_note(f"\n{finding_text(finding)}")
        raise
    if silent := [finding for finding in report.findings if finding.kind is FindingKind.SILENT]:
        pytest.fail("\n\n".join(map(finding_text, silent[:SHOWN])), pytrace=False)


@contextmanager
def _within_limit(marker: pytest.Mark, root: FrameType) -> Iterator[None]:
    from fusedlab.draw.tables import bytes_in
    from fusedlab.memory.limit import checking_limit

    __tracebackhide__ = True
    try:
        (given,) = (*marker.args, *marker.kwargs.values())
        limit = bytes_in(given)
    except (TypeError, ValueError):
        message = f"max_memory takes one size, such as '512MiB', but got {marker.args}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    with checking_limit(limit, root) as problems:
        yield
    if problems:
        pytest.fail(problems[0], pytrace=False)
