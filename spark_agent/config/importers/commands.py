"""Telling what a command is: an engine, a shell, an idler, or one of them inside wrappers."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from spark_agent import engines
from spark_agent.config.importers.shell_syntax import ASSIGNMENT
from spark_agent.engines.arguments import option

# Each with those of its options that take a value.
_WRAPPERS = {
    "sudo": ("-u", "--user", "-g", "--group"),
    "env": ("-u", "--unset"),
    "exec": ("-a",),
    "nohup": (),
    "setsid": (),
    "time": (),
    "stdbuf": ("-i", "-o", "-e"),
    "screen": ("-S", "-dmS", "-Logfile"),
}
_RUNNERS = re.compile(r"python[\d.]*|uvx?|conda|poetry|numactl|taskset|nice|ionice|chrt|mpirun|torchrun|tini")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_STATEMENT_ENDS = re.compile(r"[;&|\n]|(?<!\S)[({]|(?<!\S)(?:then|else|do)\s")
_IDLERS = ("sleep", "tail", "earlyoom", "cat")
_MODEL_FLAGS = ("--model", "--model-path", "-m", "-hf", "--hf-repo")
_PARALLEL_FLAGS = (
    ("-tp", "--tensor-parallel-size", "--tp-size", "--tp"),
    ("-pp", "--pipeline-parallel-size", "--pp-size"),
    ("-dp", "--data-parallel-size"),
)
BACKEND_FLAG = "--distributed-executor-backend"


@dataclass
class Unwrapped:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None


def program(argv: Sequence[str]) -> str:
    return os.path.basename(argv[0]) if argv else ""


def unwrap(words: Sequence[str]) -> Unwrapped:
    found = Unwrapped(list(words))
    argv = found.argv
    while argv:
        if assignment := ASSIGNMENT.fullmatch(argv[0]):
            found.env[assignment[1]] = assignment[3]
            del argv[0]
        elif (wrapper := program(argv)) in _WRAPPERS:
            del argv[0]
            found.user = "root" if wrapper == "sudo" else found.user
            while argv and argv[0].startswith("-"):
                flag = argv.pop(0)
                value = argv.pop(0) if flag in _WRAPPERS[wrapper] and argv else None
                if wrapper == "sudo" and flag in ("-u", "--user"):
                    found.user = value
        else:
            break
    return found


def script_at(argv: Sequence[str]) -> int | None:
    """Where the script of `bash -c SCRIPT` stands."""
    if program(argv) in _SHELLS:
        for at, word in enumerate(argv[1:8], 1):
            if not word.startswith("-") and not re.fullmatch(r"-[a-z]*o", argv[at - 1]):
                return at if any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in argv[1:at]) else None
    return None


def is_engine(argv: Sequence[str]) -> bool:
    """Whether it starts a server. `pkill vllm` and `pip install vllm` only name one."""
    if at := script_at(argv):
        lines = (unwrap(line.split()).argv for line in _STATEMENT_ENDS.split(argv[at].replace("\\\n", " ")))
        return any(_starts_engine([word.strip("\"'") for word in line]) for line in lines)
    return _starts_engine(argv)


def _starts_engine(argv: Sequence[str]) -> bool:
    if {"pip", "install", "venv", "--version", "--help"} & set(argv[:3]):
        return False
    if _RUNNERS.fullmatch(program(argv)):
        return "-c" not in argv[:2] and engines.detect(argv, None) != "generic"
    return "generic" not in (engines.detect(argv[:1], None), engines.detect(argv[:2], None))


def is_idle(argv: Sequence[str]) -> bool:
    """Whether it only keeps a container up, for `docker exec`."""
    if at := script_at(argv):
        return not is_engine(argv) and bool(re.search(r"\bsleep |\btail -f|base64 -d", argv[at]))
    return program(argv) in _IDLERS or (program(argv) in _SHELLS and len(argv) == 1)


def model_of(argv: Sequence[str]) -> str | None:
    for at, word in enumerate(argv[:-1]):
        following = argv[at + 1]
        if program([word]) in ("serve", "trtllm-serve") and following != "serve" and following[:1] != "-":
            return following
    is_module = program(argv).startswith("python") and "-m" in argv[:3]
    return option(argv[argv.index("-m") + 2 :] if is_module else argv, {}, *_MODEL_FLAGS)


def parallel_size(argv: Sequence[str]) -> int | None:
    """The GPUs, and so the Sparks, that its flags ask for."""
    size = None
    for flags in _PARALLEL_FLAGS:
        if re.fullmatch(r"[1-9]\d{0,3}", value := option(argv, {}, *flags) or ""):
            size = (size or 1) * int(value)
    return size


def without(argv: Sequence[str], *flags: str) -> list[str]:
    """The words less these flags and their values."""
    kept, words = [], iter(argv)
    for word in words:
        if word.partition("=")[0].replace("_", "-") not in flags:
            kept.append(word)
        elif "=" not in word:
            next(words, None)
    return kept
