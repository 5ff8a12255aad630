"""After a kill: waiting for the victim to die, and for its memory."""

from collections.abc import Sequence
from typing import NamedTuple

from spark_agent.model.memory import Action, Candidate, Memory
from spark_agent.model.text import duration_text, size_text
from spark_agent.policy.thresholds import Thresholds

PATIENCE_S = 15.0  # killing a live GPU container took 3.7 s


class _Kill(NamedTuple):
    action: Action
    victim: Candidate
    at_s: float
    room_mib: float


class Aftermath:
    def __init__(self) -> None:
        self.condemned: set[str] = set()  # killed, and still there
        self.awaited: list[_Kill] = []

    def add(self, action: Action, victim: Candidate, candidates: Sequence[Candidate], memory: Memory) -> None:
        self.condemned.add(victim.key)
        self.awaited.append(_Kill(action, victim, memory.at_s, _room_mib(victim, candidates, memory)))

    def review(self, candidates: Sequence[Candidate], memory: Memory, limits: Thresholds) -> list[Action]:
        self.condemned.intersection_update(c.key for c in candidates)
        reports = []
        for kill in tuple(self.awaited):
            victim, waited_s = kill.victim, memory.at_s - kill.at_s
            missing_mib = victim.usage_mib - (_room_mib(victim, candidates, memory) - kill.room_mib)
            if victim.key in self.condemned:
                trouble = (
                    "it is still there. A process inside the GPU driver ignores signals; if it stays, reboot"
                )
            elif missing_mib > max(victim.usage_mib / 2, limits.last_floor_mib):
                trouble = (
                    f"{size_text(missing_mib)} of its {size_text(victim.usage_mib)} has not come back. "
                    "Look for its files in /dev/shm; the GPU driver may also keep freed pages"
                )
            else:
                self.awaited.remove(kill)
                continue
            if waited_s >= PATIENCE_S:
                self.awaited.remove(kill)
                evidence = f"{victim.name} was killed {duration_text(waited_s)} ago, but {trouble}"
                reports.append(Action("stuck", kill.action.rule, victim, evidence))
        return reports


def _room_mib(victim: Candidate, candidates: Sequence[Candidate], memory: Memory) -> float:
    """Headroom with the others' usage added back, so that their growth is not taken for its leak."""
    return memory.headroom_mib + sum(c.usage_mib for c in candidates if c.key != victim.key)
