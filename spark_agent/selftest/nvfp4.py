"""The NVFP4 format, and the reference product.

This file also runs inside workers' images, so it needs only the standard library of Python 3.10.
"""

from __future__ import annotations

import hashlib
import math
from operator import mul
from typing import NamedTuple

BLOCK = 16
_SIGN = 8
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# By code. 0x7F is NaN.
UE4M3 = tuple((8 + c % 8) * 2.0 ** (c // 8 - 10) if c >= 8 else c * 2.0**-9 for c in range(0x7F))
# 0.5, 0.75, 1, 1.5 and 2. With these, every term is a multiple of 2^-6 and at most 144. So up to K = 1024
# no partial sum rounds in FP32, whatever order the hardware adds in.
EXACT_SCALES = (0x30, 0x34, 0x38, 0x3C, 0x40)


def to_e2m1(value: float) -> int:
    """As the hardware rounds: to the nearest, ties to the even code, saturating, and NaN to +6."""
    if math.isnan(value):
        return 7
    size = min(abs(value), 6.0)
    code = min(range(_SIGN), key=lambda code: (abs(E2M1[code] - size), code % 2))
    return code | _SIGN if math.copysign(1, value) < 0 else code


class Matrix(NamedTuple):
    rows: int
    packed: bytes  # row by row; element 2i is the low nibble of byte i
    scales: bytes  # row by row; one for each block of 16

    @property
    def k(self) -> int:
        return 2 * len(self.packed) // self.rows

    def values(self) -> list[list[float]]:
        elements = [E2M1[code] for byte in self.packed for code in (byte & 15, byte >> 4)]
        flat = [element * UE4M3[self.scales[at // BLOCK]] for at, element in enumerate(elements)]
        return [flat[at : at + self.k] for at in range(0, len(flat), self.k)]


def noise(seed: str, size: int) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(size)


def exact_scales(random: bytes) -> bytes:
    return bytes(EXACT_SCALES[byte % len(EXACT_SCALES)] for byte in random)


def random_matrix(seed: str, rows: int, k: int) -> Matrix:
    return Matrix(rows, noise(seed, rows * k // 2), exact_scales(noise(f"{seed} scales", rows * k // BLOCK)))


def product(a: Matrix, b: Matrix) -> list[float]:
    """A times B transposed, row by row, in double precision. Zero is +0."""
    columns = b.values()
    return [sum(map(mul, row, column)) + 0.0 for row in a.values() for column in columns]
