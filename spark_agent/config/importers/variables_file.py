"""Files of NAME=value lines."""

import re
from collections.abc import Callable

from spark_agent.config.importers import gaps
from spark_agent.config.importers.shell_syntax import ASSIGNMENT
from spark_agent.config.source import read_text
from spark_agent.model.errors import BadInput


def read_variables(path: str, value_of: Callable[[str], str], *, literal: bool = False) -> dict[str, str]:
    """A bare NAME asks `value_of`. `literal` is Docker's --env-file, where quotes are part of the value."""
    variables = {}
    for number, line in enumerate(gaps.MARKS.sub("", read_text(path)).split("\n"), 1):
        line = line.strip().removeprefix("export ")
        if line.isidentifier():
            variables[line] = value_of(line)
        elif assignment := ASSIGNMENT.fullmatch(re.sub(r"^(\w+)\s+=\s*", r"\1=", line)):
            value = assignment[3]
            if not literal:
                quoted = re.fullmatch(r"""(["'])(.*?)\1(\s+#.*)?""", value)
                value = quoted[2] if quoted else re.split(r"\s#", value)[0].rstrip()
            variables[assignment[1]] = value
        elif line and not line.startswith("#"):
            raise BadInput(f"{path}:{number}: not a variable; write NAME=value, one to a line")
    return variables
