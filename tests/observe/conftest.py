import pytest

from tests.observe.receiver import Receiver


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def receiver():
    """Not listening yet."""
    receiver = Receiver()
    yield receiver
    receiver.down()
