"""The host reference, against a second implementation and a vector that was worked out elsewhere."""

import hashlib
import math
import struct
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_agent.selftest import in_image, nvfp4, trials


def decoded(codes, dtype):
    return np.array(codes, np.uint8).view(dtype).astype(np.float64)


def their_code(value):
    return int(np.float32(value).astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


def their_values(matrix):
    packed = np.frombuffer(matrix.packed, np.uint8)
    elements = decoded(np.stack([packed & 15, packed >> 4], 1).ravel(), ml_dtypes.float4_e2m1fn)
    scales = decoded(list(matrix.scales), ml_dtypes.float8_e4m3fn).repeat(16)
    return (elements * scales).reshape(matrix.rows, -1)


def test_every_code_and_scale_decodes_as_in_ml_dtypes():
    assert np.array(nvfp4.E2M1).tobytes() == decoded(range(16), ml_dtypes.float4_e2m1fn).tobytes()
    assert list(nvfp4.UE4M3) == list(decoded(range(127), ml_dtypes.float8_e4m3fn))


@given(st.floats(-8, 8, width=32))
def test_rounding_agrees_with_ml_dtypes(value):
    assert nvfp4.to_e2m1(value) == their_code(value)


def test_ties_and_saturation_agree_with_ml_dtypes_and_nan_becomes_six():
    *numbers, nan = trials.rounding_probes()
    assert {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, math.inf, -math.inf} <= set(numbers)
    assert list(map(nvfp4.to_e2m1, numbers)) == list(map(their_code, numbers))
    assert nvfp4.E2M1[nvfp4.to_e2m1(nan)] == 6


def test_every_probe_is_encoded_in_both_nibbles():
    probes = {struct.pack("<f", probe) for probe in trials.rounding_probes()}
    for side in trials.conversion_trials()[1].inputs:
        assert {side[at : at + 4] for at in range(0, len(side), 4)} == probes


def test_the_known_answer_is_the_worked_one():
    product = nvfp4.product(*trials.known_answer())
    assert (product[0], sum(product)) == (-101.53125, -2868.703125)
    assert hashlib.sha256(trials.gemm_trials()[0].expected).hexdigest().startswith("b9e7490ed75b456a")


@pytest.mark.parametrize("number", range(len(trials.gemm_operands())))
def test_no_order_of_adding_can_round_a_product(number):
    _, a, b = trials.gemm_operands()[number]
    terms = their_values(a)[:, None, :] * their_values(b)[None, :, :]
    assert (terms.sum(2) + 0.0).astype("<f4").tobytes() == trials.gemm_trials()[number].expected
    units = (np.abs(terms) * 2**20).astype(np.int64)  # the least term of all is 2^-20
    bits = np.bitwise_or.reduce(units, 2)
    assert (units.sum(2) <= (bits & -bits) * 2**24).all()


def test_the_products_cover_all_codes_all_scales_and_small_batches():
    operands = trials.gemm_operands()
    for side in 1, 2:
        matrices = [case[side] for case in operands]
        assert {scale for matrix in matrices for scale in matrix.scales} == set(range(127))
        assert {byte for matrix in matrices for byte in matrix.packed} == set(range(256))
    assert {1, 2, 7} <= {a.rows for _, a, _ in operands}
    assert all(b.rows % 8 == 0 and a.k == b.k and a.k % 64 == 0 for _, a, b in operands)


def test_what_is_quantised_inside_an_image_loses_nothing():
    matrix = in_image.lossless_matrix("seed", 4)
    values = their_values(matrix)
    assert (values.astype(ml_dtypes.bfloat16) == values).all()
    peaks = np.abs(values).reshape(-1, 16).max(1)
    assert [Fraction(peak) / 6 for peak in peaks] == [nvfp4.UE4M3[scale] for scale in matrix.scales]


def test_scales_are_sought_where_the_tiled_layout_puts_them():
    places = np.arange(256 * 8).reshape(2, 2, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(256, 8)
    assert [[in_image.swizzled_place(r, c, 8) for c in range(8)] for r in range(256)] == places.tolist()
