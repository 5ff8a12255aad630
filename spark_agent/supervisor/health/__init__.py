"""Is this run of a worker well, and if not, why? The supervisor decides what to do about the answer."""

from spark_agent.supervisor.health.monitor import Monitor

__all__ = ["Monitor"]
