"""One incident for a whole group: who failed first, and every rank's log."""

from dataclasses import replace

from spark_agent.model.causes import Cause, Diagnosis
from spark_agent.model.events import Ended
from spark_agent.model.group import Failure
from spark_agent.policy.group import first_failure
from spark_agent.supervisor.group.head import Head
from spark_agent.supervisor.group.member import Member

_LINES_PER_RANK = 80


def _of_this_start(head: Head, member: Member) -> bool:
    return member.report.slot.number == head.number and member.report.ended


def judge(head: Head, own: Failure | None, lost: list[str]) -> Ended:
    """`own` is rank 0's failure, if it had one. `lost` names the peers that had dropped out by then."""
    failures = [own] if own else []
    gone = []
    for rank, member in enumerate(head.members, 1):
        report = member.report
        if _of_this_start(head, member) and report.failure:
            failures.append(Failure(member.name, rank, member.failed_at_s, report.failure, report.was_frozen))
        elif member.is_silent or member.name in lost:
            gone.append(f"rank {rank} on {member.name}")
    first = first_failure(failures) if failures else None
    if first is None or (gone and first.diagnosis.cause is not Cause.GUARD_KILL):
        summary = f"{' and '.join(gone) or 'a rank'} went away: a reboot, a power cut or a broken link"
        evidence = first.diagnosis.evidence if first else ()
        remedy = "The group returns by itself when every node is back."
        return Ended(Diagnosis(Cause.PEER_LOST, summary, evidence, remedy), "waiting for its peers")
    # A stall shows at rank 0, whichever rank is stuck.
    unplaced = first.diagnosis.cause is Cause.HANG and first.rank == 0 and not first.was_frozen
    who = (
        "the group hung, and no rank stands out"
        if unplaced
        else f"rank {first.rank} on {first.node} failed first"
    )
    others = (f"then rank {f.rank} on {f.node}: {f.diagnosis.summary}" for f in failures if f is not first)
    summary, evidence = f"{who}: {first.diagnosis.summary}", (*first.diagnosis.evidence, *others)
    return Ended(replace(first.diagnosis, summary=summary, evidence=evidence))


def all_logs(head: Head, own: list[str]) -> list[str]:
    tails = [(head.node, own)]
    for member in head.members:
        tails.append(
            (member.name, member.report.log_tail if _of_this_start(head, member) else ["(unreachable)"])
        )
    return [
        line
        for rank, (name, tail) in enumerate(tails)
        for line in (f"== rank {rank} on {name} ==", *(line[:500] for line in tail[-_LINES_PER_RANK:]))
    ]
