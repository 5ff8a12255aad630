"""A launch across several Sparks: its peers, and the flags that each rank gets."""

from spark_agent.config.importers import commands
from spark_agent.config.importers.launch import Launch
from spark_agent.config.importers.request import Request
from spark_agent.engines.arguments import has_flag, option, port_number
from spark_agent.model.errors import BadInput

# The agent picks the head's address and port at each start. In a report, an address reserved for
# documentation and the original's port stand for them.
HEAD_STAND_IN = "192.0.2.1"
_RANK_FLAGS = ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--dist-init-addr")
_PER_NODE = ("VLLM_HOST_IP", "RAY_NODE_IP_ADDRESS", "RAY_OVERRIDE_NODE_IP_ADDRESS", "NODE_IP")


def uses_ray(launch: Launch) -> bool:
    return launch.nodes > 1 and option(launch.argv, {}, commands.BACKEND_FLAG) == "ray"


def size_pasted_launch(launch: Launch, request: Request) -> None:
    """A command that names its own rank stays one rank, unless the owner asks for the whole group."""
    own_count = option(launch.argv, {}, "--nnodes") or "1"
    launch.nodes = request.wanted_nodes or 1
    if launch.nodes == 1 and own_count != "1":
        launch.notes.append(
            f"It is one rank of {own_count}, and is restarted alone. For the whole group: --nodes {own_count}"
        )
    if launch.nodes > 1 and has_flag(launch.argv, "--headless"):
        raise BadInput(f"{launch.source}: it is not the head's rank; import the group on the head")


def settle_peers(launch: Launch, engine: str, request: Request) -> list[str]:
    if launch.nodes == 1:
        return []
    launch.master_port = port_number(option(launch.argv, {}, "--master-port")) or launch.master_port
    launch.argv = commands.without(launch.argv, *_RANK_FLAGS)
    if fixed := [name for name in _PER_NODE if name in launch.environment]:
        launch.notes.append(f"Left to the agent, which sets them for each Spark: {', '.join(fixed)}.")
        for variables in launch.launcher_env, launch.env, launch.exported:
            for name in fixed:
                variables.pop(name, None)
    if engine not in ("vllm", "sglang"):
        launch.missing.append("Only vLLM and SGLang run across Sparks here. Use --nodes 1.")
    elif launch.script:
        launch.missing.append("Rank flags cannot be added to its script. Move its other steps into a mod.")
    if launch.docker.get("mods"):
        launch.notes.append("Its mods must be at the same paths on each peer.")
    for name in request.peers:
        if name not in request.known_peers:
            launch.missing.append(
                f"{name} is no peer yet. Add it: spark-agent peer add USER@HOST --name {name}"
            )
    peers = list(dict.fromkeys(request.peers or request.known_peers))[: launch.nodes - 1]
    if len(peers) < launch.nodes - 1:
        launch.missing.append(
            f"It runs on {launch.nodes} Sparks, and only {len(peers) + 1} of them, with this one, "
            f"{'are' if peers else 'is'} known. Add the rest: spark-agent peer add USER@HOST"
        )
    return peers


def rank_args(launch: Launch, engine: str) -> list[list[str]]:
    if launch.nodes == 1 or uses_ray(launch) or engine not in ("vllm", "sglang"):
        return []
    tails, port = [], str(launch.master_port)
    for rank in range(launch.nodes):
        place = ["--nnodes", str(launch.nodes), "--node-rank", str(rank)]
        if engine == "sglang":
            tails.append(["--dist-init-addr", f"{HEAD_STAND_IN}:{port}", *place])
        else:
            tails.append(
                [*place, "--master-addr", HEAD_STAND_IN, "--master-port", port, *["--headless"][:rank]]
            )
    return tails
