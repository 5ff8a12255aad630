"""The supervisor's standing watch over the host."""

from spark_agent.supervisor.host_watch.duty import HostDuty

__all__ = ["HostDuty"]
