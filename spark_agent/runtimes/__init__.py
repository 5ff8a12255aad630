"""The ways to run a worker, one file each."""

import os

from spark_agent.config.worker import Worker
from spark_agent.host import systemd
from spark_agent.host.paths import Paths
from spark_agent.runtimes.base import Runtime
from spark_agent.runtimes.docker import DockerRuntime
from spark_agent.runtimes.process import ProcessRuntime
from spark_agent.runtimes.systemd import SystemdRuntime


class Runtimes:
    def __init__(self, paths: Paths) -> None:
        may_use_systemd = not paths.confined and os.geteuid() == 0 and systemd.is_running()
        self.docker = DockerRuntime(paths)
        self.on_host: Runtime = SystemdRuntime(paths) if may_use_systemd else ProcessRuntime(paths)

    def of(self, worker: Worker) -> Runtime:
        return self.docker if worker.image else self.on_host
