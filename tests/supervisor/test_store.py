import asyncio
import contextlib
import sqlite3

import pytest

from spark_agent.model.errors import AgentError
from spark_agent.store import incidents
from spark_agent.store.state import Store

INCIDENT = {"worker": "qwen", "cause": "hang", "evidence": [], "log_tail": ["a line"], "memory": []}


def test_incidents_are_bounded_and_listed_without_their_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "KEPT_INCIDENTS", 3)
    store = Store(str(tmp_path))
    for _ in range(5):
        store.add_incident(INCIDENT)
    listed = asyncio.run(store.read(lambda database: incidents.latest(database, "qwen", 10)))
    assert listed == [{"id": number, "worker": "qwen", "cause": "hang"} for number in (5, 4, 3)]
    assert Store(str(tmp_path)).add_incident(INCIDENT)["id"] == 6


def test_what_a_full_disk_refused_is_written_once_there_is_room(tmp_path):
    async def fill_and_free():
        store = Store(str(tmp_path))
        await store.read(lambda database: database.execute("PRAGMA max_page_count = 1").fetchall())
        store.put("worker/qwen", "life", "held" * 9000)
        await store.flush()
        problem = store.problem
        await store.read(lambda database: database.execute("PRAGMA max_page_count = 1000").fetchall())
        await store.flush()
        return problem, store.problem

    while_full, afterwards = asyncio.run(fill_and_free())
    assert "full" in while_full
    assert afterwards is None
    assert Store(str(tmp_path)).get("worker/qwen", "life") == "held" * 9000


def test_database_of_a_later_release_is_refused_untouched(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(AgentError, match="format 99"):
        Store(str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["state.db"]
