"""Takes secrets, conversations and what names the owner out of text."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Any

from spark_agent.doctor.bundle.conversation import without_conversation
from spark_agent.model.text import printable
from spark_agent.report.redact import MASK, Redactor

# Wider than what the agent masks in its own log: here, losing an innocent word costs less.
SECRET_NAME = (
    r"[\w.-]{0,40}(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|auth|authorization|cookie)"
)
_VALUE = r"""(?!None\b|null\b|true\b|false\b|\[|-|\d{1,7}\b)[^\s"',;&)\]}\\]+"""
_SHAPES = tuple(
    (re.compile(pattern), rf"\1{mask}")
    for pattern, mask in (
        (
            rf"""(?i)((?<![\w.-]){SECRET_NAME}(?:=|["']\s*:\s*|: (?:basic )?(?=\S{{12}}))["']?){_VALUE}""",
            MASK,
        ),
        (r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)", MASK),
        (r"()\b(?:eyJ[\w-]{10,}\.[\w.-]{10,}|AKIA[A-Z0-9]{16}|(?:xox.|glpat|tskey)-[\w-]{10,})", MASK),
        (r"(?i)(https?://[^\s?\"']{1,500}\?)[^\s\"'\\]+", MASK),  # signed links
        (r"(?i)(serial ?(?:number)?\s*[:=] ?\"?)[\w.:-]+", MASK),
        (r"(GPU-)[0-9a-f-]{36}", MASK),
        (r"(/home/)[\w.-]+", "USER"),
        (r"(?i)(MAC=|(?<![\w:]))(?:[0-9a-f]{2}:){5,}[0-9a-f]{2}\b", "[mac]"),
        (r"()(?<![\w.+-])[\w.+-]{1,64}@(?:[a-z][\w-]*\.)+(?!service|slice|scope)[a-z]{2,}\b", "[email]"),
        (r"(?i)(ssid[ =:]+)(?:'[^'\n]*'|\S+)", MASK),
    )
)
_ADDRESS = re.compile(
    r"(?<![\w.+-])(?<!==)(?:\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)|[23][0-9a-f]{3}:[0-9a-f:]{5,})"
)


class Scrubber:
    def __init__(self, secrets: Iterable[str], hostname: str) -> None:
        self._redactor = Redactor(secrets)
        self._hostname = re.compile(rf"(?<![\w-]){re.escape(hostname)}(?![\w-])") if hostname else None

    def facts(self, text: str) -> str:
        """For text that no engine wrote."""
        text = self._redactor.redact(printable(text))
        for pattern, replacement in _SHAPES:
            text = pattern.sub(replacement, text)
        text = _ADDRESS.sub(_unless_private, text)
        return self._hostname.sub("HOST", text) if self._hostname else text

    def log(self, lines: Iterable[str]) -> list[str]:
        return self.facts("\n".join(without_conversation(lines))).splitlines()

    def document(self, value: Any) -> Any:
        """Any text in it may quote a log."""
        if isinstance(value, str):
            return "\n".join(self.log(value.splitlines()))
        if isinstance(value, dict):
            return {key: self.document(inner) for key, inner in value.items()}
        if isinstance(value, list) and all(isinstance(inner, str) for inner in value):
            return self.log(value)
        return [self.document(inner) for inner in value] if isinstance(value, list) else value


def _unless_private(found: re.Match[str]) -> str:
    """Private addresses stay: they name nobody, and a fault of the fabric shows in them."""
    try:
        return found[0] if ipaddress.ip_address(found[0]).is_private else "[address]"
    except ValueError:
        return found[0]
