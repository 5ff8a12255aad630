"""A secret planted in a worker's environment, argv and log appears in nothing that the agent gives out."""

import json
import tarfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tests.harness import PUPPET, free_port, tell, wait_for
from tests.observe.receiver import TOKEN, Receiver, write_targets

# They have no shape that gives them away: only their place does.
IN_ENV_FILE, IN_ENV_TABLE, IN_ARGV, IN_ASSIGNMENT = (f"planted-{n}-tulip" for n in range(4))
ONLY_IN_LOG = "hf_planted4tulipAAAAAAAAAAAAAAAAAAAA"
SECRETS = (IN_ENV_FILE, IN_ENV_TABLE, IN_ARGV, IN_ASSIGNMENT, ONLY_IN_LOG)
PROMPT = "my-private-question"


def test_a_planted_secret_reaches_no_command_metric_alert_or_bundle(agent, tmp_path, monkeypatch, request):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    receiver, port, metrics_port = Receiver().up(), free_port(), free_port()
    request.addfinalizer(receiver.down)
    write_targets(agent, phone=receiver.url)
    (agent.home / "etc/agent.toml").write_text(
        f'metrics.port = {metrics_port}\nalerts = {{group_wait = "10ms", gap = "10ms"}}\n'
    )
    command = ["env", f"WANDB_TOKEN={IN_ASSIGNMENT}", *PUPPET, "--port", port, "--api-key", IN_ARGV]
    agent.write_worker("qwen", command, port=port, env={"HF_TOKEN": IN_ENV_TABLE})
    (agent.workers / "qwen.env").write_text(f"HUB={IN_ENV_FILE}\n")
    (agent.workers / "broken.toml").write_text(f'command = "serve --api-key {IN_ARGV}\n')
    agent.write_worker("missing", ["/no/such/program", f"--api-key={IN_ARGV}"], restart={"hold_after": 1})
    agent.start().await_worker("qwen")
    assert tell(port, "env HUB") == IN_ENV_FILE

    tell(port, f"say INFO Received request 1: prompt: '{PROMPT}', params: none")
    tell(port, f"say RuntimeError: cannot log in with {' or '.join(SECRETS)}")
    tell(port, "exit 1")
    agent.await_worker("qwen", restarts=1)
    receiver.await_line("qwen")
    incident = str(agent.incidents("qwen")[0]["id"])
    wait_for(lambda: agent.call("status")["metrics"]["url"], "the metrics")
    bundle, raw_log = tmp_path / "bundle.tar.gz", tmp_path / "raw.log"
    raw_log.write_text(
        f"ValueError: No available memory for the cache blocks. --api-key {IN_ARGV} {ONLY_IN_LOG}\n"
    )

    commands = [
        *(
            "status",
            "status --json",
            "status qwen",
            "top --once",
            "top --json",
            "logs qwen",
            "incidents --json",
        ),
        *(f"explain {incident}", f"explain {incident} --json", f"explain --log {raw_log}", "check", "reload"),
        *("doctor --json", "alerts --json", "start missing", f"bundle -o {bundle}"),
        f"add copy --dry-run --json -e HF_TOKEN={IN_ENV_TABLE} -- vllm serve m --api-key {IN_ARGV}",
        f"add copy --dry-run -e HF_TOKEN={IN_ENV_TABLE} -- vllm serve m --api-key {IN_ARGV}",
    ]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda words: agent.cli(*words.split(), code=None), commands)
        outputs = {words: done.stdout + done.stderr for words, done in zip(commands, results, strict=True)}
    with tarfile.open(bundle) as tar:
        bundled = {member.name: tar.extractfile(member).read().decode() for member in tar}
    outputs |= bundled | {
        "metrics": urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics").read().decode(),
        "alerts": json.dumps(receiver.messages),
        "the agent's log": agent.log(),
        "the incidents": json.dumps(agent.incidents()),
    }

    assert not [words for words in commands if not outputs[words] or "Usage:" in outputs[words]]
    for quoting in "logs qwen", f"explain {incident} --json", "spark-agent-bundle/logs/qwen.log":
        assert "cannot log in with [redacted]" in outputs[quoting]
    assert not [(where, s) for where, text in outputs.items() for s in (*SECRETS, TOKEN) if s in text]
    # The database keeps the worker file as it was written, for rollback, and no other secret.
    database = agent.home / "state/state.db"
    assert database.stat().st_mode & 0o077 == 0
    assert not [s for s in (IN_ENV_FILE, ONLY_IN_LOG, TOKEN) if s.encode() in database.read_bytes()]
    assert PROMPT in outputs["logs qwen"] and PROMPT not in "".join(bundled.values())
