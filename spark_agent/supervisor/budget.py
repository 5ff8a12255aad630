"""A configuration's memory: what it plans, what it has been seen to take, and whether it fits now."""

import os
import time

from spark_agent.config.load import WorkerFile
from spark_agent.config.mounts import host_path
from spark_agent.host.meminfo import MEMINFO, kib, read_meminfo, read_small
from spark_agent.model.guard_report import Consumer
from spark_agent.model.roster import Envelope
from spark_agent.policy import admission
from spark_agent.policy.envelope import memory_key, widened
from spark_agent.policy.plan import Plan, plan_of
from spark_agent.supervisor.services import Services

_KEPT_ENVELOPES = 8
# A level counts as healthy only once the worker has outlived it by this long.
_PROOF_S = 600


def room_mib(services: Services, name: str) -> int:
    """MemAvailable, plus all ordinary memory, plus the others' GPU memory.

    Ordinary memory returns when its process ends. What comes late is GPU and shared memory, and this
    figure moves with little else, whatever the neighbours do meanwhile.
    """
    meminfo, guard = read_small(MEMINFO), services.guard.status
    others = (c for c in (guard.consumers if guard else ()) if (c.kind, c.name) != ("worker", name))
    ordinary_kib = kib(meminfo, b"MemAvailable") + kib(meminfo, b"AnonPages")
    return ordinary_kib // 1024 + sum(other.gpu_mib or 0 for other in others)


class Budget:
    def __init__(self, services: Services, file: WorkerFile, image_id: str | None) -> None:
        self._services, self._file = services, file
        self._notes = services.worker_notes(file.name)
        worker = file.worker
        self._key = memory_key(image_id, worker.command, worker.env)
        self._argv_plan = plan_of(worker.command, read_meminfo().total_mib, self._file_mib)
        learned = (self._notes.get("envelopes") or {}).get(self._key)
        self.envelope = Envelope(*learned["envelope"]) if learned else None
        self._last_peak_mib: int | None = learned["last_peak_mib"] if learned else None
        self._at_readiness: Envelope | None = None
        self._on_trial: tuple[float, Envelope] | None = None

    def follow(self, file: WorkerFile) -> None:
        self._file = file

    @property
    def plan(self) -> Plan | None:
        declared_mib = self._file.worker.memory.plan_mib
        return Plan(declared_mib, is_open=False) if declared_mib else self._argv_plan

    @property
    def plan_mib(self) -> int | None:
        return self.plan.mib if self.plan else None

    def _file_mib(self, path: str) -> int | None:
        try:
            return os.stat(host_path(self._file.worker, path) or "").st_size >> 20
        except OSError:
            return None

    def need_mib(self) -> int | None:
        guard, total_mib = self._services.guard.status, read_meminfo().total_mib
        limit_mib, floor_mib = self._file.worker.memory.limit_mib, guard.last_floor_mib if guard else 0
        return admission.need_mib(self.plan_mib, limit_mib, self._last_peak_mib, total_mib, floor_mib)

    def shortfall(self) -> str | None:
        if not self._services.settings.admission.enabled:
            return None
        memory, guard = read_meminfo(), self._services.guard.status
        claims = {c.name: c.usage_mib for c in guard.consumers} if guard else {}
        for run in self._services.runs.values():
            own = run.budget.envelope.serving_mib if run.budget.envelope else 0
            claims[run.name] = max(claims.get(run.name, 0), run.budget.plan_mib or own)
        return admission.shortfall(self.need_mib(), memory.available_mib, memory.total_mib, claims)

    def learn(self, consumer: Consumer) -> None:
        """Called with fresh figures while the worker serves."""
        seen = Envelope(consumer.start_peak_mib, consumer.usage_mib, consumer.lowest_available_mib)
        now_s = time.monotonic()
        if self._on_trial is None:
            # After a restart of the guard the peak is unknown, and given as 0.
            self._last_peak_mib = consumer.start_peak_mib or self._last_peak_mib or consumer.usage_mib
            self._at_readiness = widened(self.envelope, seen._replace(start_peak_mib=self._last_peak_mib))
            self._keep(self._at_readiness)
        elif now_s - self._on_trial[0] >= _PROOF_S:
            self._keep(widened(self.envelope, self._on_trial[1]))
        else:
            return
        self._on_trial = now_s, seen

    def distrust_this_run(self) -> None:
        """It leaked, so the levels it passed on the way were not healthy ones."""
        if self._at_readiness:
            self._keep(self._at_readiness)

    def _keep(self, envelope: Envelope) -> None:
        self.envelope = envelope
        others = [item for item in (self._notes.get("envelopes") or {}).items() if item[0] != self._key]
        learned = {"envelope": envelope, "last_peak_mib": self._last_peak_mib}
        self._notes.put("envelopes", dict([*others, (self._key, learned)][-_KEPT_ENVELOPES:]))
