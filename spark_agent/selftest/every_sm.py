"""Running trials on every SM, and finding which SM got what wrong."""

import array
import contextlib
import math
from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from typing import Any

from spark_agent.model.selftest import Check, Outcome
from spark_agent.selftest.cuda import Device
from spark_agent.selftest.trials import WARP, Trial

_WARPS_A_BLOCK = 8  # an SM has four tensor cores
# Only the scheduler says where a block goes, so larger launches follow while an SM is left out.
_BLOCKS_AN_SM = (4, 16, 16, 16, 16)
_NO_SM = 0xFFFFFFFF
_MOST_SMS_NAMED = 4

Stay = tuple[int, int]  # the SM on which a warp began, and that on which it ended


def check(
    name: str, what: str, device: Device, module: c_void_p, trials: Sequence[Trial], rounds: int
) -> Check:
    """Each trial must be right on each SM in each round. Faults can come and go."""
    sms = least_reached = device.gpu.sms
    for round_number in range(1, rounds + 1):
        for trial in trials:
            reached: set[int] = set()
            for blocks in _BLOCKS_AN_SM:
                output, stays = _launch(device, module, trial, blocks * sms)
                if mismatch := _mismatch(trial, output, stays):
                    return Check(name, Outcome.FAIL, f"in round {round_number} of {rounds}, {mismatch}")
                reached |= {began for began, ended in set(stays) if began == ended != _NO_SM}
                if len(reached) >= sms:
                    break
            least_reached = min(least_reached, len(reached))
    if least_reached < sms:
        detail = f"the results were right, but only {least_reached} of {sms} SMs took part"
        return Check(
            name, Outcome.INCONCLUSIVE, detail, "Stop what shares the GPU, then: spark-agent selftest"
        )
    return Check(name, Outcome.PASS, f"{what} bit-exact on all {sms} SMs, {rounds} times over")


def _launch(device: Device, module: c_void_p, trial: Trial, blocks: int) -> tuple[bytes, list[Stay]]:
    """Computes as many copies of the answer as fill the blocks."""
    copies = math.ceil(blocks * _WARPS_A_BLOCK / trial.warps)
    warps = copies * trial.warps
    with contextlib.ExitStack() as stack:
        inputs = [stack.enter_context(device.buffer(len(data), data)) for data in trial.inputs]
        output = stack.enter_context(device.buffer(copies * len(trial.expected)))
        sm_ids = stack.enter_context(device.buffer(8 * warps))
        device.poison(output, sm_ids)
        grid = math.ceil(warps / _WARPS_A_BLOCK), _WARPS_A_BLOCK * WARP
        device.launch(
            device.kernel(module, trial.kernel), *grid, output, sm_ids, warps, *inputs, *trial.sizes
        )
        ids = memoryview(device.read(sm_ids)).cast("I")
        return device.read(output), list(zip(ids[::2], ids[1::2], strict=True))


def _mismatch(trial: Trial, output: bytes, stays: Sequence[Stay]) -> str | None:
    wrong = _wrong_words(trial, output)
    if not (first := next(wrong, None)):
        return None
    warp, at, got, expected = first
    others = [other[0] for other in wrong]
    show = repr if trial.word_format == "f" else hex
    text = f"{_who(stays[warp])} gave {show(got)} for {trial.name_of(at)}, where {show(expected)} is right"
    if not others:
        return f"{text}; it is the only wrong value"
    sms = sorted({sm for its_warp in {warp, *others} for sm in stays[its_warp]} - {_NO_SM})
    where = f"{len(sms)} SMs" if len(sms) > _MOST_SMS_NAMED else f"SM {' and '.join(map(str, sms))}"
    return f"{text}; {len(others) + 1:,} values are wrong" + (f", on {where}" if sms else "")


def _wrong_words(trial: Trial, output: bytes) -> Iterator[tuple[int, int, Any, Any]]:
    """The warp, the word's place in the answer, its value and the right one. As floats, -0 equals +0."""
    size = len(trial.expected)
    if output == trial.expected * (len(output) // size):
        return
    expected = _values(trial, trial.expected)
    for copy in range(len(output) // size):
        if (answer := output[copy * size : (copy + 1) * size]) != trial.expected:
            for at, (got, right) in enumerate(zip(_values(trial, answer), expected, strict=True)):
                if got != right:
                    yield copy * trial.warps + trial.warp_of(at), at, got, right


def _values(trial: Trial, data: bytes) -> list[Any]:
    return array.array(trial.word_format, data).tolist()


def _who(stay: Stay) -> str:
    began, ended = stay
    if began == _NO_SM:
        return "a warp that never finished"
    return f"SM {began}" if began == ended else f"a warp that moved from SM {began} to SM {ended}"
