import asyncio

import pytest

from spark_agent.supervisor.health.serving import Serving
from tests.engines.rig import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Makes rigs. The test takes each look itself, through pass_time."""
    monkeypatch.setattr(Serving, "watch", lambda self: asyncio.Event().wait())
    made = []

    def make(*arguments, **keywords):
        made.append(Rig(tmp_path, *arguments, **keywords))
        return made[-1]

    yield make
    for one in made:
        one.close()
