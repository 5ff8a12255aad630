"""The kernels' inputs, with the only right answer to each."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spark_agent.selftest.nvfp4 import (
    BLOCK,
    E2M1,
    UE4M3,
    Matrix,
    exact_scales,
    noise,
    product,
    random_matrix,
    to_e2m1,
)

WARP = 32
_TILE_ROWS, _TILE_COLUMNS, _STEP = 16, 8, 64
# Rows, columns and depth: one token, small batches, whole tiles and ragged ones.
_SHAPES = ((1, 64, 1024), (2, 8, 192), (7, 24, 512), (16, 16, 1024), (33, 40, 256), (64, 32, 128))
# Zero, the least and greatest subnormals, the least normal, one, and the top of the range.
_EDGE_SCALES = bytes((0x00, 0x01, 0x07, 0x08, 0x38, 0x77, 0x78, 0x7E))


@dataclass(frozen=True)
class Trial:
    kernel: str
    inputs: tuple[bytes, ...]
    sizes: tuple[int, ...]
    expected: bytes  # words of four bytes
    word_format: str  # as for struct: "f" or "I"
    warps: int  # how many it takes to compute the answer once
    warp_of: Callable[[int], int]  # which of them computes a word
    name_of: Callable[[int], str]


def gemm_trial(label: str, a: Matrix, b: Matrix) -> Trial:
    m, n = a.rows, b.rows
    across = n // _TILE_COLUMNS
    return Trial(
        "gemm",
        (a.packed, a.scales, b.packed, b.scales),
        (m, n, a.k),
        _floats(product(a, b)),
        "f",
        math.ceil(m / _TILE_ROWS) * across,
        lambda at: at // n // _TILE_ROWS * across + at % n // _TILE_COLUMNS,
        lambda at: f"element [{at // n}][{at % n}] of the {m}x{n}x{a.k} product ({label})",
    )


def known_answer() -> tuple[Matrix, Matrix]:
    """One instruction's worth, whose registers and result have been worked out apart from this code."""
    data = noise("nvfp4", 864)
    return (
        Matrix(16, data[:512], exact_scales(data[768:832])),
        Matrix(8, data[512:768], exact_scales(data[832:])),
    )


def gemm_operands() -> list[tuple[str, Matrix, Matrix]]:
    every_scale = _one_scale_a_row("every", bytes([*range(len(UE4M3)), 0x7E]))
    edges = _one_scale_a_row("edges", _EDGE_SCALES)
    # Row r holds code r throughout, so that every code meets every other.
    every_code = Matrix(16, bytes(0x11 * r for r in range(16) for _ in range(_STEP // 2)), b"\x38" * 64)
    return [
        ("known answer", *known_answer()),
        ("every pair of codes", every_code, every_code),
        ("every scale in A", every_scale, edges),
        ("every scale in B", edges, every_scale),
        *(("random", random_matrix(f"a{m}", m, k), random_matrix(f"b{m}", n, k)) for m, n, k in _SHAPES),
    ]


def _one_scale_a_row(seed: str, scales: bytes) -> Matrix:
    """Any scale stays exact so: a sum of 64 takes 14 bits, and two scales' mantissas 8 more."""
    repeated = bytes(scale for scale in scales for _ in range(_STEP // BLOCK))
    return Matrix(len(scales), noise(seed, len(scales) * _STEP // 2), repeated)


@functools.cache
def gemm_trials() -> list[Trial]:
    return [gemm_trial(*operands) for operands in gemm_operands()]


def rounding_probes() -> list[float]:
    """Every value, every tie with the float on either side of it, and what lies beyond the range."""
    ties = [(E2M1[code] + E2M1[code + 1]) / 2 for code in range(7)]
    words = struct.unpack(f"<{len(ties)}I", _floats(ties))
    beside = [struct.unpack("<f", _words([word + step]))[0] for word in words for step in (-1, 1)]
    sizes = [*E2M1[:8], *ties, *beside, 2.0**-100, 6.5, 7.0, 448.0, 2.0**100, math.inf]
    return [*sizes, *(-size for size in sizes), math.nan]


def conversion_trials() -> list[Trial]:
    count = 256
    halves = b"".join(struct.pack("<2e", E2M1[byte & 15], E2M1[byte >> 4]) for byte in range(count))
    probes = rounding_probes()
    lows = [probes[at % len(probes)] for at in range(count)]
    highs = [probes[(7 * at + 3) % len(probes)] for at in range(count)]
    codes = _words([to_e2m1(low) | to_e2m1(high) << 4 for low, high in zip(lows, highs, strict=True)])

    def trial(
        kernel: str, inputs: tuple[bytes, ...], expected: bytes, name_of: Callable[[int], str]
    ) -> Trial:
        return Trial(kernel, inputs, (count,), expected, "I", count // WARP, lambda at: at // WARP, name_of)

    return [
        trial("decode", (_words(range(count)),), halves, lambda at: f"the decoding of byte {at:#04x}"),
        trial(
            "encode",
            (_floats(lows), _floats(highs)),
            codes,
            lambda at: f"the encoding of {lows[at]:.9g} (low) and {highs[at]:.9g} (high)",
        ),
    ]


def _floats(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)
