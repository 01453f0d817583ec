"""This process's place among those that share one model."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Value = TypeVar("Value")


class Ranks:
    """A lone rank, for which nothing here costs anything. `api.team.Team` is one of several.

    All ranks must make the same calls in the same order. So whatever steers a rank, and could come out otherwise on
    another, goes through `decide` on the host or `adopt` on the device.
    """

    rank = 0
    size = 1
    local = 0  # its index on its own machine

    def share(self, total: int) -> slice:
        """This rank's run of so many items."""
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def connect(self, device: "torch.device") -> None:
        """Prepare for `gather` and `adopt`, which can be recorded in graphs and never wait for the device."""

    def gather(self, parts: "Tensor") -> "Tensor":
        """From this rank's parts [any, T, H] of a sum to parts of the whole, which every rank gets in rank order."""
        return parts

    def adopt(self, *tensors: "Tensor") -> None:
        """Overwrite contiguous tensors of one dtype with rank 0's."""

    def decide(self, topic: str, value: Value) -> Value:
        """Rank 0's value, which must be what JSON can carry. Rank 0 does not wait for the others."""
        return value

    def poll(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        return [value]

    def least(self, number: int) -> int:
        return min(self.poll("least", number))
