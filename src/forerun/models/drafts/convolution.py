"""DFlash 2's short causal convolutions along a block, before and after each sublayer."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from forerun.errors import LaunchError
from forerun.models.drafts.config import DraftConfig
from forerun.models.weights import Loader
from forerun.ops.records import Role

Sublayer = Callable[[Tensor], Tensor]  # [T, H] to parts [parts, T, H]


def plain(sublayer: Sublayer, x: Tensor, rows: int) -> Tensor:
    return sublayer(x)


class Convolution:
    """Its kernels are a learned base for each channel, plus a part for each group that depends on the row."""

    def __init__(self, loader: Loader, config: DraftConfig, hidden: int) -> None:
        self._ops, self._taps, group = loader.ops, config.need("conv_kernel_size"), config.need("conv_group_size")
        if hidden % group:
            raise LaunchError(
                f"conv_group_size of the draft {config.owner} must divide {hidden}, and {group} does not."
            )
        self._base = loader.tensor("base_kernel", 2, self._taps, hidden).unflatten(2, (-1, group))
        self._projection = loader.linear({"kernel_projection": 2 * self._taps * hidden // group}, hidden, Role.SCORES)

    def __call__(self, sublayer: Sublayer, x: Tensor, rows: int) -> Tensor:
        # [blocks, rows, before or after, tap, group, channel]
        kernels = self._ops.linear(x, self._projection).view(len(x) // rows, rows, 2, self._taps, -1, 1) + self._base
        parts = sublayer(self._filter(x, kernels[:, :, 0]).to(x.dtype))
        return self._filter(parts.sum(0), kernels[:, :, 1])[None]

    def _filter(self, x: Tensor, kernels: Tensor) -> Tensor:
        blocks, rows = kernels.shape[:2]
        padded = functional.pad(x.view(blocks, rows, -1), (0, 0, self._taps - 1, 0))
        earlier = padded.unfold(1, self._taps, 1).flip(3).transpose(2, 3)  # [blocks, rows, rows back, H]
        return (earlier * kernels.flatten(3)).sum(2).view(x.shape).contiguous()
