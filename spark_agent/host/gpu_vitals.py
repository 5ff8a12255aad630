"""The GPU's clock, load and heat. NVML can hang its caller, so nvidia-smi asks it."""

from typing import NamedTuple

from spark_agent.host.tool_output import tool_output


class Vitals(NamedTuple):
    clock_mhz: float | None = None
    busy_percent: float | None = None
    celsius: float | None = None


async def read_vitals() -> Vitals:
    query = "--query-gpu=clocks.sm,utilization.gpu,temperature.gpu"
    output = await tool_output("nvidia-smi", query, "--format=csv,noheader,nounits", timeout_s=2)
    fields = [field.strip() for field in (output or "").partition("\n")[0].split(",")]
    return Vitals(*(float(field) if field.isdecimal() else None for field in fields[:3]))
