"""Whether a start fits, and whether an ended run's memory is back."""

from collections.abc import Mapping

from spark_agent.model.text import size_text

# MemAvailable at idle differs by a GiB or two between boots. Without this slack, a worker that has
# proven itself on a tight box would wait for ever for the last of it.
_PROVEN_SLACK = 0.02
# The kernel's own use drifts by about this much of MemTotal while a worker ends.
_DRIFT = 0.01


def need_mib(
    declared_mib: int | None, limit_mib: int | None, past_peak_mib: int | None, total_mib: int, floor_mib: int
) -> int | None:
    """What must be available before a start. Its own past is the best guide, and a limit the weakest."""
    if past_peak_mib is not None:
        return max(0, past_peak_mib - round(total_mib * _PROVEN_SLACK))
    if declared_mib:
        return min(declared_mib, limit_mib or declared_mib) + floor_mib
    if limit_mib and limit_mib + floor_mib < total_mib:  # a larger limit limits nothing
        return limit_mib + floor_mib
    return None


def shortfall(
    need: int | None, available_mib: int, total_mib: int, claims_mib: Mapping[str, int]
) -> str | None:
    """The arithmetic, if the start does not fit. A claim is the larger of a neighbour's plan and usage."""
    if not need:
        return None
    needs = f"memory: it needs {size_text(need)}"
    neighbours = ", ".join(
        f"{name} {size_text(mib)}" for name, mib in claims_mib.items() if mib >= total_mib / 100
    )
    if need > available_mib:
        held = f" (beside {neighbours})" if neighbours else ""
        short = size_text(need - available_mib)
        return f"{needs}, {size_text(available_mib)} is available{held}, {short} short"
    # A neighbour that has not yet taken all of its plan will come for the rest.
    left_mib = total_mib - sum(claims_mib.values())
    if need > left_mib:
        return (
            f"{needs}, and other plans ({neighbours}) "
            f"leave {size_text(max(left_mib, 0))} of {size_text(total_mib)}"
        )
    return None


def missing_mib(
    usage_mib: int, room_before_mib: int, room_at_launch_mib: int, room_mib: int, total_mib: int
) -> int:
    """How much of an ended run's memory is still not back; 0 when near enough all is.

    Room falls only with its own GPU and shared memory. Its usage holds more than those, so the room
    that it was launched into is always enough.
    """
    missing = min(min(room_before_mib + usage_mib, room_at_launch_mib) - room_mib, usage_mib)
    return missing if missing > max(usage_mib / 10, total_mib * _DRIFT) else 0
