"""The gated delta layer, which takes attention's place in most layers of a hybrid model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from forerun.cache.recurrent import LayerMemory
from forerun.errors import LaunchError
from forerun.models.architecture import Architecture
from forerun.models.weights import Cut, Loader
from forerun.ops.contract import Ops
from forerun.ops.records import Linear, Role
from forerun.ops.recurrence import MAX_KEY_SIZE, DeltaWeights, Heads
from forerun.runtime.layout import Layout


@dataclass(frozen=True)
class GatedDelta:
    ops: Ops
    heads: Heads  # this rank's
    projection: Linear
    rates: Linear | None  # those of beta and decay, unless they are the projection's last outputs
    weights: DeltaWeights
    output: Linear

    @classmethod
    def load(cls, loader: Loader, sizes: Architecture) -> "GatedDelta":
        assert sizes.delta is not None
        whole, share = Heads(*sizes.delta[1:]), sizes.ranks.share
        if whole.taps < 2 or whole.key_size > MAX_KEY_SIZE:
            raise LaunchError(
                "In config.json, linear_conv_kernel_dim must be at least 2 "
                f"and linear_key_head_dim at most {MAX_KEY_SIZE}, but they are {whole.taps} and {whole.key_size}."
            )
        own_heads, values = Cut(whole.value_heads, share(whole.value_heads)), share(whole.all_values)
        parts = torch.arange(whole.channels).split([whole.all_keys, whole.all_keys, whole.all_values])
        channels = torch.cat([part[share(len(part))] for part in parts]) if sizes.ranks.size > 1 else slice(None)
        outputs = {"in_proj_qkv": Cut(whole.channels, channels), "in_proj_z": Cut(whole.all_values, values)}
        rates = {"in_proj_b": own_heads, "in_proj_a": own_heads}
        apart = loader.format != "full"  # an error in the decay compounds, so its few rows are never quantised

        def by_head(name: str) -> Tensor:
            return loader.tensor(name, whole.value_heads, made=lambda stored: stored[own_heads.kept].clone())

        taps = loader.tensor("conv1d.weight", whole.channels, 1, whole.taps, made=lambda stored: stored[channels, 0].T)
        return cls(
            loader.ops,
            Heads(whole.key_heads // sizes.ranks.size, whole.value_heads // sizes.ranks.size, *whole[2:]),
            loader.linear(outputs if apart else outputs | rates, sizes.hidden, Role.PLAIN),
            replace(loader, format="full").linear(rates, sizes.hidden, Role.PARTIAL) if apart else None,
            DeltaWeights(taps, by_head("A_log"), by_head("dt_bias"), loader.norm("norm", whole.value_size), sizes.eps),
            loader.linear({"out_proj": sizes.hidden}, Cut(whole.all_values, values), Role.PARTIAL),
        )

    def __call__(self, x: Tensor, cache: LayerMemory, layout: Layout) -> Tensor:
        ops, batch, shape = self.ops, layout.batch, layout.shape
        pending = cache.leaves_pending(shape)
        if pending and cache.leads:
            ops.recurrence.plot(cache.memory.walk, batch, shape, cache.past_root)
        logits = None if self.rates is None else ops.linear(x, self.rates)
        projected = ops.linear(x, self.projection)
        if logits is None:
            logits = projected[None, :, -2 * self.heads.value_heads :]
        mixed = ops.recurrence.mix(projected, logits, self.weights, self.heads, cache.memory, batch, shape, pending)
        return ops.linear(mixed, self.output)
