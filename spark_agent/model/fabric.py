"""A node's network links."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    interface: str
    up: bool
    mtu: int
    address: str | None = None  # IPv4, with its prefix: 192.168.100.1/24
    rdma_device: str | None = None
    gid_indexes: tuple[int, ...] = ()  # those that are RoCE v2 over its IPv4 address
