"""Workers as transient systemd services."""

import asyncio
import contextlib
import os
import pwd
import re
from pathlib import Path

from spark_agent.config.load import WorkerFile
from spark_agent.host import systemd
from spark_agent.host.files import replace_file
from spark_agent.host.paths import Paths
from spark_agent.runtimes.base import WORKER_OOM_SCORE, CannotLaunch, Instance, Progress, Unavailable
from spark_agent.runtimes.logfile import LogFile
from spark_agent.runtimes.on_host import RUN_VARIABLE, HostInstance, host_command

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/cuda/bin"
_CLD_EXITED = "1"


def _unit(name: str) -> str:
    return f"spark-worker-{name}.service"


def environment_file(environment: dict[str, str]) -> str:
    """Inside double quotes systemd gives a meaning to these four characters, and only to them."""
    escaped = {name: re.sub(r'([\\"`$])', r"\\\1", value) for name, value in environment.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


class Service(HostInstance):
    def __init__(self, unit: str, run_id: str, pid: int, log: LogFile) -> None:
        super().__init__(run_id, pid, f"/system.slice/{unit}", log)
        self._unit = unit

    async def exit_code(self) -> int | None:
        with contextlib.suppress(systemd.SystemdError):
            for _ in range(20):  # we may have seen the exit before systemd has
                shown = await systemd.show(self._unit, "MainPID", "ExecMainCode", "ExecMainStatus")
                if shown["ExecMainCode"] not in ("", "0"):
                    return int(shown["ExecMainStatus"]) * (1 if shown["ExecMainCode"] == _CLD_EXITED else -1)
                if shown["MainPID"] in ("", "0"):
                    break
                await asyncio.sleep(0.05)
        return None

    async def clear(self) -> None:
        with contextlib.suppress(systemd.SystemdError):
            await systemd.command("systemctl", "stop", self._unit)
            await systemd.command("systemctl", "reset-failed", self._unit)
        await super().clear()


class SystemdRuntime:
    name = "systemd"
    outlives_agent = True

    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    async def find(self, name: str) -> Instance | None:
        try:
            shown = await systemd.show(_unit(name), "LoadState", "MainPID", "Environment")
        except systemd.SystemdError as error:
            raise Unavailable(f"systemd: {error}") from None
        mark = re.search(rf"{RUN_VARIABLE}=(\w+)", shown["Environment"])
        if shown["LoadState"] != "loaded" or not mark:
            return None
        return Service(_unit(name), mark[1], int(shown["MainPID"]), LogFile.of(self._paths, name))

    async def fetch(self, file: WorkerFile, on_percent: Progress) -> None:
        return None

    async def launch(self, file: WorkerFile, run_id: str, image_id: str | None) -> Instance:
        home = pwd.getpwuid(os.geteuid()).pw_dir
        command = host_command(file, run_id, {"PATH": _PATH, "HOME": home, "LANG": "C.UTF-8"}, "/")
        log = LogFile.of(self._paths, file.name)
        # A file, because any user can read a unit's Environment= and systemd-run's argv.
        variables = Path(self._paths.run, "runs", f"{file.name}.env")
        properties = {
            "Description": f"spark-agent worker {file.name}",
            "Type": "exec",
            "RemainAfterExit": "yes",  # keeps the exit code for us
            "Slice": "system.slice",
            "Environment": f"{RUN_VARIABLE}={run_id}",
            "EnvironmentFile": variables,
            "StandardOutput": f"append:{log.path}",
            "StandardError": "inherit",
            "WorkingDirectory": command.workdir,
            "OOMScoreAdjust": WORKER_OOM_SCORE,
            "TimeoutStopSec": f"{file.worker.stop_timeout_s:.3f}",  # at shutdown, when systemd stops it
            "LimitNOFILE": 524288,
            "LimitMEMLOCK": "infinity",  # for pinned buffers and RDMA
            **({"User": command.account.pw_name} if command.account else {}),
        }
        program, *arguments = command.argv
        try:
            log.create()
            replace_file(str(variables), environment_file(command.environment).encode(), mode=0o600)
            code, output = await systemd.command(
                "systemd-run",
                "--quiet",
                f"--unit={_unit(file.name)}",
                *(f"--property={name}={value}" for name, value in properties.items()),
                "--",
                program,
                *(argument.replace("$", "$$") for argument in arguments),
            )
        except (OSError, systemd.SystemdError) as error:
            raise Unavailable(f"systemd: {error}") from None
        finally:
            variables.unlink(missing_ok=True)
        service = await self.find(file.name)
        if service and not code:
            return service
        if await systemd.machine_is_stopping():
            raise Unavailable("the machine to come back")
        if service and service.run_id == run_id:
            await service.clear()
        summary = f"systemd could not start it: {output.splitlines()[0] if output else 'its unit is gone'}"
        raise CannotLaunch(summary, f"See: journalctl -u {_unit(file.name)}", restart_helps=True)
