"""The parts of `status` that need no supervisor."""

from typing import Any

from spark_agent.host.meminfo import read_meminfo
from spark_agent.host.paths import Paths
from spark_agent.model.guard_report import GuardStatus

SNAPSHOT_VERSION = 1


def snapshot_path(paths: Paths) -> str:
    """The workers as the supervisor last saw them."""
    return f"{paths.run}/workers.json"


def memory_view(guard: GuardStatus | None) -> dict[str, Any]:
    memory = read_meminfo()
    others = [c for c in guard.consumers if c.kind != "worker"] if guard else []
    return {
        "total_mib": memory.total_mib,
        "available_mib": memory.available_mib,
        "free_mib": memory.free_mib,
        "swap_total_mib": memory.swap_total_mib,
        "swap_used_mib": memory.swap_used_mib,
        "others": [
            {"name": c.name, "kind": c.kind, "memory_mib": c.usage_mib, "gpu_mib": c.gpu_mib} for c in others
        ],
    }


def guard_view(guard: GuardStatus | None, paths: Paths) -> dict[str, Any]:
    return {
        "running": guard is not None,
        "scope": "workers" if paths.confined else "machine",
        **{key: getattr(guard, key, None) for key in ("pid", "mode", "nvml", "last_floor_mib")},
    }
