"""The package's man page, completions, licences and changelog."""

import email
import email.utils
import gzip
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOC = "usr/share/doc/spark-agent"
COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/spark-agent",
    "zsh": "usr/share/zsh/vendor-completions/_spark-agent",
    "fish": "usr/share/fish/vendor_completions.d/spark-agent.fish",
}
# For wheels that have no licence file.
LICENCE_AT_THE_TOP_OF = {"nvidia-ml-py": "pynvml.py"}
COPYRIGHT = """\
spark-agent: Copyright 2026 the spark-agent maintainers.

The package holds the Python libraries below, unchanged, in /usr/lib/spark-agent/lib. Each keeps its own
licence. Their full texts are beside this file, in bundled-licences.gz.

"""


def write_all(tree: Path, wheels: Path, version: str, date_unix_s: int) -> None:
    _write(tree / "usr/share/man/man1/spark-agent.1.gz", (ROOT / "packaging/spark-agent.1").read_text())
    _write(tree / DOC / "changelog.gz", _changelog(version, date_unix_s))
    libraries = sorted(wheels.glob("*.dist-info"))
    _write(tree / DOC / "copyright", COPYRIGHT + "".join(f"  {library.stem}\n" for library in libraries))
    _write(tree / DOC / "bundled-licences.gz", "".join(map(_licence, libraries)))
    for shell, path in COMPLETIONS.items():
        _write(tree / path, _completion(shell, wheels))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode())


def _changelog(version: str, date_unix_s: int) -> str:
    maintainer = email.message_from_string((ROOT / "packaging/debian/control").read_text())["Maintainer"]
    date = email.utils.formatdate(date_unix_s).replace("-0000", "+0000")
    change = f"Release {version}. README.md describes it."
    return f"spark-agent ({version}) unstable; urgency=medium\n\n  * {change}\n\n -- {maintainer}  {date}\n"


def _licence(dist_info: Path) -> str:
    facts = email.message_from_bytes((dist_info / "METADATA").read_bytes())
    names = ("LICENSE", "LICENCE", "COPYING", "NOTICE")
    files = [path for path in sorted(dist_info.rglob("*")) if path.is_file() and path.name.startswith(names)]
    texts = [path.read_text(errors="replace") for path in files]
    if not texts and (module := LICENCE_AT_THE_TOP_OF.get(facts["Name"])):
        texts = [(dist_info.parent / module).read_text().partition("\n\n")[0]]
    if not texts:
        sys.exit(f"{dist_info.name} has no licence file. Find its licence, and add it to {__file__}")
    return "\n\n".join([f"\n{'=' * 79}\n{facts['Name']} {facts['Version']}", *map(str.strip, texts)]) + "\n"


def _completion(shell: str, wheels: Path) -> str:
    """By the click that is shipped, which is pure Python."""
    variables = {"PYTHONPATH": f"{ROOT}:{wheels}", "_SPARK_AGENT_COMPLETE": f"{shell}_source"}
    command = [sys.executable, "-B", "-m", "spark_agent"]
    return subprocess.check_output(command, env=os.environ | variables, text=True)
