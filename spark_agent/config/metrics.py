"""The [metrics] table of the settings."""

import ipaddress
from typing import Annotated

from pydantic import AfterValidator, Field

from spark_agent.config.fields import AnyCase, Section


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise ValueError(
            f'{text!r} is not an IP address; write one without a port, such as "127.0.0.1" or "0.0.0.0"'
        ) from None


class Metrics(Section):
    enabled: bool = True
    """Serve `/metrics` for Prometheus. Under `SPARK_AGENT_HOME`, only if this table sets a key."""
    host: Annotated[str, AnyCase, AfterValidator(_address)] = "127.0.0.1"
    """The address to listen on. `0.0.0.0` lets any machine read the metrics, with no password."""
    port: int = Field(9477, ge=1, le=65535)
    """The port to listen on."""

    def address(self, *, confined: bool) -> tuple[str, int] | None:
        """Where to listen. Confined agents are many, and would take the installed one's port."""
        return (self.host, self.port) if self.enabled and (self.model_fields_set or not confined) else None
