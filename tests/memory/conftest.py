import gc

import pytest


@pytest.fixture(scope="module")
def small_heap():
    """Each run looks through Python's objects, and a test session has a million."""
    gc.freeze()
    yield
    gc.unfreeze()
