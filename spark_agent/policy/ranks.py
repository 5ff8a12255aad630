"""From one engine command to the command of each rank."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

_RANK_FLAGS = ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--headless", "--dist-init-addr")
_SIZE_FLAGS = {
    "vllm": (
        ("-tp", "--tensor-parallel-size"),
        ("-pp", "--pipeline-parallel-size"),
        ("-dp", "--data-parallel-size"),
    ),
    "sglang": (("--tp", "--tp-size", "--tensor-parallel-size"), ("--pp-size", "--pipeline-parallel-size")),
}
# Each start meets on a port of its own, so that a rank of an earlier one could not join even if it lived.
_FIRST_PORT, _LAST_PORT, _STARTS = 29501, 29997, 8
_PORT_STEP = 16  # SGLang takes the ports next to its own
_RAY = "--object-store-memory 1073741824 --num-cpus 2 --disable-usage-stats"


@dataclass(frozen=True)
class Place:
    rank: int
    nodes: int
    address: str
    head_address: str
    port: int


def meeting_ports(start_number: int) -> range:
    """In order of choice, since another group may be meeting on the first. The next start shares none."""
    return range(_FIRST_PORT + start_number % _STARTS * _PORT_STEP, _LAST_PORT + 1, _STARTS * _PORT_STEP)


def _script_at(argv: Sequence[str]) -> int | None:
    """Where the script of `sh -c SCRIPT` is."""
    shell = len(argv) > 2 and argv[0].endswith("sh") and re.fullmatch(r"-[a-z]*c", argv[1])
    return 2 if shell else None


def _words(argv: Sequence[str]) -> list[str]:
    words = [*argv[2].split(), *argv[3:]] if _script_at(argv) else argv
    flags = (word.split("=", 1) if word.startswith("-") else [word] for word in words)
    return [part.replace("_", "-") for parts in flags for part in parts]


def _value(words: Sequence[str], flags: Sequence[str]) -> str | None:
    return next((words[at + 1] for at in reversed(range(len(words) - 1)) if words[at] in flags), None)


def uses_ray(argv: Sequence[str]) -> bool:
    return _value(_words(argv), ["--distributed-executor-backend"]) == "ray"


def obstacle(engine: str, argv: Sequence[str], nodes: int) -> str | None:
    """Why this command cannot be spread over the nodes, and the fix."""
    words = _words(argv)
    if engine not in _SIZE_FLAGS:
        return f"only vllm and sglang run across Sparks, and this is {engine}; set engine, or remove peers"
    if not argv:
        return "each rank needs flags of its own; give the whole command"
    if given := [word for word in words if word in _RANK_FLAGS]:
        return f"the agent gives each rank its own {given[0]}; remove that from the command"
    sizes = [_value(words, flags) or "1" for flags in _SIZE_FLAGS[engine]]
    if all(size.isdigit() for size in sizes) and (gpus := math.prod(map(int, sizes))) % nodes and gpus > 1:
        return f"the command's parallel sizes make {gpus} ranks, for {nodes} Sparks; make the two agree"
    return None


def with_default_size(engine: str, argv: Sequence[str], nodes: int) -> list[str]:
    """A command that names no parallel size means all of its nodes."""
    words = _words(argv)
    if "--config" in words or any(_value(words, flags) for flags in _SIZE_FLAGS[engine]):
        return list(argv)
    return _appended(argv, ["--tensor-parallel-size", str(nodes)])


def rank_command(engine: str, argv: Sequence[str], place: Place) -> list[str]:
    argv = with_default_size(engine, argv, place.nodes)
    if uses_ray(argv):
        return _ray_command(argv, place)
    flags = ["--nnodes", str(place.nodes), "--node-rank", str(place.rank)]
    if engine == "sglang":
        return _appended(argv, [*flags, "--dist-init-addr", f"{place.head_address}:{place.port}"])
    flags += ["--master-addr", place.head_address, "--master-port", str(place.port)]
    return _appended(argv, flags + ["--headless"] * (place.rank > 0))


def _appended(argv: Sequence[str], flags: list[str]) -> list[str]:
    """Our flags hold only digits, dots, colons and letters, so a shell takes them as they are."""
    if not _script_at(argv) or '"$@"' in argv[2]:
        return [*argv, *flags]
    # A closing comment or backslash would swallow them.
    script = re.sub(r"(?:(?:^|\s+)#[^\n'\"]*|[\s;\\])+\Z", "", argv[2])
    return [*argv[:2], " ".join([script, *flags]), *argv[3:]]


def _ray_command(argv: Sequence[str], place: Place) -> list[str]:
    ray = f"ray start --node-ip-address {place.address} {_RAY}"
    if place.rank:
        head_listens = f"(: </dev/tcp/{place.head_address}/{place.port}) 2>/dev/null"
        join = f"{ray} --block --address {place.head_address}:{place.port}"
        script = f"until {head_listens}; do sleep 1; done; exec {join}"
        return ["bash", "-c", script]
    count = f"$(ray status --address {place.address}:{place.port} 2>/dev/null | grep -c ' node_')"
    script = (
        f"{ray} --head --port {place.port} --include-dashboard=false || exit; "
        f'until [ "{count}" -ge {place.nodes} ]; do sleep 2; done; exec "$@"'
    )
    return ["bash", "-c", script, "ray-head", *argv]
