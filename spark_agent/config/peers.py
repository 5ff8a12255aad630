"""The other Sparks that this one may start ranks on: a file each, written by `peer add`."""

import os
from typing import Literal

from pydantic import Field

from spark_agent.config import toml
from spark_agent.config.fields import Section
from spark_agent.config.source import read_text
from spark_agent.host.paths import Paths
from spark_agent.host.peer_account import ACCOUNT
from spark_agent.model.errors import BadInput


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


def ssh_command(paths: Paths, name: str) -> list[str]:
    """Nothing of root's own SSH set-up is used: only our key, and the host key pinned by `peer add`."""
    if not os.path.exists(peer_path(paths, name)):
        raise BadInput(f"it is no peer yet; run: spark-agent peer add USER@HOST --name {name}")
    peer = load_peer(paths, name)
    options = (
        f'IdentityFile="{key_path(paths)}"',
        f'UserKnownHostsFile="{host_keys_path(paths, name)}"',
        f"HostKeyAlias={name}",
        f"Port={peer.port}",
        *(
            "GlobalKnownHostsFile=/dev/null",
            "StrictHostKeyChecking=yes",
            "UpdateHostKeys=no",
            "CheckHostIP=no",
        ),
        *("BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "RequestTTY=no", "LogLevel=ERROR"),
        *("ConnectTimeout=15", "ServerAliveInterval=3", "ServerAliveCountMax=4"),
    )
    return [
        "ssh",
        "-F",
        "/dev/null",
        *(f"-o{option}" for option in options),
        f"{ACCOUNT}@{peer.host}",
        "serve",
    ]
