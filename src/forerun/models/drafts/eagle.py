"""The network of EAGLE 1 and 2."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.models.decoder import FINAL
from forerun.models.drafts.chained import ChainedNetwork, Output
from forerun.models.drafts.source import DraftSource
from forerun.models.layer import Layer, Norm
from forerun.ops.records import Role
from forerun.runtime.layout import Layout


class EagleNetwork(ChainedNetwork):
    def __init__(self, source: DraftSource) -> None:
        loader, config, sizes = source.loader, source.config, source.config.architecture()
        config.check_fits(sizes, source.target.sizes)
        source.check_vocabulary(sizes)
        # Configs are unreliable about biases, so follow the file.
        qkv_bias = loader.weights.has("layers.0.self_attn.q_proj.bias", sizes.qkv_bias)
        self.sizes = sizes = source.windowed(replace(sizes, qkv_bias=qkv_bias))
        self.ops, self.taps = loader.ops, (FINAL,)
        self.embedding, self.head = source.embedding(sizes), source.head(sizes)
        self._fc = loader.linear(
            {"fc": sizes.hidden}, 2 * sizes.hidden, Role.SCORES, loader.weights.has("fc.bias", True)
        )
        rope = sizes.rope_table(source.positions, self.ops.device)
        scopes = [loader.under(f"layers.{index}") for index in range(sizes.layers)]
        self.layers = [Layer.load(scope, sizes, rope) for scope in scopes]
        self.later_norms = [Norm.load(scope, "input_layernorm", sizes.hidden, sizes.eps) for scope in scopes[1:]]
        loader.weights.check_all_taken(but=("t2d", "verifier_"))

    def enter(self, embedded: Tensor, state: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        residual = self.ops.linear(torch.cat([embedded, state], 1).to(self.ops.dtype), self._fc)
        return residual, residual.to(self.ops.dtype)  # the first layer has no input norm

    def leave(self, residual: Tensor, parts: Tensor) -> Output:
        state = residual + parts.sum(0)
        return Output(state, state.to(self.ops.dtype))
