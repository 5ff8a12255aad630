"""A worker's command, from a list or from one string."""

import re
import shlex

_SMART_QUOTES = "\u2018\u2019\u201c\u201d"
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1", "&>"}


def parse_command(value: object) -> object:
    if isinstance(value, str):
        value = _split(value)
    if not isinstance(value, list | tuple):
        raise ValueError('write a list such as ["vllm", "serve", "MODEL"], or one string')
    words = [str(word) if type(word) in (int, float) else word for word in value]
    if any(isinstance(word, str) and "\0" in word for word in words):
        raise ValueError("it holds a NUL character; remove it")
    if words and isinstance(words[0], str) and re.match(r"\w+=", words[0]):
        raise ValueError(f"it begins with the variable {words[0].partition('=')[0]}; move that to [env]")
    return words


def _split(text: str) -> list[str]:
    text = re.sub(r"(?m)^[ \t]*#.*\n?", "", text.replace("\u00a0", " "))
    try:
        words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", text))
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; check its quotes, or write it as a list") from None
    for word in words:
        if word in _SHELL_OPERATORS:
            raise ValueError(f'no shell runs it, so {word} would be an argument; write ["sh", "-c", "…"]')
        if word and word[0] in _SMART_QUOTES:
            raise ValueError(f"it has a typographic quote ({word[0]}); replace it with a plain one")
    return words
