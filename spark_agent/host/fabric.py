"""The links that could carry a model: interfaces from netlink, and their RoCE devices from sysfs."""

import ipaddress
import socket
from pathlib import Path

from pyroute2 import IPRoute

from spark_agent.model.fabric import Link

_INFINIBAND = Path("/sys/class/infiniband")
_IFF_LOOPBACK, _IFF_LOWER_UP = 0x8, 0x10000
_CONTAINER_BRIDGES = ("docker", "br-", "virbr")


def read_links(infiniband: Path = _INFINIBAND) -> list[Link]:
    """Blocks briefly, and runs an event loop of its own: call it from a thread."""
    with IPRoute() as netlink:
        interfaces = list(netlink.get_links())
        addresses = {
            found["index"]: f"{found.get('IFA_LOCAL') or found.get('IFA_ADDRESS')}/{found['prefixlen']}"
            for found in reversed(list(netlink.get_addr(family=socket.AF_INET)))
        }
    rdma = {interface.name: interface.parents[2] for interface in infiniband.glob("*/device/net/*")}
    links = []
    for interface in interfaces:
        name, address = interface.get("IFLA_IFNAME"), addresses.get(interface["index"])
        if interface["flags"] & _IFF_LOOPBACK or name.startswith(_CONTAINER_BRIDGES):
            continue
        if device := rdma.get(name):
            roce = device.name, gid_indexes(device, address)
        elif not address:
            continue
        up, mtu = bool(interface["flags"] & _IFF_LOWER_UP), interface.get("IFLA_MTU")
        links.append(Link(name, up, mtu, address, *roce) if device else Link(name, up, mtu, address))
    return links


def gid_indexes(device: Path, address: str | None) -> tuple[int, ...]:
    """The indexes move when an address is set again, so a pinned one goes stale."""
    found = []
    for gid in (device / "ports/1/gids").glob("*") if address else ():
        try:
            mapped = ipaddress.IPv6Address(gid.read_text().strip()).ipv4_mapped
            kind = (device / "ports/1/gid_attrs/types" / gid.name).read_text()
        except (OSError, ValueError):  # an unused index has no type
            continue
        if "v2" in kind and address and str(mapped) == address.partition("/")[0]:
            found.append(int(gid.name))
    return tuple(sorted(found))
