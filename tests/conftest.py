"""Triton either interprets or compiles for the life of a process, so `make test` runs pytest twice.

With TRITON_INTERPRET=1, only the tests that take a `target` run, on the interpreter.
"""

import pytest
import torch

from .targets import INTERPRETED, TARGETS


@pytest.fixture(autouse=True)
def seeded():
    """A buffer without a seed takes one from torch, so a failure repeats in any order of tests."""
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    if not request.param.slow:
        yield request.param
        return
    from .sanitizer import Sanitizer

    with Sanitizer(request.param.backwards):
        yield request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much work for Triton's interpreter")
    config.addinivalue_line("markers", "deferred: about errors that only a device can see")
    config.addinivalue_line("markers", "interpreter: runs under Triton's interpreter only")


def _applies(item):
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    if target is None:
        return bool(item.get_closest_marker("interpreter")) == INTERPRETED
    if item.get_closest_marker("deferred") and not target.deferred:
        return False
    return not (target.slow and item.get_closest_marker("large"))


def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)
