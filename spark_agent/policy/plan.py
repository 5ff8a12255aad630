"""What a command says that it will take."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

FileSize = Callable[[str], int | None]

_FRACTION_FLAGS = ("--gpu-memory-utilization", "--mem-fraction-static")
# With one of these, vLLM sizes its cache as told, and the fraction bounds nothing.
_FIXED_CACHE_FLAGS = ("--kv-cache-memory-bytes", "--kv-cache-memory", "--num-gpu-blocks-override")
_WEIGHT_FLAGS = ("-m", "--model", "-md", "--model-draft", "--mmproj", "--mtp")
_GGUF_ENGINES = ("ds4", "ds4-server", "ds4-serve", "llama-server", "llama-cli")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_SCRIPT_FLAG = re.compile(r"-[abd-z]*c[a-z]*")
_FIRST_SHARD = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_MOST_SHARDS = 512


class Plan(NamedTuple):
    mib: int
    # Weights are only the least that an engine takes: ds4 with 81 GiB of them settles, healthy, at 108.
    # An open plan excuses growth up to it, and is no evidence against growth past it.
    is_open: bool


def planned_mib(argv: Sequence[str], total_mib: int, file_mib: FileSize) -> int | None:
    plan = plan_of(argv, total_mib, file_mib)
    return plan.mib if plan else None


def plan_of(argv: Sequence[str], total_mib: int, file_mib: FileSize) -> Plan | None:
    """A missing fraction is no plan: its default differs between releases, up to all of memory."""
    words = _words(argv)
    flags = _flags(words)
    if fraction := _fraction(flags):
        return Plan(round(fraction * total_mib), any(flag in flags for flag in _FIXED_CACHE_FLAGS))
    if any(word.rpartition("/")[2] in _GGUF_ENGINES for word in words):
        files = {shard for flag in _WEIGHT_FLAGS if flag in flags for shard in _shards(flags[flag])}
        if weights_mib := sum(file_mib(path) or 0 for path in files):
            return Plan(weights_mib, is_open=True)
    return None


def _words(argv: Sequence[str]) -> list[str]:
    """With the script of each `sh -c` split in its place."""
    words: list[str] = []
    has_shell = False
    for word in argv:
        has_shell = has_shell or word.rpartition("/")[2] in _SHELLS
        if has_shell and words and _SCRIPT_FLAG.fullmatch(words[-1]):
            lexer = shlex.shlex(word.replace("\\\n", " "), posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            try:
                words += _words(list(lexer))
            except ValueError:
                words += word.split()
        else:
            words.append(word)
    return words


def _flags(words: list[str]) -> dict[str, str]:
    """The last of a repeated flag wins, as in argparse."""
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            flags[flag.replace("_", "-")] = value if equals else following
    return flags


def _fraction(flags: dict[str, str]) -> float | None:
    for flag, value in flags.items():
        # argparse takes any unambiguous beginning, and SGLang's own docs write --mem-fraction.
        if len(flag) >= len("--gpu-mem") and any(known.startswith(flag) for known in _FRACTION_FLAGS):
            try:
                return float(value) if 0 < float(value) <= 1 else None
            except ValueError:
                return None
    return None


def _shards(path: str) -> list[str]:
    match = _FIRST_SHARD.fullmatch(path)
    if not match or int(match[2]) > _MOST_SHARDS:
        return [path]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]
