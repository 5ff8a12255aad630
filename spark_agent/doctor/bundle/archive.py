"""Writes a bundle. Nothing enters it but through the scrubber."""

import io
import json
import tarfile
import time
from typing import Any, BinaryIO

from spark_agent.doctor.bundle.scrubber import Scrubber

FORMAT_VERSION = 1
FOLDER = "spark-agent-bundle"


class Archive:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self.files: dict[str, str] = {}

    def add_facts(self, name: str, text: str) -> None:
        self.files[name] = self._scrubber.facts(text)

    def add_log(self, name: str, lines: list[str]) -> None:
        self.files[name] = "".join(f"{line}\n" for line in self._scrubber.log(lines))

    def add_document(self, name: str, value: Any) -> None:
        self.files[name] = json.dumps(self._scrubber.document(value), indent=1) + "\n"

    def write(self, file: BinaryIO) -> None:
        with tarfile.open("", "w:gz", file, compresslevel=6) as tar:
            for name, text in sorted(self.files.items()):
                data, member = text.encode(), tarfile.TarInfo(f"{FOLDER}/{name}")
                member.size, member.mtime = len(data), int(time.time())
                tar.addfile(member, io.BytesIO(data))
