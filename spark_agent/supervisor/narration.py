"""A worker's story, for the journal."""

import structlog

from spark_agent.model.events import Adopted, Event, Happened, Order
from spark_agent.model.health import Failed, Ready, RestartDue, Suspect
from spark_agent.model.states import State
from spark_agent.model.text import duration_text
from spark_agent.policy.lifecycle import Life

log = structlog.get_logger()


def tell(name: str, before: Life, event: Event, after: Life) -> None:
    if after.state == before.state:
        return
    say = log.bind(worker=name)
    match event:
        case Adopted():
            say.info(f"{name} was running already; adopted", kind="adopted")
        case Ready() if before.state is State.STARTING:
            say.info(f"{name} is ready after {duration_text(after.since_s - before.since_s)}", kind="ready")
        case Ready():
            say.info(f"{name} is well again", kind="recovered")
        case Suspect(reason):
            say.warning(f"{name} is suspect: {reason}", kind="suspect")
        case Happened.EXITED:
            say.warning(f"{name} exited unasked", kind="death")
        case Failed(diagnosis):
            say.warning(f"{name} has failed ({diagnosis.cause})", kind="death")
        case RestartDue(reason):
            say.info(f"{name} is being restarted: {reason}", kind="restart")
        case Order.STOP | Order.RESTART if after.state is State.STOPPING:
            say.info(f"{name} is stopping, as asked", kind="stopping")
        case Happened.HOST_WELL:
            say.info(f"{name} is no longer held: the host is well", kind="released")
    if after.state is State.STOPPED:
        say.info(f"{name} is stopped", kind="stopped")
    elif after.state is State.HELD:
        lift = "until the host is well" if after.held_for_host else f"until: spark-agent start {name}"
        say.error(f"{name} is held {lift}", kind="held")
