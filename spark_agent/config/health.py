"""The [health] table of a worker file."""

from pydantic import Field

from spark_agent.config.fields import Seconds, Section


class Health(Section):
    stall_after_s: Seconds | None = Field(None, alias="stall_after")
    """How long work may be pending with no progress. The default depends on the engine."""
    path: str | None = None
    """The route that answers 200 when the worker is ready. The default is the engine's own."""
    fatal: tuple[str, ...] = ()
    """Phrases that mean death when the worker logs them, besides those known for its engine."""
