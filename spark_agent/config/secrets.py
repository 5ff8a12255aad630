"""A worker's secrets file: NAME=value lines. No error quotes a line."""

import os
import re

from spark_agent.config.source import read_text
from spark_agent.config.worker import VARIABLE_NAME
from spark_agent.model.errors import BadInput


def read_secrets(path: str) -> dict[str, str]:
    if not os.path.lexists(path):
        return {}
    secrets = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        name, equals, value = (part.strip() for part in line.removeprefix("export ").partition("="))
        if not equals or not VARIABLE_NAME.fullmatch(name) or "\0" in value:
            raise BadInput(f"{path}:{number}: not a variable; write NAME=value, one to a line")
        if quoted := re.fullmatch(r"""(["'])(.*?)\1(\s+#.*)?""", value):
            secrets[name] = quoted[2]
        elif value.startswith(tuple("\"'\u2018\u201c")):
            raise BadInput(f"{path}:{number}: {name}: an unclosed or typographic quote; remove the quotes")
        else:
            secrets[name] = re.sub(r"\s+#.*", "", value)
    return secrets
