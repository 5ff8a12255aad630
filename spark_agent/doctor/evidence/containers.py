"""Docker's running and restarting containers."""

import json
import os
import time
from datetime import datetime
from typing import Any, NamedTuple

from spark_agent.doctor.evidence.processes import named
from spark_agent.doctor.machine import Answer, Machine, NeedsRoot, TooSlow, Unknown, evidence


class Container(NamedTuple):
    id: str
    name: str
    pid: int
    asks_for_gpu: bool
    restarts: int
    is_restarting: bool
    is_healthy: bool  # by a health check of its own
    age_s: float
    running_for_s: float


def docker(machine: Machine, *arguments: str) -> Answer:
    host = os.environ.get("DOCKER_HOST", "")
    host = host if host.startswith("unix://") else "unix:///var/run/docker.sock"
    return machine.run("docker", "--host", host, *arguments)


@evidence
def containers(machine: Machine) -> list[Container]:
    if not named(machine, "dockerd"):
        raise Unknown("Docker is not running")  # a request to its socket would start it
    listed = docker(machine, "ps", "--quiet")
    if "permission denied" in listed.errors.lower():
        raise NeedsRoot("Docker's containers")
    if listed.exit_code:
        raise Unknown("Docker refuses to list its containers; try docker ps")
    if listed.exit_code is None:
        raise TooSlow("Docker")
    if not (ids := listed.output.split()):
        return []
    try:  # if one has gone meanwhile, the others are still printed
        return [_container(fields) for fields in json.loads(docker(machine, "inspect", *ids).output)]
    except (ValueError, KeyError):
        raise TooSlow("Docker") from None


def _container(fields: dict[str, Any]) -> Container:
    state, host = fields["State"], fields["HostConfig"]
    return Container(
        id=fields["Id"],
        name=fields["Name"].lstrip("/"),
        pid=state["Pid"],
        asks_for_gpu=bool(host.get("DeviceRequests")) or host.get("Runtime") == "nvidia",
        restarts=fields["RestartCount"],
        is_restarting=state["Restarting"],
        is_healthy=(state.get("Health") or {}).get("Status") == "healthy",
        age_s=time.time() - datetime.fromisoformat(fields["Created"]).timestamp(),
        running_for_s=time.time() - datetime.fromisoformat(state["StartedAt"]).timestamp(),
    )
