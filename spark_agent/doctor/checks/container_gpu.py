"""Containers that a systemd reload cuts off from the GPU.

NVIDIA's hook opens the devices to a container without telling systemd, which puts its own rules back at each
reload. What is open stays open, so the model serves on and only a new process fails.
"""

import os
import re
import shlex

from spark_agent.doctor.check import Finding, failure, passed, some, warning
from spark_agent.doctor.evidence.containers import Container, containers, docker
from spark_agent.doctor.machine import Machine, TooSlow, Unknown

_PREVENT = (
    "To prevent it, run the container as a worker, or give it --device nvidia.com/gpu=all in place of --gpus."
)


def container_gpu(machine: Machine) -> Finding:
    if not (device := next(iter(machine.glob("/dev/nvidiactl") + machine.glob("/dev/nvidia[0-9]")), None)):
        raise Unknown("no NVIDIA driver is loaded")
    users = [
        container
        for container in containers(machine)
        if container.pid and (container.asks_for_gpu or machine.glob(f"/proc/{container.pid}/root{device}"))
    ]
    if not users:
        raise Unknown("no container has the GPU")
    at_risk = [container for container in users if not _systemd_allows(machine, container, device)]
    if cut_off := [container.name for container in at_risk if _is_refused(machine, container, device)]:
        return failure(
            f"a systemd reload has cut {some(cut_off)} off from the GPU: opening {device} inside is not "
            "permitted, so new processes there say 'Failed to initialize NVML: Unknown Error'",
            f"When it is idle: docker restart {shlex.join(cut_off)}. {_PREVENT}",
        )
    if at_risk:
        return warning(
            f"the next systemd reload will cut {some([c.name for c in at_risk])} off from the GPU",
            f"Meanwhile avoid systemctl daemon-reload, systemctl enable and package upgrades. {_PREVENT}",
        )
    return passed(f"a systemd reload cannot hurt {some([container.name for container in users])}")


def _systemd_allows(machine: Machine, container: Container, device: str) -> bool:
    scope = f"docker-{container.id}.scope"
    if scope not in machine.read(f"/proc/{container.pid}/cgroup"):
        return True  # systemd does not manage its cgroup
    answer = machine.run("systemctl", "show", "--property=DevicePolicy,DeviceAllow", scope)
    if answer.exit_code != 0:
        raise TooSlow("systemd")
    number = os.stat(machine.root + device).st_rdev
    major, minor = os.major(number), os.minor(number)
    rule = rf"^DeviceAllow=(/dev/char/{major}:{minor}|{device}|char-({major}|\*|nvidia\S*)) rw"
    return answer.output.strip() == "DevicePolicy=auto" or bool(re.search(rule, answer.output, re.MULTILINE))


def _is_refused(machine: Machine, container: Container, device: str) -> bool:
    """The cgroup refuses before the driver is asked, so a fault of the host's driver reads otherwise."""
    answer = docker(machine, "exec", container.id, "sh", "-c", f"true < {device}")
    return device in answer.errors and "Operation not permitted" in answer.errors
