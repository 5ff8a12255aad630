"""What an ordinary user cannot do to a box that serves a model."""

import pytest

from spark_agent.host.paths import SYSTEM
from tests.lab.guest import wait_for

AS_EVE = "runuser -u eve --"
HOLD_THE_SOCKET = f"""
import socket, time
held = [socket.socket(socket.AF_UNIX) for _ in range(300)]
for each in held:
    each.connect("{SYSTEM.socket}")
print("holding", flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def box(owner):
    owner.run("useradd --create-home eve")
    owner.guest.write(f"{SYSTEM.workers}/model.env", "TOKEN=s3cret-token\n", 0o600)
    pid = owner.start("model", beside=["hog", "gpu", 2000, 0, 0])["pid"]
    yield owner
    assert owner.worker("model")["pid"] == pid


def test_no_file_can_be_written_and_no_log_or_secret_read(box):
    folders = f"{SYSTEM.etc} {SYSTEM.state} {SYSTEM.run} /usr/lib/spark-agent/bin"
    assert box.guest.attempt(f"{AS_EVE} find {folders} -writable").stdout.split() == [SYSTEM.socket]
    search = f"grep -rlas -e s3cret -e 'engine: loading' {folders}"
    assert len(box.run(search).split()) >= 2
    assert box.guest.attempt(f"{AS_EVE} {search}").stdout == ""


def test_a_user_who_hoards_connections_shuts_out_neither_root_nor_another_user(box):
    box.guest.write("/home/eve/hold.py", HOLD_THE_SOCKET)
    box.run("systemd-run -q --unit hoard --uid eve python3 /home/eve/hold.py")
    wait_for(lambda: "holding" in box.run("journalctl -u hoard -o cat"), "the connections")
    for user in "root", "nobody":
        assert box.ask("status", user=user)["supervisor"]["running"]
    box.run("systemctl stop hoard")


def test_a_runaway_that_calls_itself_tmux_dies_in_place_of_the_model(box):
    box.run("install /usr/local/bin/hog /home/eve/tmux")
    assert box.guest.attempt(f"{AS_EVE} /home/eve/tmux gpu 10 200 9999").returncode != 0
    (incident,) = wait_for(box.incidents, "the incident")
    assert incident["cause"] == "guard-kill" and "tmux" in incident["summary"]
    assert "Out of memory" not in box.run("dmesg")
