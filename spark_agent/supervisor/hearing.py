"""Hearing the agent's own events on its loop."""

import asyncio
import contextlib

from structlog.typing import EventDict

from spark_agent.report import journal


def hear_events(listener: journal.Listener) -> None:
    """The listener is called in the loop's next turn: an event may come from a thread, or mid-change."""
    loop = asyncio.get_running_loop()

    def hand_over(level: str, event: EventDict) -> None:
        if "kind" in event:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(listener, level, event)

    journal.listen(hand_over)
