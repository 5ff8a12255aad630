"""The roster, the events and the flight record."""

import json
import os
from pathlib import Path

import pytest

from spark_agent.host import flight_record, guard_files
from spark_agent.host.flight_record import FlightSample, FlightWriter, last_minutes, record_files
from spark_agent.host.paths import under
from spark_agent.host.sensors import Sensors
from spark_agent.model.guard_report import Consumer, GuardEvent
from spark_agent.model.roster import Entry, Envelope, GuardSettings, Roster

QWEN = Entry("qwen", "r1", "serving", 7, limit_mib=9, envelope=Envelope(3, 2, 1))
ROSTER = Roster(GuardSettings(protect=("db",)), (QWEN,))


@pytest.fixture
def paths(tmp_path):
    os.makedirs(guard_files.guard_folder(under(str(tmp_path))))
    return under(str(tmp_path))


def sample(second):
    consumers = (Consumer("qwen", "worker", 5, None, "r1"),)
    return FlightSample(1e9 + second, second, 100, 50, 0, 0.0, consumers=consumers, workers=(QWEN,))


@pytest.mark.parametrize(("version", "read"), [(1, ROSTER), (2, ROSTER), (3, None)])
def test_a_roster_from_the_next_release_is_read(paths, version, read):
    guard_files.write_roster(paths, ROSTER)
    file = Path(guard_files.roster_path(paths))
    document = json.loads(file.read_text()) | {"version": version}
    document["workers"][0]["colour"] = document["settings"]["colour"] = "red"
    del document["workers"][0]["priority"]
    file.write_text(json.dumps(document))
    assert guard_files.read_roster(paths) == read


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 1}', '{"version": 1, "settings": 3, "workers": [{}]}']
)
def test_broken_files_mean_no_roster_and_default_settings(paths, text):
    guard_files.save_settings(paths, ROSTER.settings)
    for path in guard_files.roster_path(paths), f"{paths.state}/guard-settings.json":
        Path(path).write_text(text)
    assert (guard_files.read_roster(paths), guard_files.saved_settings(paths)) == (None, GuardSettings())


def test_events_count_on_across_guards_and_the_newest_are_kept(paths):
    for _ in range(3):
        reporter = guard_files.Reporter(paths)
        for _ in range(70):
            reporter.event(GuardEvent(0, 1.0, "kill", "fall", "a\nb", "", "\u00e9" * 500, 3))
    assert [event.sequence for event in guard_files.read_events(paths, 0)] == list(range(83, 211))
    (last,) = guard_files.read_events(paths, 209)
    assert last.message.startswith("\u00e9" * 200) and last.name == "a\nb"


def test_the_record_is_bounded_and_survives_a_torn_end(paths, monkeypatch):
    monkeypatch.setattr(flight_record, "FILE_BYTES", 2000)
    for boot in range(6):
        writer = FlightWriter(paths, f"boot-{boot}")
        for second in range(45 if boot == 5 else 1):
            writer.append(sample(second))
    with open(record_files(paths, "boot5")[1], "ab") as file:
        file.write(b'{"version":1,"at_un\0\0\0')
    assert last_minutes(paths, "boot-5", minutes=0.1) == [sample(second) for second in range(38, 45)]
    files = list(Path(paths.state, "flight").iterdir())
    assert len(files) == 5 and all(file.stat().st_size < 2400 for file in files)
    assert last_minutes(paths, "never") == []


def test_the_hottest_zone_and_the_fastest_cluster_are_recorded(tmp_path):
    figures = {
        "class/thermal/thermal_zone0/temp": "41000\n",
        "class/thermal/thermal_zone1/temp": "93500\n",
        "class/thermal/thermal_zone2/temp": "",
        "devices/system/cpu/cpufreq/policy0/scaling_cur_freq": "3900000\n",
    }
    for name, text in figures.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    sensors = Sensors(str(tmp_path))
    assert (sensors.board_celsius(), sensors.cpu_clock_mhz()) == (93.5, 3900)
