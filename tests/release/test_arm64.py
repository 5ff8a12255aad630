"""The package for DGX OS, under systemd on an emulated arm64 machine with Python 3.12."""

import subprocess
from pathlib import Path

import pytest

from tests.lab import prepared
from tests.lab.guest import CACHE

HERE = Path(__file__).parent
UNIT = """
[Unit]
Requires=multi-user.target
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStart=/bin/sh /on-arm64.sh
StandardOutput=file:/dev/console
"""


@pytest.mark.timeout(3600)
def test_it_installs_supervises_guards_and_is_purged(tmp_path):
    image, disk = CACHE / "arm64", tmp_path / "disk"
    subprocess.run([HERE / "build-arm64-image", image], check=True)
    subprocess.run(["cp", "--sparse=always", image / "base.raw", disk], check=True)
    # Or the guest would replay its journal over the files written below. Exit code 1 says that it did work.
    assert subprocess.run(["e2fsck", "-fy", disk], check=False).returncode <= 1
    (tmp_path / "unit").write_text(UNIT)
    files = {
        prepared.build("arm64", "3.12"): Path("/spark-agent.deb"),
        HERE / "on-arm64.sh": Path("/on-arm64.sh"),
        tmp_path / "unit": Path("/etc/systemd/system/owner.service"),
    }
    orders = "".join(f'cd {to.parent}\nwrite "{source}" {to.name}\n' for source, to in files.items())
    subprocess.run(["debugfs", "-w", "-f", "-", disk], input=orders, text=True, check=True)

    boot = [HERE / "boot-arm64", image / "vmlinuz", disk, "systemd.unit=owner.service systemd.show_status=0"]
    with (tmp_path / "console").open("w+", errors="replace") as console:
        try:
            subprocess.run(boot, stdout=console, check=True, timeout=1800)
        finally:
            disk.unlink()
            console.seek(0)
            print(said := console.read())
    assert "every step has passed" in said
