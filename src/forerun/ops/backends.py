"""Back ends by name. Each is imported only when chosen, since Numba and Triton are slow to import."""

import torch

from forerun.ops.contract import Ops, Sampler


def load_backend(kernels: str, sampler: str, device: torch.device, dtype: torch.dtype) -> tuple[Ops, Sampler]:
    """Settings resolution has checked that a fused sampler comes with the kernels of the same name."""
    if sampler == "flashinfer":
        from forerun.ops.flashinfer import FlashInferSampler

        ops, own = load_backend(kernels, kernels, device, dtype)
        return ops, FlashInferSampler(own, device)

    from forerun.ops.torch.backend import TorchOps
    from forerun.ops.torch.sampler import TorchSampler

    if kernels == "numba":
        from forerun.ops.cpu.backend import CpuOps
        from forerun.ops.cpu.sampler import CpuSampler

        cpu = CpuOps(device, dtype)
        return cpu, CpuSampler(cpu) if sampler == "numba" else TorchSampler()
    if kernels == "triton":
        from forerun.ops.cuda.backend import CudaOps
        from forerun.ops.cuda.sampler import CudaSampler

        return CudaOps(device, dtype), CudaSampler() if sampler == "triton" else TorchSampler()
    return TorchOps(device, dtype), TorchSampler()
