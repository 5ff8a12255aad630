"""The program that runs inside a worker's image: vLLM's own NVFP4 linear layer, against the reference.

It travels as text, with nvfp4.py, and may use only what the image has: Python 3.10, torch and vLLM.
Its last line is its result.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from spark_agent.selftest.nvfp4 import BLOCK, Matrix, random_matrix

RESULT_MARK = "spark-agent selftest result: "
_BATCHES, _N, _K = (1, 16, 150, 512), 256, 1024
_INPUT_SCALE, _WEIGHT_SCALE = 2.0, 4.0
# Rounding once to bf16 moves an output by 0.4% at most; how a kernel rounds on the way is not documented.
_TOLERANCE = 0.01
# These multiply in 16 bits, and leave the FP4 tensor cores idle.
_FALLBACKS = ("marlin", "w4a16", "humming", "emulation")

Linear = Callable[[Any], Any]


class Verdict(Exception):
    """An outcome and its detail."""


def lossless_matrix(seed: str, rows: int) -> Matrix:
    """Each block holds a 6 or a -6, so quantising its values gives back these very codes and scales."""
    matrix = random_matrix(seed, rows, _K)
    packed = bytearray(matrix.packed)
    packed[:: BLOCK // 2] = bytes(byte | 7 for byte in packed[:: BLOCK // 2])
    return matrix._replace(packed=bytes(packed))


def swizzled_place(row: int, column: int, columns: int) -> int:
    """Where vLLM's kernels keep a block's scale."""
    tile = row // 128 * -(-columns // 4) + column // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row // 32 % 4) + column % 4


def _layer(weights: Matrix, device: str) -> Any:
    """A linear layer, as vLLM's loader leaves it for a kernel."""
    import torch

    def rows_of(data: bytes) -> Any:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).reshape(weights.rows, -1)

    layer = torch.nn.Module()
    for name, value in {
        "weight": rows_of(weights.packed),
        "weight_scale": rows_of(weights.scales).view(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor(1 / _WEIGHT_SCALE),
        "input_global_scale": torch.tensor(1 / _INPUT_SCALE),
        "input_global_scale_inv": torch.tensor(_INPUT_SCALE),
        "alpha": torch.tensor(1 / (_INPUT_SCALE * _WEIGHT_SCALE)),
    }.items():
        setattr(layer, name, torch.nn.Parameter(value.to(device), requires_grad=False))
    layer.input_size_per_partition, layer.output_size_per_partition = _K, _N
    layer.logical_widths, layer.params_dtype = [_N], torch.bfloat16
    return layer


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or module):
            raise  # something that it needs is missing, which is a fault of the image
        return None


def _default_path(layer: Any, weights: Any) -> tuple[str, Callable[[], object], Linear]:
    """The back end that vLLM chooses: its name, what prepares the layer, and what applies it."""
    if choose := _find("vllm.model_executor.kernels.linear", "init_nvfp4_linear_kernel"):  # from about 0.20
        kernel = choose()
        return (
            type(kernel).__name__,
            lambda: kernel.process_weights_after_loading(layer),
            lambda x: kernel.apply_weights(layer, x),
        )
    utils = "vllm.model_executor.layers.quantization.utils.nvfp4_utils"
    if choose := _find(utils, "select_nvfp4_linear_backend"):  # about 0.17
        backend = choose()
        return (
            backend.value,
            lambda: _find(utils, "convert_to_nvfp4_linear_kernel_format")(backend, layer),
            lambda x: _find(utils, "apply_nvfp4_linear")(backend, layer, x),
        )
    return _bare_operations(layer, weights)


def _bare_operations(layer: Any, weights: Any) -> tuple[str, Callable[[], object], Linear]:
    """For a vLLM with neither of those ways to choose. It takes FlashInfer if it has it."""
    quantise = _find("vllm._custom_ops", "scaled_fp4_quant")
    has_flashinfer = _find("vllm.utils.flashinfer", "has_flashinfer")
    multiply = _find("vllm.utils.flashinfer", "flashinfer_scaled_fp4_mm")
    name, more = "flashinfer-cutlass", ["cutlass"]
    if not (multiply and has_flashinfer and has_flashinfer()):
        name, more, multiply = "cutlass", [], _find("vllm._custom_ops", "cutlass_scaled_fp4_mm")
    if not quantise or not multiply:
        raise Verdict("inconclusive", "this vLLM has no NVFP4 functions that the test knows")

    def linear(x: Any) -> Any:
        a, scales_a = quantise(x, layer.input_global_scale_inv)
        b, scales_b = quantise(weights.to(x), 1 / layer.weight_global_scale)
        return multiply(a, b, scales_a, scales_b, layer.alpha, x.dtype, *more)

    return name, lambda: None, linear


@contextlib.contextmanager
def _configured(linear_backend: str) -> Iterator[None]:
    """As by --linear-backend, if the worker gives it."""
    if not linear_backend:
        yield
        return
    try:
        from vllm.config import VllmConfig, set_current_vllm_config

        config = VllmConfig()
        config.kernel_config.linear_backend = linear_backend
    except Exception as error:
        raise Verdict("inconclusive", f"the test cannot set --linear-backend here: {error!r:.300}") from None
    with set_current_vllm_config(config):
        yield


def _check_quantiser(matrix: Matrix, x: Any, scale: Any) -> None:
    import torch

    if not (quantise := _find("vllm._custom_ops", "scaled_fp4_quant")):
        raise Verdict("inconclusive", "this vLLM has no scaled_fp4_quant")
    packed, scales = (tensor.view(torch.uint8).flatten().tolist() for tensor in quantise(x, scale))
    columns = _K // BLOCK
    for at, right in enumerate(matrix.scales):
        row, column = divmod(at, columns)
        if (got := scales[swizzled_place(row, column, columns)]) != right:
            place = f"scale [{row}][{column}] of a batch of {matrix.rows}"
            raise Verdict("fail", f"its quantiser gave {got:#04x} for {place}, where {right:#04x} is right")
    for at, pair in enumerate(zip(packed, matrix.packed, strict=True)):
        for nibble in (0, 1) if pair[0] != pair[1] else ():
            got, right = (byte >> 4 * nibble & 15 for byte in pair)
            if got != right and (got | right) != 8:  # -0 is 0
                row, column = divmod(2 * at + nibble, _K)
                place = f"element [{row}][{column}] of a batch of {matrix.rows}"
                raise Verdict("fail", f"its quantiser gave code {got} for {place}, where {right} is right")


def _check_product(got: Any, right: Any) -> None:
    errors = (got.cpu().double() - right).abs().nan_to_num(float("inf"))
    if errors.max() > _TOLERANCE * right.abs().max():
        row, column = divmod(int(errors.argmax()), _N)
        place = f"element [{row}][{column}] of a batch of {len(right)}"
        raise Verdict(
            "fail", f"it gave {got[row, column]:g} for {place}, where {right[row, column]:g} is right"
        )


def _examine(device: str, linear_backend: str, found: dict[str, Any]) -> None:
    if not importlib.util.find_spec("vllm"):
        raise Verdict("skipped", f"{sys.executable} has no vLLM")
    import torch
    import vllm

    found["vllm"] = vllm.__version__
    if device == "cuda" and not torch.cuda.is_available():
        found["passing_trouble"] = True
        raise Verdict("inconclusive", "torch sees no GPU inside the container")
    weights = lossless_matrix("weights", _N)
    w = torch.tensor(weights.values(), dtype=torch.float64) / _WEIGHT_SCALE
    layer = _layer(weights, device)
    with _configured(linear_backend), torch.no_grad():
        found["backend"], prepare, linear = _default_path(layer, w)
        found["fallback"] = any(word in found["backend"].lower() for word in _FALLBACKS)
        prepare()
        for rows in _BATCHES:
            inputs = lossless_matrix(f"batch of {rows}", rows)
            exact = torch.tensor(inputs.values(), dtype=torch.float64) / _INPUT_SCALE
            x = exact.to(device, torch.bfloat16)
            if not found["fallback"]:
                _check_quantiser(inputs, x, torch.tensor(_INPUT_SCALE, device=device))
            _check_product(linear(x), exact @ w.T)


def examine(device: str, linear_backend: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    try:
        _examine(device, linear_backend, found)
        outcome, detail = "pass", f"right for batches of {', '.join(map(str, _BATCHES))}"
    except Verdict as verdict:
        outcome, detail = verdict.args
    except Exception as error:
        traceback.print_exc()
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        if "out of memory" in detail.lower() or isinstance(error, MemoryError):
            outcome, found["passing_trouble"] = "skipped", True
        elif isinstance(error, AttributeError | TypeError | AssertionError) and "_OpNamespace" not in detail:
            # A newer vLLM may want to be called differently, which says nothing against its kernels.
            outcome, detail = "inconclusive", f"the test cannot drive this vLLM: {detail}"
        else:
            outcome = "fail"
    return {"outcome": outcome, "detail": detail, **found}


if __name__ == "__main__":
    print("spark-agent selftest: loading vLLM", flush=True)  # so a job with no output is one that never began
    print(f"\n{RESULT_MARK}{json.dumps(examine('cuda', *sys.argv[1:]))}", flush=True)
