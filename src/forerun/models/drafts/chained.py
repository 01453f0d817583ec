"""Drafts that read a token together with a state from the position before it: EAGLE, EAGLE3 and MTP modules.

Their papers put that pair at the earlier position. Here it stands at the token's own, so that it shares the
token's slot. RoPE sees only distances, so the result is the same, provided that position 0 is hidden.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from forerun.models.architecture import Architecture
from forerun.models.layer import Layer, Norm
from forerun.ops.records import Linear
from forerun.runtime.layout import Layout

# Indexed by layer. Training keeps a tensor for each.
LayerKV = Tensor | Sequence[Tensor]


class Output(NamedTuple):
    state: Tensor  # [T, H] fp32: what the rows' children read
    final: Tensor  # [T, H] what the head reads


class ChainedNetwork(ABC):
    """A subclass sets these fields, and says how rows enter its first layer and leave its last."""

    sizes: Architecture
    taps: tuple[int, ...]
    embedding: Linear
    layers: list[Layer]
    later_norms: list[Norm]  # the input norms of the layers after the first

    def read_target(self, tapped: Sequence[Tensor]) -> Tensor:
        """The state [T, H] fp32 that a committed position hands on."""
        return tapped[0].float()

    @abstractmethod
    def enter(self, embedded: Tensor, state: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The residual stream, and the first layer's attention input."""

    @abstractmethod
    def leave(self, residual: Tensor, parts: Tensor) -> Output: ...

    def forward(self, state: Tensor, kv: LayerKV, layout: Layout, hidden_keys: int) -> Output:
        residual, x = self._up_to_last_layer(state, kv, layout, hidden_keys)
        return self.leave(*self.layers[-1](residual, x, kv[-1], layout, self._first(-1, layout, hidden_keys)))

    def store(self, state: Tensor, kv: LayerKV, layout: Layout, hidden_keys: int) -> None:
        """Only write the rows' KV. With one layer that is just a projection."""
        _, x = self._up_to_last_layer(state, kv, layout, hidden_keys)
        self.layers[-1].attention.store(x, kv[-1], layout)

    def _up_to_last_layer(self, state: Tensor, kv: LayerKV, layout: Layout, hidden_keys: int) -> tuple[Tensor, Tensor]:
        residual, x = self.enter(self.layers[0].mlp.ops.embed(self.embedding, layout.batch.token), state, layout)
        for index, norm in enumerate(self.later_norms):
            first = self._first(index, layout, hidden_keys)
            residual, x = norm(*self.layers[index](residual, x, kv[index], layout, first))
        return residual, x

    def _first(self, layer: int, layout: Layout, hidden_keys: int) -> Tensor:
        # A row always sees itself, so that even one with no state before it stays finite.
        first, window = layout.batch.position.clamp(max=hidden_keys), layout.first_in(self.sizes.windows[layer])
        return first if window is None else first.maximum(window)
