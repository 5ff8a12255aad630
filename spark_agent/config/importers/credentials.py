"""Finding tokens and keys in a launch, and moving them out of its command."""

import itertools
import re

from spark_agent import engines
from spark_agent.config.importers import gaps
from spark_agent.config.importers.launch import Launch
from spark_agent.report.redact import Redactor, secrets_in

_PLACEHOLDER = re.compile(
    r"(?i)(?:hf_|sk-|nvapi-)?(?:<.*>|\[.*\]|\{.*\}|[x*.\u2026_-]{3,}|\u2026|placeholder|redacted|todo"
    r"|(?:change|replace)[_ -]?(?:me|this|with)[a-z_ -]*|(?:your|insert|paste|put)[a-z_ -]*(?:token|key|here)"
    r"|[a-z_ -]*(?:token|key)[_ -]?(?:goes[_ -]?)?here)"
)
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_IN_SCRIPT = re.compile(r"""(?:\b([A-Za-z_]\w*)=|(--[\w-]+)[= ]+)["']?([^\s"';&|$]+)""")


def is_secret(name: str, value: str) -> bool:
    return bool(secrets_in((), {name: "x"})) or Redactor(()).redact(value) != value


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value))


def _variable_for(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_").upper()


def move_out_of_command(launch: Launch, engine: str) -> None:
    """Into the variable that the engine reads. Failing that, a shell puts it back at each start."""
    own = {"API_KEY": engines.ENGINES[engine].key_variable}
    own["HF_TOKEN"] = "HF_TOKEN" if engine in ("vllm", "llama.cpp") else None
    words, kept = list(launch.argv), list[str]()
    while words:
        flag, equals, attached = (word := words.pop(0)).partition("=")
        values = [attached] if equals else list(itertools.takewhile(lambda w: not w.startswith("-"), words))
        values = values if engine == "vllm" else values[:1]  # vLLM takes several keys
        is_key = flag.startswith("--") and " " not in flag and secrets_in([flag, "x"], {})
        if not is_key or not values or any(map(gaps.is_deferred, values)):
            kept.append(word)
            continue
        del words[: 0 if equals else len(values)]
        name = _variable_for(flag)
        if (variable := own.get(name)) and len(values) == 1 and not launch.script:
            launch.exported.pop(variable, None)
            launch.env[variable] = values[0]
            launch.notes.append(f"{flag} has become the secret {variable}.")
            continue
        names = [name, *(f"EXTRA_{number}_{name}" for number in range(2, len(values) + 1))]
        launch.env |= dict(zip(names, values, strict=True))
        kept += [flag, *(gaps.deferred(f'"${name}"') for name in names)]
        launch.notes.append(f"{flag} is filled from the secret {name}. While the engine runs, `ps` shows it.")
    launch.argv = kept
    launch.prelude, launch.script = _scrubbed(launch.prelude, launch), _scrubbed(launch.script, launch)
    if lines := launch.docker.get("pre_exec"):
        launch.docker["pre_exec"] = [_scrubbed(line, launch) for line in lines]
    if (at := next((at for at, word in enumerate(kept) if at and kept[at - 1] == "-c"), None)) is not None:
        kept[at] = _scrubbed(kept[at], launch)


def _scrubbed(script: str, launch: Launch) -> str:
    """Shell text with each secret replaced by its variable."""
    found = dict.fromkeys(_TOKEN.findall(script), "HF_TOKEN")
    for name, flag, value in _IN_SCRIPT.findall(script):
        if secrets_in([flag, value] if flag else (), {name: value}):
            found[value] = name or _variable_for(flag)
    for value, name in found.items():
        while launch.env.setdefault(name, value) != value:
            name = f"OTHER_{name}"
        script = re.sub(rf"(?<![\w-])('?){re.escape(value)}\1(?![\w-])", f"${{{name}}}", script)
    return script
