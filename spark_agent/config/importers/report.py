"""A draft as `add --json` describes it. No secret is in it."""

from typing import Any

from spark_agent.config.importers import commands, credentials, gaps, group
from spark_agent.config.importers.draft import Draft
from spark_agent.config.importers.repair import REPAIRS
from spark_agent.report.redact import MASK, Redactor, secrets_in


def report_of(draft: Draft, warnings: list[str]) -> dict[str, Any]:
    launch = draft.launch
    original = (launch.container or {}).get("command", ())
    hidden = [*draft.secrets.values(), *secrets_in(original, {})]
    hidden = [value for value in hidden if not credentials.is_placeholder(value)]
    redactor = Redactor(hidden)

    def safe(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: safe(item) for key, item in value.items()}
        if isinstance(value, list):
            return [safe(item) for item in value]
        return (
            MASK
            if value in hidden
            else redactor.redact(gaps.shown(value))
            if isinstance(value, str)
            else value
        )

    def variables(env: dict[str, str]) -> dict[str, str | None]:
        return {
            name: None
            if name in draft.unresolved
            else MASK
            if name in draft.secrets and value in hidden
            else value
            for name, value in env.items()
        }

    rank_args = group.rank_args(launch, draft.engine)
    argv = [gaps.shown(word) for word in launch.argv]
    repairs = [repair for repair in REPAIRS if repair in launch.repairs]
    mended = [f"Mended: {'; '.join(REPAIRS[repair] for repair in repairs)}."] * bool(repairs)
    return {
        "format": launch.format,
        "engine": draft.engine,
        "image": launch.image and gaps.shown(launch.image),
        "model": commands.model_of(argv),
        "port": draft.port,
        "nodes": launch.nodes,
        "peers": draft.peers,
        "ray": group.uses_ray(launch),
        "env": variables(launch.env),
        "added_env": variables({k: v for k, v in launch.environment.items() if k not in launch.env}),
        "defaults": draft.defaults,
        "secrets": [name for name, value in launch.environment.items() if credentials.is_secret(name, value)],
        "unresolved": draft.unresolved,
        "missing": safe(launch.missing),
        "argv": argv + next(iter(rank_args), []),
        "rank_args": rank_args,
        "mods": launch.mods,
        "hooks": launch.hooks,
        "container": safe(launch.container),
        "cwd": safe(launch.cwd),
        "repairs": repairs,
        "warnings": [*safe(mended + list(dict.fromkeys(launch.notes))), *warnings],
        "file": draft.text,
    }
