"""The self-test as a standing duty of the supervisor."""

from spark_agent.supervisor.selftest.duty import SelftestDuty

__all__ = ["SelftestDuty"]
