"""What the GPU's self-test finds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Self


class Outcome(StrEnum):
    PASS = "pass"
    DEGRADED = "degraded"  # right, but slow
    FAIL = "fail"  # wrong bits, a fault or a dead driver
    SKIPPED = "skipped"  # it does not apply here, or not now
    INCONCLUSIVE = "inconclusive"  # it could not finish


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    detail: str
    remedy: str = ""
    passing_trouble: bool = False  # the cause may go away by itself, so a later try is worth while

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        return cls(**{**value, "outcome": Outcome(value["outcome"])})


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    sms: int

    @property
    def is_gb10(self) -> bool:
        return self.capability == "12.1"


@dataclass(frozen=True)
class Speed:
    read_gb_s: float
    copy_gb_s: float  # the driver's own device copy, counting bytes read and written
    clock_mhz: float
    fp4_tflops: float | None = None  # None without the native kernel
    # NVML's readings under the same load, where it gives them.
    nvml_clock_mhz: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None
    too_hot: bool = False


@dataclass(frozen=True)
class Report:
    """One run of the test on the host."""

    checks: tuple[Check, ...]
    driver: str | None = None
    gpu: Gpu | None = None
    speed: Speed | None = None
    unix_s: float = 0
    took_s: float = 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        parts = {
            "checks": tuple(map(Check.from_json, value["checks"])),
            "gpu": value["gpu"] and Gpu(**value["gpu"]),
            "speed": value["speed"] and Speed(**value["speed"]),
        }
        return cls(**{**value, **parts})
