"""The schema of agent.toml."""

from typing import Literal

from pydantic import Field

from spark_agent.config.alerts import Alerts
from spark_agent.config.fields import Section
from spark_agent.config.guard import Guard
from spark_agent.config.host import Host
from spark_agent.config.metrics import Metrics
from spark_agent.config.selftest import Selftest


class Compaction(Section):
    manage: bool = True
    """Keep `vm.compaction_proactiveness` at the value below. Turning this off restores the old value."""
    proactiveness: int = Field(0, ge=0, le=100)
    """The kernel's default of 20 lets kcompactd eat decode speed."""


class Admission(Section):
    enabled: bool = True
    """Make a worker wait until its plan fits beside the others."""
    free_caches: bool = True
    """Around a large load, compact memory and drop clean caches, because CUDA counts only free pages."""


class Settings(Section):
    version: Literal[1] = 1
    """The format of this file."""
    guard: Guard = Guard()
    admission: Admission = Admission()
    compaction: Compaction = Compaction()
    selftest: Selftest = Selftest()
    host: Host = Host()
    metrics: Metrics = Metrics()
    alerts: Alerts = Alerts()
