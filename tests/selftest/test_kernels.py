"""The kernels' own source, with the warp emulated on the CPU."""

import ctypes
import re
import struct

import pytest

from spark_agent.selftest import cubins, cuda, every_sm, speed, trials
from spark_agent.selftest.nvml import Nvml
from tests.selftest import gpu

# By lane: a0 to a3, b0, b1 and the two words of scales; then d0 to d3. From CUTLASS's layouts.
WORKED_VECTOR = {
    0: ("9D229588 AB5FCC29 5141EA28 32B73389 C0571786 593FEDC7 30304040 38343C30",
        (-101.53125, 80.4375, -120.78125, -165.34375)),
    1: ("B22BD3F5 3CCFEC9C F5283D09 F252E7AA EC346D89 A8C05460 303C303C 38343C30",
        (-20.3125, -166.25, 117.21875, 68.25)),
    2: ("EDBF59BB C108B96F 22F9BF01 106C3D65 E413A916 40C2BBC0 30304040 38343C30",
        (-51.9375, 9.25, 41.65625, -16.875)),
    3: ("5144D2A4 7E1FEB5B F2DCD4B1 7A3400C3 8DDB718B 5142246D 303C303C 38343C30",
        (56.46875, -83.75, 109.15625, -19.8125)),
    13: ("5D563756 B1141394 2F302345 BF73A5E3 9EA2BF52 6E79B211 38384034 30383C38",
        (-173.34375, -46.9375, 8.84375, -8.0)),
}  # fmt: skip


@pytest.fixture
def emulator(fake_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY", str(gpu.library()))
    library = ctypes.CDLL(cuda.LIBRARY)
    library.fake_count_launches_anew()
    return library


def loaded(source):
    device = cuda.Device()
    device.open()
    return device, device.load(cubins.cubin_path(source, cubins.TARGETS[source][0]).read_bytes())


def check(source="native", products=None, rounds=1):
    return every_sm.check(source, "it is", *loaded(source), products or trials.gemm_trials(), rounds)


def test_each_lane_holds_the_registers_of_the_worked_vector(emulator):
    known = trials.gemm_trials()[0]
    assert check(products=[known]).outcome == "pass"
    answer = struct.unpack("<128f", known.expected)
    for lane, (registers, results) in WORKED_VECTOR.items():
        held = (ctypes.c_uint32 * 8)()
        emulator.fake_registers(lane, held)
        assert " ".join(f"{word:08X}" for word in held) == registers
        assert tuple(answer[2 * lane + offset] for offset in (0, 1, 64, 65)) == results


@pytest.mark.parametrize("source", ["native", "portable"])
def test_every_product_is_bit_exact_on_every_sm(emulator, fake_gpu, source):
    fake_gpu(sms=3)
    assert check(source).detail == "it is bit-exact on all 3 SMs, 1 times over"


def test_the_conversions_are_exact_and_put_the_first_source_in_the_high_nibble(emulator, fake_gpu):
    decode, encode = trials.conversion_trials()
    assert struct.unpack_from("<I", decode.expected, 4 * 0xA3) == (0xBC003E00,)
    assert check(products=[decode, encode]).outcome == "pass"
    fake_gpu(swap_cvt=1)
    assert (
        "gave 0x3 for the encoding of 0 (low) and 1.5 (high), where 0x30 is"
        in check(products=[encode]).detail
    )


@pytest.mark.parametrize("fault", ["swap_nibbles", "wrong_scale_lane"])
def test_a_swapped_nibble_and_a_wrong_scale_lane_are_caught(emulator, fake_gpu, fault):
    fake_gpu(**{fault: 1})
    found = check()
    assert found.outcome == "fail"
    assert re.search(r"SM 0 gave -?[\d.]+ for element \[0\]\[0\] .*, where -101.53125 is right", found.detail)
    assert found.detail.endswith("on SM 0 and 7")


def test_one_flipped_bit_in_a_late_round_is_named_with_its_sm_element_and_values(emulator, fake_gpu):
    fake_gpu(flip_in_launch=2 * len(trials.gemm_trials()) + 5)
    found = check(rounds=4)
    assert (found.outcome, found.detail) == (
        "fail",
        "in round 3 of 4, SM 7 gave -279.1875305175781 for element [0][3] of the 1x64x1024 product (random), "
        "where -279.1875 is right; it is the only wrong value",
    )


def test_a_kernel_that_never_ran_cannot_pass(emulator, fake_gpu):
    fake_gpu(dead=1)
    found = check("portable")
    assert found.outcome == "fail"
    assert "a warp that never finished gave nan" in found.detail


def test_an_sm_that_is_never_reached_is_inconclusive(emulator, fake_gpu):
    fake_gpu(idle_sms=1)
    found = check(products=trials.gemm_trials()[:1])
    assert found.outcome == "inconclusive"
    assert "only 1 of 2 SMs" in found.detail


def test_minus_zero_is_as_good_as_zero():
    trial = trials.gemm_trials()[1]
    assert trial.expected[:4] == bytes(4)
    assert not every_sm._mismatch(trial, struct.pack("<f", -0.0) + trial.expected[4:], [(0, 0)] * trial.warps)


def test_speed_is_worked_out_from_the_gpus_own_counters(emulator, fake_gpu):
    fake_gpu(mhz=2100, gb_s=200)
    device, native = loaded("native")
    clock_mhz, mmas_per_s, _ = speed.under_load(device, native, Nvml())
    assert clock_mhz == pytest.approx(2100)
    # The emulator takes 2e7 cycles for a round, in which each of 2 x 16 warps makes 8.
    assert mmas_per_s == pytest.approx(2 * 16 * 8 * 2100e6 / 2e7)
    assert speed.bandwidth_gb_s(*loaded("portable"), 2**20) == pytest.approx((200, 220))


def test_memory_that_loses_a_bit_is_caught_by_the_bandwidth_kernel(emulator, fake_gpu):
    fake_gpu(bad_memory=1)
    with pytest.raises(speed.WrongResult, match="1 MiB of GPU memory add up to"):
        speed.bandwidth_gb_s(*loaded("portable"), 2**20)
