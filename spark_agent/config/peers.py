"""The other Sparks that this one may start ranks on: a file each, written by `peer add`."""

import os
from typing import Literal

from pydantic import Field

from spark_agent.config import toml
from spark_agent.config.fields import Section
from spark_agent.config.source import read_text
from spark_agent.host.paths import Paths

PEER_ACCOUNT = "spark-peer"


class Peer(Section):
    version: Literal[1] = 1
    """The format of this file."""
    host: str = Field(pattern=r"^\w[\w.:%-]*$")
    """A host name or address."""
    port: int = Field(22, ge=1, le=65535)
    """Its SSH port."""


def peers_folder(paths: Paths) -> str:
    return f"{paths.etc}/peers"


def peer_path(paths: Paths, name: str) -> str:
    return f"{peers_folder(paths)}/{name}.toml"


def host_keys_path(paths: Paths, name: str) -> str:
    return f"{peers_folder(paths)}/{name}.known_hosts"


def key_path(paths: Paths) -> str:
    return f"{peers_folder(paths)}/key"


def load_peer(paths: Paths, name: str) -> Peer:
    return toml.parse(Peer, read_text(peer_path(paths, name)), peer_path(paths, name))


def load_peers(paths: Paths) -> dict[str, Peer]:
    files = sorted(os.listdir(peers_folder(paths))) if os.path.isdir(peers_folder(paths)) else []
    names = (file.removesuffix(".toml") for file in files if file.endswith(".toml") and file[0] != ".")
    return {name: load_peer(paths, name) for name in names}
