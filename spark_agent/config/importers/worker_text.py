"""Writing a worker file for people to read."""

import re
from collections.abc import Mapping
from typing import Any

import tomli_w

_WIDTH = 100


def _value(value: Any) -> str:
    if isinstance(value, str) and '"' in value and re.fullmatch(r"[^'\x00-\x1f\x7f]*", value):
        return f"'{value}'"  # JSON stays legible
    return tomli_w.dumps({"k": value}).removeprefix("k = ").rstrip("\n")


def _entry(key: str, value: Any) -> str:
    key = key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _value(key)
    if not isinstance(value, list):
        return f"{key} = {_value(value)}"
    if len(line := f"{key} = [{', '.join(map(_value, value))}]") <= _WIDTH:
        return line
    rows: list[list[str]] = []
    for item in value:
        if not rows or key != "command" or item.startswith("-"):
            rows.append([])
        rows[-1].append(_value(item))
    return "".join([f"{key} = [\n", *(f"  {', '.join(row)},\n" for row in rows), "]"])


def worker_text(heading: str, keys: Mapping[str, Any], env: Mapping[str, Mapping[str, str]]) -> str:
    """`env` holds groups of variables, each under its comment."""
    lines = [f"# {' '.join(heading.split())}"]
    lines += [_entry(key, value) for key, value in keys.items() if not isinstance(value, dict)]
    if any(env.values()):
        lines += ["", "[env]"]
    for comment, variables in env.items():
        lines += [f"# {comment}"] * bool(comment and variables)
        lines += [_entry(name, value) for name, value in variables.items()]
    for name, table in keys.items():
        if isinstance(table, dict):
            lines += ["", f"[{name}]", *(_entry(key, value) for key, value in table.items())]
    return "\n".join(lines) + "\n"


def secrets_text(secrets: Mapping[str, str]) -> str:
    quoted = {name: f'"{value}"' if "'" in value else f"'{value}'" for name, value in secrets.items()}
    return "".join(f"{name}={value}\n" for name, value in quoted.items())
