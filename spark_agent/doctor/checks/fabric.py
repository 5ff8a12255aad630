"""The ConnectX-7 links between Sparks."""

import contextlib
import ipaddress
import json
import re
from collections.abc import Iterator
from pathlib import Path

from spark_agent.config.peers import load_peers
from spark_agent.doctor.check import Finding, failure, passed, warning
from spark_agent.doctor.evidence import configuration
from spark_agent.doctor.evidence.fabric import INFINIBAND, cabled_links, is_chosen, nccl_settings, roce_links
from spark_agent.doctor.evidence.kernel import kernel_log, when
from spark_agent.doctor.machine import Machine, Unknown, if_known
from spark_agent.model.errors import BadInput
from spark_agent.model.fabric import Link

_CONNECTX_7 = "15b3:1021"
# Each half of the card has a PCI domain to itself.
_AER = re.compile(r" (000[02]):\S+ AER: .*?(\(Fatal\)|recovery failed|recovery successful)")
_JUMBO_PAYLOAD_BYTES = 8972
_SAME_MTU = "Set one MTU on every node in a file under /etc/netplan; what nmcli sets is lost at a reboot."


def _ports(machine: Machine) -> list[list[Link]]:
    """The two interfaces of each cabled port: enp1s0f1np1 and enP2p1s0f1np1."""
    ports: dict[str, list[Link]] = {}
    for link in roce_links(machine):
        ports.setdefault(link.interface.rpartition("s0")[2], []).append(link)
    return [twins for twins in ports.values() if any(link.up and link.address for link in twins)]


def mtu(machine: Machine) -> Finding:
    links = [link for link in cabled_links(machine) if link.address]
    if not links:
        raise Unknown("no ConnectX link has an address")
    for port in _ports(machine):
        if len({link.mtu for link in port if link in links}) > 1:
            mtus = ", ".join(f"{link.interface} {link.mtu}" for link in port)
            return failure(f"one port's two interfaces differ in MTU: {mtus}", _SAME_MTU)
    here = f"MTU {', '.join(sorted({str(link.mtu) for link in links}))}"
    compared = False
    for link, address in _neighbours(machine, links):
        # Whichever end has the larger MTU sends a frame that the other drops.
        if _answers_ping(machine, link, address, _JUMBO_PAYLOAD_BYTES):
            compared = True
        elif _answers_ping(machine, link, address, 56):
            return failure(
                f"{address} answers a small ping on {link.interface}, but not a large one: "
                f"its MTU is not the {link.mtu} that it is here",
                _SAME_MTU,
            )
    if compared:
        return passed(f"{here}, at both ends")
    for peer, far in _peer_links(machine):
        for link in links:
            if _subnet(far) == _subnet(link) and far.mtu != link.mtu:
                detail = f"{link.interface} has MTU {link.mtu}, but {peer} had {far.mtu} at the last start"
                return failure(detail, _SAME_MTU)
    return passed(f"{here} here, and no peer is known to differ")


def _subnet(link: Link) -> ipaddress.IPv4Network | None:
    return ipaddress.IPv4Interface(link.address).network if link.address else None


def _peer_links(machine: Machine) -> Iterator[tuple[str, Link]]:
    """As the supervisor last saw them."""
    for path in Path(machine.paths.state, "peer-links").glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            for far in json.loads(path.read_text())["links"]:
                yield path.stem, Link(far["interface"], far["up"], far["mtu"], far["address"])


def _neighbours(machine: Machine, links: list[Link]) -> list[tuple[Link, str]]:
    """One on each link. Nothing is sent unless the owner has added a peer."""
    try:
        if not load_peers(machine.paths):
            return []
    except (BadInput, OSError):
        return []
    rows = [line.split() for line in machine.read("/proc/net/arp").splitlines()[1:]]
    known = {interface: address for address, _, flags, *_, interface in rows if flags != "0x0"}
    return [(link, known[link.interface]) for link in links if link.interface in known]


def _answers_ping(machine: Machine, link: Link, address: str, payload_bytes: int) -> bool:
    options = "-n", "-c1", "-W0.4", "-Mdont", f"-s{payload_bytes}", f"-I{link.interface}"
    answer = machine.run("ping", *options, address)
    if answer.exit_code not in (0, 1):
        raise Unknown(f"the peer cannot be pinged: {answer.errors.strip() or 'no time was left'}")
    return answer.exit_code == 0


def gid_index(machine: Machine) -> Finding:
    links = [link for link in cabled_links(machine) if link.address]
    pinned = {who: given for who, given in nccl_settings(machine).items() if "NCCL_IB_GID_INDEX" in given}
    for who, given in pinned.items():
        index = given["NCCL_IB_GID_INDEX"] or "0"
        for link in links if index.isdecimal() else ():  # -1 leaves the choice to NCCL
            gid = machine.read(f"{INFINIBAND}/{link.rdma_device}/ports/1/gids/{int(index)}")
            if is_chosen(link, given) and (not gid.strip("0:") or gid.startswith("fe80")):
                state = "link-local" if gid.startswith("fe80") else "empty"
                valid = f"; its address is at {link.gid_indexes[0]} now" if link.gid_indexes else ""
                return failure(
                    f"{who} pins NCCL_IB_GID_INDEX to {index}, which is {state} on {link.rdma_device}{valid}",
                    "Remove the variable, as the index moves. An empty value means 0.",
                )
    return passed("the pinned GID index is valid for now" if pinned else "nothing seen pins the GID index")


def twins(machine: Machine) -> Finding:
    machine.require_spark()
    if not (ports := _ports(machine)):
        raise Unknown("no ConnectX link is up and has an address")
    own_subnets = "Give each of the port's two interfaces an address, in a subnet of its own, in netplan."
    for port in ports:
        if len(port) == 1:
            return warning(f"{port[0].interface} has lost its twin", "Power the box off, and on again.")
        for link in port:
            if not link.up or not link.address:
                state = "has no IPv4 address" if link.up else "is down"
                return warning(f"{link.interface} {state}, which halves its port's speed", own_subnets)
        subnets = {_subnet(link) for link in port}
        if len(subnets) == 1:
            names = " and ".join(link.interface for link in port)
            return warning(f"{names} share {subnets.pop()}, so one of them goes unused", own_subnets)
        for who, given in nccl_settings(machine).items():
            if len(left_out := [link for link in port if not is_chosen(link, given)]) == 1:
                return warning(
                    f"{who} leaves {left_out[0].rdma_device} out of NCCL_IB_HCA, which halves the speed",
                    f"List both: NCCL_IB_HCA={','.join(link.rdma_device or '' for link in port)}",
                )
    return passed("both interfaces of each cabled port are in use")


def connectx(machine: Machine) -> Finding:
    machine.require_spark()
    remedy = "Power the box off, and on again. If it comes back, try a cap: sudo nvidia-smi -lgc 300,2200"
    lines = if_known(kernel_log, machine) or []
    errors = [(line, found[1], found[2]) for line in lines if (found := _AER.search(line.text))]
    fatal = [(line, domain) for line, domain, what in errors if what == "(Fatal)"]
    endings = {domain: what for _, domain, what in errors}
    is_present = _CONNECTX_7 in machine.pci.values()
    if fatal and (not is_present or any(endings[domain] != "recovery successful" for _, domain in fatal)):
        lockups = [line.text for line in lines if "soft lockup" in line.text]
        detail = f"the ConnectX-7 was lost to a fatal PCIe error {when(machine, fatal[0][0])}"
        return failure(detail, remedy, fatal[0][0].text, *lockups[-1:])
    if is_present:
        return passed("it is on the PCI bus")
    if any(worker.peers for worker in configuration.workers(machine).values()):
        detail = "a worker has peers, but the ConnectX-7 is not on the PCI bus"
        return warning(
            detail, f"It is off until a cable is in, so seat the cable at both ends. Else: {remedy}"
        )
    raise Unknown("the ConnectX-7 is off, as it is with no cable in")
