"""The [docker] table of a worker file."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from spark_agent.config.fields import Section, SizeMib


def _like(pattern: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f'{value!r} is not understood; write it like "{example}"')
        return value

    return AfterValidator(check)


Volume = Annotated[str, _like(r"(/[^:]*|\w[\w.-]*):/[^:]*(:[\w,]+)?", "/home/me/models:/models:ro")]
Device = Annotated[str, _like(r"/[^:]+(:/[^:]+)?(:[rwm]+)?", "/dev/infiniband")]
Port = Annotated[str, _like(r"([\d.]+:)?\d+:\d+(/(tcp|udp))?", "127.0.0.1:8000:8000")]
Ulimit = Annotated[str, _like(r"[a-z]+=-?\d+(:-?\d+)?", "memlock=-1:-1")]


class Docker(Section):
    gpu: bool = True
    """Give the container the GPU."""
    keep_entrypoint: bool = False
    """Pass `command` to the image's entrypoint, as `docker run IMAGE ARGS` does."""
    network: str | None = None
    """Default: `host`, or `bridge` when `ports` are given."""
    ports: tuple[Port, ...] = ()
    """Published ports, as for `docker run -p`."""
    volumes: tuple[Volume, ...] = ()
    """Mounts, as for `docker run -v`. Mount the model and compile caches, or each start fills them anew."""
    devices: tuple[Device, ...] = ()
    """Further devices."""
    ipc: str = "private"
    """With `host`, shared memory outlives a killed worker."""
    shm_size_mib: SizeMib = Field(16384, alias="shm_size")
    """The size of a private `/dev/shm`. Only what is used takes memory."""
    ulimits: tuple[Ulimit, ...] = ()
    """As for `docker run --ulimit`."""
    cap_add: tuple[str, ...] = ()
    """Further capabilities."""
    security_opt: tuple[str, ...] = ()
    """As for `docker run --security-opt`."""
    privileged: bool = False
    """As `docker run --privileged`."""
