"""Takes prompts and replies out of an engine's log. When in doubt, the text goes."""

import re
from collections.abc import Iterable, Iterator

REMOVED = "[prompt or reply removed]"
_FIELD = (
    r"(?:\w*_)?(?:prompts?|messages?|content|texts?|inputs?|outputs?|request|response|reply|answer|body"
    r"|completion|delta|reasoning|thinking|query|question|system|instructions|tools|arguments|stop"
    r"|input_value|token_ids|input_ids|output_ids|tokens)"
)
_START = re.compile(
    # A field whose value is text, or a list or object that is not empty.
    rf"""(?i)\b{_FIELD}\\?['"]?\s*[:=]\s*(?=b?\\?['"][^'"]|[\[{{](?![\]}}]|redacted)|b?['"]$)"""
    r"|\b(?:prompt|reply|user|assistant)\s*:\s+(?!None\b|[\d.]+\s*(?:[,;)]|tok|$))"
    r"|\b(?:Receive|Finish): obj="  # SGLang
    r"|(?:prompt token|next token:)\s+(?=\d)|\bto_send: |Parsing (?:PEG )?input[^:]*: "  # llama.cpp
    r"|(?=<[|\uff5c][\w\u2581]+[|\uff5c]>|\[INST\]|<start_of_turn>|<think>)"  # chat templates
)
# What an engine's own lines begin with: a time, a level, a process, or a traceback.
_OWN_LINE = re.compile(
    r"\(\w+ pid=\d+\)|\[?\d{4}[-/]\d\d[-/]\d\d|\d{4} \d\d:\d\d|\d+\.\d\d\.\d{3}\.\d{3} |time=\d|\[GIN\]"
    r"|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b|Traceback \(|(?:srv|slot|que|res) +\w+:|ds4[\w-]*:"
)
_STRING = re.compile(r"""\"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")


def without_conversation(lines: Iterable[str]) -> Iterator[str]:
    inside = False
    for line in lines:
        inside = inside and not _OWN_LINE.match(line)
        if inside:
            continue
        if found := _START.search(line):
            inside = _may_go_on(line[found.end() :], line[: found.end()])
            line = line[: found.end()] + REMOVED
        yield line


def _may_go_on(text: str, before: str) -> bool:
    """Whether the text may hold a line break: it is unquoted, or a quote or bracket is left open."""
    if not text.startswith(("'", '"', "b'", "[", "{")) or text.startswith("[INST]"):
        return not before.endswith("obj=")
    rest = _STRING.sub("", text)
    is_open = rest.count("[") + rest.count("{") > rest.count("]") + rest.count("}")
    return is_open or "'" in rest or '"' in rest
