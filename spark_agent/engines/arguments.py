"""Reading an engine's command line."""

import re
import shlex
from collections.abc import Mapping, Sequence

_SHELL_COMMAND_FLAG = re.compile(r"-[a-z]*c")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")


def words(argv: Sequence[str]) -> list[str]:
    """The arguments, with the script of `sh -c` opened up."""
    found: list[str] = []
    for at, argument in enumerate(argv):
        if at and " " in argument and _SHELL_COMMAND_FLAG.fullmatch(argv[at - 1]):
            try:
                found += (word.rstrip(";") for word in shlex.split(argument.replace("\\\n", " ")))
            except ValueError:
                found += argument.split()
        else:
            found.append(argument)
    return found


def _flag(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def has_flag(argv: Sequence[str], *flags: str) -> bool:
    return any(_flag(word) in flags for word in words(argv))


def option(argv: Sequence[str], env: Mapping[str, str], *flags: str) -> str | None:
    """The last value given for any of `flags`, as a shell would expand it. `_` and `-` are alike."""
    value = None
    given = words(argv)
    for word, following in zip(given, [*given[1:], None], strict=False):
        if _flag(word) in flags:
            value = word.partition("=")[2] if "=" in word else following
    if value is None or given == list(argv):
        return value
    return _VARIABLE.sub(lambda match: env.get(match[1] or match[2]) or match[3] or "", value)


def reachable(host: str | None) -> str:
    host = (host or "").strip("[]")
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "*": "127.0.0.1", "::": "::1"}.get(host, host)


def port_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536 else None
