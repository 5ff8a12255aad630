"""Guests for the system tests. The package is built and installed once, and tests get copies."""

import contextlib
import subprocess

import pytest

from tests.lab import prepared
from tests.lab.guest import Guest, LabError
from tests.system.owner import Owner

_TEST_DEADLINE_S = 1200


def pytest_collection_modifyitems(items):
    """Emulation is slow, and the first test also waits for the lab's image."""
    for item in items:
        if "tests/system/" in item.nodeid and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(_TEST_DEADLINE_S))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows the end of the agent's journal, from each guest that the test used."""
    report = yield
    for guest in item.funcargs.values() if report.failed else ():
        if isinstance(guest, Guest) and guest.pid:
            with contextlib.suppress(LabError, subprocess.TimeoutExpired):
                journal = guest.run("journalctl -u 'spark-*' -n 80 -o short-monotonic", timeout_s=60)
                report.sections.append((f"journal of {guest.name}", journal))
    return report


@pytest.fixture(scope="session")
def installed():
    """The saved guest, which does not run. `installed.copy()` gives one that does."""
    return prepared.installed()


@pytest.fixture
def guest(installed):
    """A running guest for this test alone, with both units active and no worker."""
    with installed.copy("test") as guest:
        yield guest


@pytest.fixture(scope="module")
def shared_guest(installed):
    """The same, for all the tests of a file."""
    with installed.copy("test") as guest:
        yield guest


@pytest.fixture(scope="module")
def owner(shared_guest):
    return Owner(shared_guest)
