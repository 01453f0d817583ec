"""The transformer layer that targets and drafts are built from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forerun.cache.recurrent import LayerMemory
from forerun.models.architecture import Architecture
from forerun.models.attention import Attention
from forerun.models.delta import GatedDelta
from forerun.models.experts import Experts
from forerun.models.weights import Cut, Loader
from forerun.ops.contract import Ops
from forerun.ops.records import Linear, Role
from forerun.runtime.layout import Layout
from forerun.runtime.ranks import Ranks


@dataclass(frozen=True)
class Mlp:
    ops: Ops
    gate_up: Linear
    down: Linear

    @classmethod
    def load(cls, loader: Loader, sizes: Architecture) -> "Mlp":
        own = Cut(sizes.intermediate, sizes.ranks.share(sizes.intermediate))
        gate_up = loader.linear({"gate_proj": own, "up_proj": own}, sizes.hidden, Role.GATED, sizes.mlp_bias)
        down = loader.linear({"down_proj": sizes.hidden}, own, Role.PARTIAL, sizes.mlp_bias)
        return cls(loader.ops, gate_up._replace(gelu=sizes.gelu), down)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Norm:
    ops: Ops
    weight: Tensor
    eps: float

    @classmethod
    def load(cls, loader: Loader, name: str, size: int, eps: float) -> "Norm":
        return cls(loader.ops, loader.norm(name, size), eps)

    @classmethod
    def of_stream(cls, loader: Loader, name: str, sizes: Architecture, shrink: int = 1) -> "Norm":
        """A norm of the residual stream, as the family stores it."""
        if not sizes.centred_norms and shrink == 1:
            return cls.load(loader, name, sizes.hidden, sizes.eps)
        gain = loader.tensor(f"{name}.weight", sizes.hidden, made=lambda it: (it + sizes.centred_norms) / shrink)
        return cls(loader.ops, gain, sizes.eps)

    def __call__(self, residual: Tensor, parts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The residual stream with a sublayer's output added, and its norm."""
        return self.ops.add_norm(residual, parts, self.weight, self.eps)


@dataclass(frozen=True)
class _OutputNorm:
    """A norm of a sublayer's output. Gemma 3's reach 800,000, so in fp16 they are made smaller and then scaled back."""

    norm: Norm
    shrink: int

    @classmethod
    def load(cls, loader: Loader, name: str, sizes: Architecture) -> "_OutputNorm":
        shrink = 256 if loader.ops.dtype == torch.float16 else 1
        return cls(Norm.of_stream(loader, name, sizes, shrink), shrink)

    def __call__(self, parts: Tensor) -> Tensor:
        normed = self.norm(parts[0], parts[1:] if len(parts) > 1 else None)[1][None]
        return normed if self.shrink == 1 else normed.float() * self.shrink


@dataclass(frozen=True, kw_only=True)
class _Tail:
    """What follows the mixing of tokens."""

    mlp_norm: Norm
    mlp: Mlp | Experts
    ranks: Ranks
    output_norms: tuple[_OutputNorm, ...]

    @staticmethod
    def _fields(loader: Loader, sizes: Architecture, dense: bool) -> dict[str, Any]:
        *after, before = ["post_attention"] + ["post_feedforward", "pre_feedforward"] * sizes.output_norms
        output_norms = tuple(_OutputNorm.load(loader, f"{name}_layernorm", sizes) for name in after)
        mlp_norm = Norm.of_stream(loader, f"{before}_layernorm", sizes)
        mlp = (Mlp if dense or sizes.mixture is None else Experts).load(loader.under("mlp"), sizes)
        return {"mlp_norm": mlp_norm, "mlp": mlp, "ranks": sizes.ranks, "output_norms": output_norms}

    def _finish(self, residual: Tensor, mixed: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The residual stream after mixing, and the MLP's output for the next norm to add."""
        residual, x = self.mlp_norm(residual, self._whole(mixed, 0))
        parts = self.mlp(x, layout.batch.request) if isinstance(self.mlp, Experts) else self.mlp(x)
        return residual, self._whole(parts, 1)

    def _whole(self, parts: Tensor, sublayer: int) -> Tensor:
        parts = self.ranks.gather(parts)
        return self.output_norms[sublayer](parts) if self.output_norms else parts


@dataclass(frozen=True, kw_only=True)
class Layer(_Tail):
    """Everything after the input norm, which is where networks differ."""

    attention: Attention

    @classmethod
    def load(
        cls, loader: Loader, sizes: Architecture, rope: Tensor, inputs: int | None = None, dense: bool = False
    ) -> "Layer":
        attention = Attention.load(loader.under("self_attn"), sizes, rope, inputs or sizes.hidden)
        return cls(attention=attention, **cls._fields(loader, sizes, dense))

    def __call__(
        self, residual: Tensor, x: Tensor, kv: Tensor, layout: Layout, first: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._finish(residual, self.attention(x, kv, layout, first), layout)


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer(_Tail):
    delta: GatedDelta

    @classmethod
    def load(cls, loader: Loader, sizes: Architecture, dense: bool) -> "RecurrentLayer":
        return cls(delta=GatedDelta.load(loader.under("linear_attn"), sizes), **cls._fields(loader, sizes, dense))

    def __call__(
        self, residual: Tensor, x: Tensor, memory: LayerMemory, layout: Layout, first: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._finish(residual, self.delta(x, memory, layout), layout)
