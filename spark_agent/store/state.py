"""The agent's memory across reboots.

Notes are read from RAM, and all disk work is done by one thread, so a stalled or full disk delays no restart.
"""

import asyncio
import json
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from spark_agent.store import incidents
from spark_agent.store.database import database_path, migrate, open_database, set_aside
from spark_agent.store.incidents import Incident

log = structlog.get_logger()
T = TypeVar("T")
_MOST_UNSAVED_INCIDENTS = 100


class Store:
    def __init__(self, state_folder: str) -> None:
        self.problem: str | None = None
        self._path = database_path(state_folder)
        self._connection = self._open()
        rows = self._connection.execute("SELECT topic, key, value FROM notes")
        self._notes: dict[tuple[str, str], str] = {(topic, key): value for topic, key, value in rows}
        self._last_id: int = self._connection.execute("SELECT max(id) FROM incidents").fetchone()[0] or 0
        self._thread = ThreadPoolExecutor(1, "store")
        # The thread's own. What a full disk refuses stays here, and goes with the next write.
        self._unsaved_notes: dict[tuple[str, str], str | None] = {}
        self._unsaved_incidents: list[Incident] = []

    def _open(self) -> sqlite3.Connection:
        try:
            return open_database(self._path)
        except (OSError, sqlite3.OperationalError) as error:
            log.error(f"{self._path} cannot be opened ({error}); nothing will be saved", kind="store")
            self.problem = f"{self._path} cannot be opened ({error}); mend the disk, then restart the agent"
            connection = sqlite3.connect(":memory:", check_same_thread=False)
            migrate(connection, self._path)
            self._path = ""
            return connection
        except sqlite3.DatabaseError as error:
            aside = set_aside(self._path)
            log.error(
                f"{self._path} is damaged ({error}). It is kept as {aside}; a new one begins", kind="store"
            )
            return open_database(self._path)

    def get(self, topic: str, key: str) -> Any:
        return json.loads(self._notes.get((topic, key), "null"))

    def put(self, topic: str, key: str, value: Any) -> None:
        """None deletes the note."""
        text = None if value is None else json.dumps(value)
        if self._notes.get((topic, key)) == text:
            return
        if text is None:
            del self._notes[topic, key]
        else:
            self._notes[topic, key] = text
        self._thread.submit(self._save, {(topic, key): text}, [])

    def keys(self, topic: str) -> list[str]:
        return [key for its_topic, key in self._notes if its_topic == topic]

    def forget(self, topic: str) -> None:
        for key in self.keys(topic):
            self.put(topic, key, None)

    def add_incident(self, incident: Incident) -> Incident:
        self._last_id += 1
        incident = {"id": self._last_id, **incident}
        self._thread.submit(self._save, {}, [incident])
        return incident

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(query, self._connection))

    async def flush(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._save, {}, []))

    def _save(self, notes: dict[tuple[str, str], str | None], new_incidents: list[Incident]) -> None:
        self._unsaved_notes |= notes
        self._unsaved_incidents = (self._unsaved_incidents + new_incidents)[-_MOST_UNSAVED_INCIDENTS:]
        try:
            with self._connection as connection:
                for place, text in self._unsaved_notes.items():
                    if text is None:
                        connection.execute("DELETE FROM notes WHERE topic = ? AND key = ?", place)
                    else:
                        connection.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", (*place, text))
                for incident in self._unsaved_incidents:
                    incidents.insert(connection, incident)
        except sqlite3.Error as error:
            if not self.problem:
                self.problem = f"{self._path} cannot be written ({error}); holds and incidents await the disk"
                log.error(self.problem, kind="store")
            return
        self._unsaved_notes, self._unsaved_incidents = {}, []
        if self._path:
            self.problem = None


@dataclass(frozen=True)
class Topic:
    """One topic's notes."""

    store: Store
    name: str

    def get(self, key: str) -> Any:
        return self.store.get(self.name, key)

    def put(self, key: str, value: Any) -> None:
        self.store.put(self.name, key, value)
