"""The few samples that we need of a Prometheus page.

prometheus-client's parser reads every line, and vLLM's page has hundreds of histogram buckets.
"""

import math
import re

_REST = re.compile(r"(\{.*\})?[ \t]+(\S+)")


class Page:
    def __init__(self, text: str, prefix: str) -> None:
        self._text = f"\n{text}"
        self._prefix = prefix

    def values(self, name: str, label: str = "") -> list[float]:
        """The finite samples of exactly this name whose labels hold `label`."""
        found = []
        needle = f"\n{self._prefix}{name}"
        at = self._text.find(needle)
        while at >= 0:
            at += len(needle)
            if (rest := _REST.match(self._text, at)) and label in (rest[1] or ""):
                try:
                    found.append(float(rest[2]))
                except ValueError:
                    found.append(math.nan)
            at = self._text.find(needle, at)
        return [value for value in found if math.isfinite(value)]

    def total(self, name: str, label: str = "") -> float | None:
        values = self.values(name, label)
        return sum(values) if values else None

    def percent(self, name: str) -> float | None:
        """The mean of a ratio over its ranks."""
        values = self.values(name)
        return 100 * sum(values) / len(values) if values else None


def add(*values: float | None) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
