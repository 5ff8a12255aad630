"""Each test has a fault and its harmless look-alike."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from spark_agent.doctor.machine import Answer
from tests.doctor.spark import TWINS

FIRST, SECOND = TWINS
FATAL = "pcieport 0000:00:00.0: AER: Uncorrectable (Fatal) error message received from 0000:00:00.0"


def test_twins_with_two_mtus_fail_and_1500_everywhere_does_not(spark):
    spark.cable(replace(FIRST, mtu=1500), replace(SECOND, mtu=1500))
    spark.check("mtu", "pass")
    spark.cable(replace(FIRST, mtu=1500), SECOND)
    spark.check("mtu", "fail", "enp1s0f1np1 1500", "netplan")


def test_a_peer_that_drops_large_frames_is_told_from_one_that_is_off(spark):
    spark.cable()
    spark.write("/proc/net/arp", "IP address\n192.168.100.2  0x1  0x2  4c:bb:47:00:00:02  *  enp1s0f1np1\n")
    spark.check("mtu", "pass")
    assert not spark.commands, "nothing is sent before a peer is added"
    spark.configure("peers/spark2.toml", 'host = "spark2"')
    spark.answers["ping",] = Answer(0, "")
    spark.check("mtu", "pass", "both ends")
    spark.answers["ping", "-s8972"] = Answer(1, "")
    spark.check("mtu", "fail", "192.168.100.2", "9000")
    spark.answers["ping",] = Answer(1, "")
    spark.check("mtu", "pass")


def test_the_mtu_that_a_peer_last_had_is_compared_on_the_same_subnet(spark):
    spark.cable()
    saved = Path(spark.paths.state, "peer-links/spark2.json")
    saved.parent.mkdir(parents=True)
    for address, outcome in ("10.0.0.2/24", "pass"), ("192.168.100.2/24", "fail"):
        saved.write_text(
            json.dumps({"version": 1, "links": [asdict(replace(FIRST, mtu=1500, address=address))]})
        )
        spark.check("mtu", outcome)


@pytest.mark.parametrize(
    ("pinned", "address_at", "outcome"),
    [("3", 3, "pass"), ("4", 4, "pass"), ("-1", 4, "pass"), ("3", 4, "fail"), ("", 3, "fail")],
)
def test_a_pinned_gid_index_fails_once_it_has_moved(spark, pinned, address_at, outcome):
    spark.cable()
    for link in TWINS:
        spark.gids(link.rdma_device, address_at)
    spark.process(400, "vllm", env={"NCCL_IB_GID_INDEX": pinned})
    spark.check("gid-index", outcome)


def test_a_stale_gid_counts_only_on_a_device_that_is_used(spark):
    spark.cable()
    spark.gids(SECOND.rdma_device, 4)
    spark.configure("workers/w.toml", 'command = "vllm serve m"\nenv.NCCL_IB_GID_INDEX = 3')
    spark.check("gid-index", "fail", "worker w", "roceP2p1s0f1")
    spark.configure(
        "workers/w.toml", 'command = "x"\nenv = {NCCL_IB_GID_INDEX = 3, NCCL_IB_HCA = "rocep1s0f1"}'
    )
    spark.check("gid-index", "pass")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"up": False}, "is down"), ({"address": None}, "no IPv4"), ({"address": "192.168.100.9/24"}, "share")],
)
def test_an_unusable_twin_warns_and_the_uncabled_port_does_not(spark, change, words):
    spark.cable()
    spark.check("twins", "pass")
    spark.cable(FIRST, replace(SECOND, **change))
    spark.check("twins", "warn", "enP2p1s0f1np1", words)


@pytest.mark.parametrize(
    ("devices", "outcome"),
    [
        ("rocep1s0f1", "warn"),
        ("^roceP2", "warn"),
        ("=rocep1s0f1:1,roceP2p1s0f1:1", "pass"),
        ("roce", "pass"),
        ("^=rocep1s0f0", "pass"),
    ],
)
def test_a_twin_left_out_of_nccls_list_warns(spark, devices, outcome):
    spark.cable()
    spark.write("/etc/nccl.conf", f"NCCL_IB_HCA={devices}\n")
    spark.check("twins", outcome)


def test_a_lost_connectx_is_told_from_no_cable_the_power_notice_and_another_devices_error(spark):
    spark.check("connectx", "skipped", "no cable")
    spark.cable()
    spark.log("mlx5_core 0000:01:00.0: Detected insufficient power on the PCIe slot (27W).")
    spark.log(FATAL.replace("0000:", "0004:"), FATAL.replace("Uncorrectable (Fatal)", "Correctable"))
    spark.check("connectx", "pass")
    spark.log(FATAL, "pcieport 0000:00:00.0: AER: device recovery successful")
    spark.check("connectx", "pass")
    spark.log(FATAL, "watchdog: BUG: soft lockup - CPU#3 stuck for 26s! [irq/150-aerdrv:412]")
    spark.check("connectx", "fail", "soft lockup", "Power the box off")


def test_a_missing_connectx_warns_only_if_a_worker_needs_it(spark):
    spark.configure("workers/w.toml", 'command = "vllm serve m"\npeers = ["spark2"]')
    spark.check("connectx", "warn", "cable")
