"""The [host] table of the settings."""

from spark_agent.config.fields import Section


class Host(Section):
    ignore: tuple[str, ...] = ()
    """Checks, as `doctor` names them, that the agent neither reports nor holds workers for."""
