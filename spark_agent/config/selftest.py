"""The [selftest] table of the settings."""

from spark_agent.config.fields import Section


class Selftest(Section):
    enabled: bool = True
    """Test the GPU after each boot and driver change, before the first worker starts."""
    required: bool = False
    """Hold workers when the test fails."""
