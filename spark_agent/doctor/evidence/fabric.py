"""The RoCE links, and what NCCL is told about them."""

from pathlib import Path

from spark_agent.doctor.evidence import configuration
from spark_agent.doctor.evidence.processes import environment_of, named
from spark_agent.doctor.machine import Machine, Unknown, evidence
from spark_agent.model.fabric import Link

INFINIBAND = "/sys/class/infiniband"


@evidence
def roce_links(machine: Machine) -> list[Link]:
    if not machine.glob(f"{INFINIBAND}/*"):
        raise Unknown("there is no RDMA device")
    from spark_agent.host.fabric import read_links  # pyroute2 takes a while to import

    return [link for link in read_links(Path(machine.root + INFINIBAND)) if link.rdma_device]


def cabled_links(machine: Machine) -> list[Link]:
    if not (links := [link for link in roce_links(machine) if link.up]):
        raise Unknown("no ConnectX link is up")
    return links


@evidence
def nccl_settings(machine: Machine) -> dict[str, dict[str, str]]:
    """NCCL's variables, by who sets them."""
    found = {f"worker {name}": worker.env for name, worker in configuration.workers(machine).items()}
    lines = (line.partition("=") for line in machine.read("/etc/nccl.conf").splitlines())
    found["/etc/nccl.conf"] = {name.strip(): value.strip() for name, equals, value in lines if equals}
    for process in named(machine, "vllm", "python", "sglang", "raylet", "trtllm"):
        found[f"{process.name} (pid {process.pid})"] = environment_of(machine, process.pid)
    return {
        who: {name: value for name, value in environment.items() if name.startswith("NCCL_IB_")}
        for who, environment in found.items()
        if environment.get("NCCL_IB_DISABLE") != "1"
    }


def is_chosen(link: Link, settings: dict[str, str]) -> bool:
    """NCCL_IB_HCA lists prefixes; `^` turns the list round, and `=` asks for whole names."""
    if not (given := settings.get("NCCL_IB_HCA")):
        return True
    names, device = [name.partition(":")[0] for name in given.lstrip("^=").split(",")], link.rdma_device or ""
    is_listed = device in names if "=" in given[:2] else device.startswith(tuple(filter(None, names)))
    return is_listed != given.startswith("^")
