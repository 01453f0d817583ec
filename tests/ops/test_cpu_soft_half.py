"""fp16 conversions on an x86 CPU without F16C."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

PROGRAM = """
import sys
import numba
import numpy as np
from forerun.ops.cpu.vector import LANES, load, store

@numba.njit
def convert(source, destination):
    for index in range(0, len(source), LANES):
        store(destination, index, load(source, index), len(source) - index)

arrays = np.load(sys.argv[1])
extended, rounded = np.empty(len(arrays["halves"]), np.float32), np.empty(len(arrays["floats"]), np.int16)
convert(arrays["halves"], extended)
convert(arrays["floats"], rounded)
np.savez(sys.argv[2], extended=extended, rounded=rounded)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="targets an older x86 CPU")
def test_conversions_match_f16c_bit_for_bit(tmp_path):
    halves = np.arange(1 << 16).astype(np.int16)
    # Every sign, exponent and retained mantissa, with the discarded bits at, below and above each rounding boundary.
    upper_bits = np.arange(1 << 19, dtype=np.uint32)[:, None] << 13
    floats = (upper_bits | np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)).ravel().view(np.float32)
    np.savez(tmp_path / "input.npz", halves=halves, floats=floats)
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-c", PROGRAM, tmp_path / "input.npz", tmp_path / "output.npz"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    actual = np.load(tmp_path / "output.npz")

    # F16C quiets a NaN and keeps its upper payload bits. PyTorch does not promise that, so NaNs are computed here.
    half_bits, float_bits = halves.view(np.uint16).astype(np.uint32), floats.view(np.uint32)
    extended = torch.from_numpy(halves).view(torch.float16).float().numpy()
    extended_nan = (half_bits & 0x8000) << 16 | 0x7FC00000 | (half_bits & 0x3FF) << 13
    expected = np.where(np.isnan(extended), extended_nan, extended.view(np.uint32))
    np.testing.assert_array_equal(actual["extended"].view(np.uint32), expected)
    rounded_nan = float_bits >> 16 & 0x8000 | 0x7E00 | float_bits >> 13 & 0x3FF
    expected = np.where(np.isnan(floats), rounded_nan, torch.from_numpy(floats).half().numpy().view(np.uint16))
    np.testing.assert_array_equal(actual["rounded"].view(np.uint16), expected)
