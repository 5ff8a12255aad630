"""Runs the in-image program against a real vLLM with no GPU, and prints what it finds in each situation.

vLLM chooses its back end, prepares the layer and calls its wrappers as it would on a Spark. Only the
compiled operations at the bottom are replaced, by the reference arithmetic from vLLM's own emulation.
"""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils import flashinfer

from spark_agent.selftest import in_image

fault = None


def unswizzled(scales, rows, k):
    return emulation.convert_swizzled_to_linear(scales, rows, k, 16)


def quantise(x, global_scale, _swizzled=True, *, output, output_scale):
    values, scales = emulation.ref_nvfp4_quant(x, global_scale, 16)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.bucketize(values.abs(), sizes) + 8 * (values < 0)
    low, high = (codes[:, 1::2], codes[:, ::2]) if fault == "nibbles" else (codes[:, ::2], codes[:, 1::2])
    output.copy_(low | high << 4)
    flat = output_scale.view(torch.uint8).view(-1)
    flat[unswizzled(torch.arange(len(flat)), *x.shape)] = scales.to(torch.float8_e4m3fn).view(torch.uint8)


def multiply(a, b, scales_a, scales_b, alpha, dtype):
    if fault == "illegal" and len(a) == 1:
        raise RuntimeError("CUDA error: an illegal instruction was encountered")

    def values(packed, scales):
        scales = unswizzled(scales.view(torch.float8_e4m3fn).float(), len(packed), 2 * packed.shape[1])
        return emulation.break_fp4_bytes(packed, torch.float32) * scales.repeat_interleave(16, 1)

    product = (values(a, scales_a) @ values(b, scales_b).T * alpha).to(dtype)
    if fault == "nan" and len(a) == 150:
        product[149, 3] = torch.nan
    return product


def older_quantise(output, x, output_scale, global_scale, *_):
    quantise(x, global_scale, output=output, output_scale=output_scale)


importlib.import_module("vllm._custom_ops")  # before it can take the stand-ins for registered operations
older_quantise.out = quantise
torch.ops._C.scaled_fp4_quant = older_quantise
torch.ops._C.cutlass_scaled_fp4_mm = lambda out, *operands: out.copy_(multiply(*operands[:5], out.dtype))
flashinfer.flashinfer_mm_fp4 = lambda a, b, sa, sb, *rest, **_: multiply(a, b.t(), sa, sb.t(), *rest)
torch.Tensor.cuda = lambda tensor: tensor
gb10 = SimpleNamespace(flashinfer=True, cutlass=True)
flashinfer.has_flashinfer = lambda: gb10.flashinfer
utils = "vllm.model_executor.layers.quantization.utils"
importlib.import_module(f"{utils}.nvfp4_utils").cutlass_fp4_supported = lambda: gb10.cutlass
kernels = in_image._find("vllm.model_executor.kernels.linear", "_POSSIBLE_NVFP4_KERNELS")
if kernels:
    kernels[current_platform._enum] = kernels[PlatformEnum.CUDA]
for name, module in list(sys.modules.items()):  # those that have taken the names already
    if name.startswith("vllm.model_executor") and "nvfp4" in name:
        module.has_flashinfer = flashinfer.has_flashinfer
        module.cutlass_fp4_supported = lambda: gb10.cutlass

found = {}
with mock.patch.object(type(current_platform), "has_device_capability", lambda *_, **__: True):
    found["default"] = in_image.examine("cpu")
    found["asked for cutlass"] = in_image.examine("cpu", "cutlass")
    for fault in "nibbles", "nan", "illegal":
        found[fault] = in_image.examine("cpu")
    fault, gb10.flashinfer = None, False
    found["no flashinfer"] = in_image.examine("cpu")
gb10.cutlass = False
found["no kernels"] = in_image.examine("cpu")
print(json.dumps(found))
