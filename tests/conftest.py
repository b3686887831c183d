import contextlib
import gc
import signal

import pytest
from hypothesis import settings

from tests.harness.brokers import new_broker
from tests.harness.receiver import receiver
from tests.harness.stack import Stack

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


_LONGEST = ("test_api_fuzz", "test_guides", "test_chaos", "test_stored_formats", "test_two_runners")


def pytest_collection_modifyitems(items):
    """The longest files start first and the quick ones last, so that all workers end together."""
    items.sort(key=lambda one: (one.path.stem not in _LONGEST, "end_to_end" not in one.path.parts))


@pytest.fixture(scope="module", autouse=True)
def _collect_garbage():
    """An unclosed socket then fails the file that left it, and not whichever test runs later."""
    yield
    gc.collect()


def _projects(folders):
    with contextlib.ExitStack() as cleanup:

        def project(toml="", env=None):
            stack = Stack(folders.mktemp("project"), toml, env)
            cleanup.callback(lambda: print(stack.output()))
            cleanup.callback(stack.close)
            return stack

        yield project


@pytest.fixture
def project(tmp_path_factory):
    """Makes project folders, and kills what was started in them."""
    yield from _projects(tmp_path_factory)


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    yield from _projects(tmp_path_factory)


@pytest.fixture(scope="module")
def partner():
    """Serves a file's `http` steps, and keeps their requests."""
    with receiver() as server:
        yield server


@pytest.fixture
def broker(tmp_path):
    with contextlib.closing(new_broker(tmp_path / "broker")) as started:
        yield started
