"""Opening the SQLite file: its schema, its migrations, and what happens when it is damaged."""

import contextlib
import os
import sqlite3
from pathlib import Path

from spark_agent.host.files import keep_aside
from spark_agent.model.errors import AgentError

# Entry N takes the format from version N to N + 1. Released entries never change.
MIGRATIONS = (
    """
    CREATE TABLE notes (topic TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (topic, key)) WITHOUT ROWID;
    CREATE TABLE incidents (id INTEGER PRIMARY KEY, worker TEXT, facts TEXT NOT NULL, details TEXT NOT NULL);
    """,
)


def database_path(state_folder: str) -> str:
    return f"{state_folder}/state.db"


def open_database(path: str) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds workers' logs
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        if (verdict := connection.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        migrate(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def migrate(connection: sqlite3.Connection, path: str) -> None:
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise AgentError(f"{path} is of format {version}, from a later release. Upgrade, or move it aside.")
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")


def set_aside(path: str) -> str:
    aside = keep_aside(path, "damaged") or ""
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{path}-journal", f"{aside}-journal")
    return aside


def open_to_read(state_folder: str) -> sqlite3.Connection:
    """For a command that finds no agent to ask."""
    return sqlite3.connect(f"{Path(database_path(state_folder)).as_uri()}?mode=ro", uri=True)
