"""The compiled kernels, and which of them fit a GPU. The driver makes no such choice for a bare cubin."""

from pathlib import Path

FOLDER = Path(__file__).with_name("kernels")
# The closest fit comes first.
TARGETS = {
    "native": ("sm_121a", "sm_120f"),
    "portable": ("sm_121", "sm_120", "sm_110", "sm_100", "sm_90", "sm_80", "sm_75"),
}


def cubin_path(source: str, target: str) -> Path:
    return FOLDER / f"{source}.{target}.cubin"


def targets_for(source: str, capability: tuple[int, int]) -> list[str]:
    return [target for target in TARGETS[source] if _fits(target, capability)]


def _fits(target: str, capability: tuple[int, int]) -> bool:
    major, minor = divmod(int(target.removeprefix("sm_").rstrip("af")), 10)
    if target.endswith("a"):
        return capability == (major, minor)
    return capability[0] == major and capability[1] >= minor
