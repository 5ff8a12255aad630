"""The guard's figures for one box. Sizes are given for a Spark, and scale with MemTotal."""

from typing import NamedTuple

from spark_agent.model.roster import GuardSettings

SPARK_TOTAL_MIB = 124_610


class Thresholds(NamedTuple):
    last_floor_mib: float
    start_floor_mib: float
    start_swap_mib: float
    plan_margin_mib: float
    fall_floor_mib: float
    thrash_floor_mib: float
    fall_horizon_s: float
    thrash_pressure: float
    thrash_after_s: float
    noise_mib: float
    largest_way_in_mib: float
    least_fall_mib: float
    deepest_fall_mib: float
    fast_mib_per_s: float
    fastest_mib_per_s: float


def thresholds_for(settings: GuardSettings, total_mib: int) -> Thresholds:
    scale = total_mib / SPARK_TOTAL_MIB
    return Thresholds(
        # Healthy boxes serve for weeks at 1.5 GiB; one froze with 288 MiB.
        last_floor_mib=settings.last_floor_mib or 1024 * scale,
        # One owner's rule for first starts. Healthy ones go down to 4.9 GiB, so alone it only warns.
        start_floor_mib=settings.start_floor_mib or 12_000 * scale,
        # Healthy starts add 3.3 to 5.5 GiB of swap.
        start_swap_mib=settings.start_swap_mib or 8000 * scale,
        # A healthy vLLM held 7.7 GiB outside its fraction; one that hung its host was 25 GiB past it.
        plan_margin_mib=settings.plan_margin_mib or 15_360 * scale,
        # The tightest healthy start stopped at 4.9 GiB, and a kill needs room for an allocation in flight.
        fall_floor_mib=settings.fall_floor_mib or 3072 * scale,
        # SSH was lost at about 1 GiB; cold loads stall harmlessly with half of memory available.
        thrash_floor_mib=settings.thrash_floor_mib or 2048 * scale,
        fall_horizon_s=settings.fall_horizon_s,
        thrash_pressure=settings.thrash_pressure,
        thrash_after_s=settings.thrash_after_s,
        # MemAvailable moves by tens of MiB on a box where nothing happens.
        noise_mib=32 * scale,
        # A terminal multiplexer or a login is far smaller. A user's process past this only has its name.
        largest_way_in_mib=2048 * scale,
        # A steady model wanders over 400 MiB, so less than this is not yet a fall.
        least_fall_mib=400 * scale,
        # Looking further back finds a neighbour's load: the upload that used up one box's margin was 7 GiB.
        deepest_fall_mib=8192 * scale,
        # A healthy start reached 1.7 GiB at 340 MiB/s. Below this, the last floor leaves 2 s anyway.
        fast_mib_per_s=512 * scale,
        # 49 GiB went between two samples 2 s apart.
        fastest_mib_per_s=25_600 * scale,
    )
