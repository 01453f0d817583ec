"""Finding an accelerator. CUDA and Ascend NPUs are both reached through `torch.get_device_module`."""

from importlib.util import find_spec

import torch

from forerun.errors import LaunchError


def default_kind() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type in ("cuda", "npu") else "cpu"


def open_device(kind: str, index: int) -> torch.device:
    """Make it this thread's device."""
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "npu":
        _load_npu()
    module = torch.get_device_module(kind)
    if index >= (count := module.device_count()):
        name = "NPU" if kind == "npu" else "GPU"
        raise LaunchError(f"There is no {name} {index}: PyTorch {torch.__version__} sees {count}.")
    module.set_device(index)
    return torch.device(kind, index)


def _load_npu() -> None:
    if find_spec("torch_npu") is None:
        raise LaunchError(f"--device npu needs the torch_npu package, in the version for PyTorch {torch.__version__}")
    import torch_npu

    # Graphs can record only the operators that come compiled, and those take the plain layout.
    torch_npu.npu.set_compile_mode(jit_compile=False)
    torch_npu.npu.config.allow_internal_format = False
