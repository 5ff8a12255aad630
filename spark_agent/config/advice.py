"""Warnings about worker files that are valid, but will not do what the owner wants."""

import os
from collections.abc import Iterator, Sequence

from spark_agent import engines
from spark_agent.config.load import WorkerFile, secrets_path, worker_path
from spark_agent.host.paths import Paths
from spark_agent.report.redact import secrets_in


def warnings(paths: Paths, files: Sequence[WorkerFile]) -> Iterator[str]:
    holders: dict[tuple[str, int], str] = {}
    for file in files:
        worker, path, secrets = file.worker, worker_path(paths, file.name), secrets_path(paths, file.name)
        if worker.port and (first := holders.setdefault((worker.host, worker.port), file.name)) != file.name:
            yield f"{path}: port: {worker.port} is {first}'s too, so only one can run; change one"
        if secrets_in(worker.command, {}):
            variable = engines.ENGINES[worker.engine].key_variable
            as_what = f" as {variable}" if variable else ""
            yield f"{path}: command: any user can read its key with ps; move the key to {secrets}{as_what}"
        if secrets_in((), worker.env):
            yield f"{path}: env: it seems to hold a secret; move that to {secrets}, mode 0600"
        if file.secrets and os.path.exists(secrets) and os.stat(secrets).st_mode & 0o077:
            yield f"{secrets}: other users can read it; run: chmod 600 {secrets}"
