from typing import NamedTuple

import pytest
import torch

from forerun.ops.backends import load_backend

GPU = torch.cuda.is_available()
NEEDS_GPU = pytest.mark.skipif(not GPU, reason="needs a GPU")


class Backend(NamedTuple):
    kernels: str
    device: torch.device

    @property
    def interpreted(self):
        return self.kernels == "triton" and not GPU

    def load(self, dtype=torch.float32):
        if self.interpreted:
            pytest.importorskip("triton")
            if dtype == torch.bfloat16:
                pytest.skip("Triton's interpreter has no bf16 arithmetic")
        return load_backend(self.kernels, self.kernels, self.device, dtype)

    def ops(self, dtype=torch.float32):
        return self.load(dtype)[0]

    def sampler(self):
        return self.load()[1]


FUSED = [
    pytest.param(Backend("numba", torch.device("cpu")), id="numba"),
    pytest.param(Backend("triton", torch.device("cuda" if GPU else "cpu")), id="triton"),
]
REFERENCE = [
    pytest.param(Backend("torch", torch.device("cpu")), id="reference"),
    pytest.param(Backend("torch", torch.device("cuda")), id="reference-cuda", marks=NEEDS_GPU),
]


@pytest.fixture(params=REFERENCE + FUSED)
def backend(request):
    return request.param


@pytest.fixture(params=FUSED)
def fused(request):
    """The back ends that promise the same bits."""
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param
