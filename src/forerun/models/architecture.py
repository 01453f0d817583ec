"""The sizes and switches that tell one decoder from another."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.cache.kv import KVShape
from forerun.cache.recurrent import RecurrentShape
from forerun.errors import LaunchError
from forerun.runtime.ranks import Ranks

_MAX_ROPE_POSITIONS = 1 << 23


class Rope(NamedTuple):
    frequencies: Tensor  # one for each pair of a head's values that rotates
    scale: float
    settings: dict[str, Any]  # its base and scaling, as a config's `rope_parameters` for whole heads


class Mixture(NamedTuple):
    """A mixture of experts in place of the MLP."""

    experts: int
    chosen: int  # for each token
    intermediate: int
    renormalise: bool  # the chosen experts' weights sum to one
    shared: int  # the width of an expert that every token uses, or 0
    dense_layers: tuple[int, ...] = ()


class Delta(NamedTuple):
    """Gated delta layers, which keep a recurrent state in place of attention's KV."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    positions: int
    tied: bool
    rope: Rope
    windows: tuple[int | None, ...]  # per layer: how many keys a row sees, itself included
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    query_scale: float = 1.0  # on top of head_size ** -0.5; it needs `qk_norm`, whose weight carries it
    output_gate: bool = False  # q_proj also gives a sigmoid gate for attention's output
    centred_norms: bool = False  # a norm's gain is stored less one
    output_norms: bool = False  # attention's and the MLP's outputs are normed before they are added
    scaled_embedding: bool = False  # by hidden ** 0.5
    gelu: bool = False
    local_rope: Rope | None = None
    local_layers: tuple[int, ...] = ()  # those that use it
    mixture: Mixture | None = None
    delta: Delta | None = None
    ranks: Ranks = field(default_factory=Ranks)  # that share the layers

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return self.delta.layers if self.delta else ()

    @property
    def own_heads(self) -> tuple[range, range]:
        """This rank's query heads and KV heads. With more ranks than KV heads, several ranks keep the same one."""
        queries, group = range(self.heads)[self.ranks.share(self.heads)], self.heads // self.kv_heads
        return queries, range(queries[0] // group, queries[-1] // group + 1)

    @property
    def kv_shape(self) -> KVShape:
        """Of this rank's attention layers."""
        return KVShape(self.layers - len(self.recurrent_layers), len(self.own_heads[1]), self.head_size)

    @property
    def recurrent_shape(self) -> RecurrentShape | None:
        """Of this rank's recurrent layers."""
        if self.delta is None:
            return None
        layers, key_heads, value_heads, *rest = self.delta
        return RecurrentShape(len(layers), key_heads // self.ranks.size, value_heads // self.ranks.size, *rest)

    @property
    def parameters(self) -> int:
        """Those in matrices, over all ranks."""
        return self._in_layers(self.mixture.experts if self.mixture else 0) + self._in_head * (1 if self.tied else 2)

    @property
    def own_parameters(self) -> int:
        """About those that one rank holds."""
        whole = self._in_head * (1 if self.tied else 2)
        return (self.parameters - whole) // self.ranks.size + whole

    @property
    def active_parameters(self) -> int:
        """Those that are multiplied with one token."""
        return self._in_layers(self.mixture.chosen if self.mixture else 0) + self._in_head

    def differences(self, other: "Architecture") -> list[str]:
        """The fields that would make the same tensors give other logits."""

        def plain(value: Any) -> Any:
            return (value.frequencies.tolist(), value.scale) if isinstance(value, Rope) else value

        names = (it.name for it in fields(self) if it.name not in ("positions", "tied", "ranks"))
        return [name for name in names if plain(getattr(self, name)) != plain(getattr(other, name))]

    def check_divides(self, ranks: int) -> None:
        counts = {"attention heads": self.heads}
        if ranks % self.kv_heads:
            counts["KV heads"] = self.kv_heads
        if self.delta:
            counts["recurrent heads"] = self.delta.key_heads
        if self.mixture:
            counts["experts"] = self.mixture.experts
        for name, count in counts.items():
            if count % ranks:
                raise LaunchError(f"--tp-size {ranks} does not divide the model's {count} {name}.")

    def rope_table(self, positions: int, device: torch.device, local: bool = False) -> Tensor:
        """Pairs beyond the frequencies are left as they are."""
        if positions > _MAX_ROPE_POSITIONS:
            raise LaunchError(
                f"The context needs {positions} RoPE positions, and the limit is {_MAX_ROPE_POSITIONS}. "
                "Lower --context-length, whose default is max_position_embeddings in config.json."
            )
        frequencies, scale, _ = self.local_rope if local and self.local_rope else self.rope
        angle = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
        still = 0, self.head_size // 2 - len(frequencies)
        return torch.cat(
            [functional.pad(angle.cos() * scale, still, value=1), functional.pad(angle.sin() * scale, still)], 1
        )

    @property
    def _in_head(self) -> int:
        return self.vocabulary * self.hidden

    def _in_layers(self, experts: int) -> int:
        mixture, delta = self.mixture, self.delta
        widths = self.kv_shape.layers * ((2 + self.output_gate) * self.heads + 2 * self.kv_heads) * self.head_size
        if delta:
            keys, values = delta.key_heads * delta.key_size, delta.value_heads * delta.value_size
            widths += len(delta.layers) * (2 * keys + 3 * values + 2 * delta.value_heads)
        dense = len(mixture.dense_layers) if mixture else self.layers
        if mixture:
            widths += (self.layers - dense) * (3 * (experts * mixture.intermediate + mixture.shared) + mixture.experts)
        return (widths + dense * 3 * self.intermediate) * self.hidden
