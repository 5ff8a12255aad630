"""The account through which heads reach this Spark. Each key may run one command, and nothing else."""

import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path

from spark_agent.host.files import replace_file
from spark_agent.model.errors import AgentError, BadInput

ACCOUNT = "spark-peer"
_HOME = Path("/var/lib/spark-agent/peer")
_KEYS = _HOME / ".ssh/authorized_keys"


def authorize(head: str, key: str) -> None:
    """`key` is the base64 part of an Ed25519 public key."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", head, re.ASCII) or not re.fullmatch(
        r"[A-Za-z0-9+/]{68}", key
    ):
        raise BadInput("That is not a head's name and key. Run `spark-agent peer add` on the head.")
    if os.geteuid() != 0:
        raise AgentError("Only root can accept a head.")
    account = _account()
    _HOME.mkdir(0o755, parents=True, exist_ok=True)
    _KEYS.parent.mkdir(0o700, exist_ok=True)
    program = shutil.which("spark-agent", path=f"/usr/bin:{os.environ.get('PATH', '')}") or "spark-agent"
    _write([*_lines_without(key), f'restrict,command="{program} peer serve {head} {key}" ssh-ed25519 {key}'])
    for path in _KEYS.parent, _KEYS:  # its own, so that a head can withdraw its key
        os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)


def revoke(key: str) -> None:
    try:
        _write(_lines_without(key))
    except OSError as error:
        raise AgentError(f"{_KEYS}: {error.strerror}") from None


def _lines_without(key: str) -> list[str]:
    lines = _KEYS.read_text().splitlines() if _KEYS.is_file() and not _KEYS.is_symlink() else []
    return [line for line in lines if key not in line]


def _write(lines: list[str]) -> None:
    replace_file(str(_KEYS), "".join(f"{line}\n" for line in lines).encode(), mode=0o600, durable=True)


def _account() -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(ACCOUNT)
    except KeyError:
        # sshd runs the forced command through the shell. "*" matches no password, yet is not locked.
        options = "--system", "--no-create-home", "--home-dir", _HOME, "--shell", "/bin/sh", "--password", "*"
        made = subprocess.run(
            ["/usr/sbin/useradd", *options, ACCOUNT], capture_output=True, text=True, check=False
        )
        if made.returncode:
            raise AgentError(f"The account {ACCOUNT} cannot be made: {made.stderr.strip()}") from None
        return pwd.getpwnam(ACCOUNT)
