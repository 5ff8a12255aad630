"""Any other program. It is never sent a request that its owner did not name."""

from collections.abc import Sequence

from spark_agent.engines.engine import Engine
from spark_agent.model.activity import Kind


class Generic(Engine):
    name = "generic"
    ready_path = None
    counter_paths = ()

    def kinds(self, argv: Sequence[str]) -> tuple[Kind, ...]:
        return ()
