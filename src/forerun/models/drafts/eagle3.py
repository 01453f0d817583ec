"""The network of EAGLE3, in the SafeAILab, SpecForge, speculators and DeepSpec layouts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from forerun.models.decoder import FINAL
from forerun.models.drafts.chained import ChainedNetwork, Output
from forerun.models.drafts.source import DraftSource
from forerun.models.layer import Layer, Norm
from forerun.ops.records import Role
from forerun.runtime.layout import Layout

_OLD_TAP_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")


class Eagle3Network(ChainedNetwork):
    def __init__(self, source: DraftSource) -> None:
        loader, config, target = source.loader, source.config, source.target.sizes
        weights, sizes = loader.weights, config.architecture()
        config.check_fits(sizes, target)
        source.check_vocabulary(sizes)
        # DeepSpec's config is a copy of the target's, whose depth may have stayed in it.
        layers = config.get("draft_num_hidden_layers", 1 if sizes.layers == target.layers else sizes.layers)
        while weights.has(f"layers.{layers}.mlp.down_proj.weight"):
            layers += 1
        self.sizes = sizes = source.windowed(replace(sizes, windows=tuple(map(config.window, range(layers)))))
        self.ops, self.taps = loader.ops, (FINAL,)
        if config.get("use_aux_hidden_state", True):
            self.taps = config.taps((2, target.layers // 2, target.layers - 3), target)
        # Only speculators leaves out the head of a draft that has its own vocabulary.
        own_head = "draft_vocab_size" in config.fields and not config.from_speculators and not sizes.tied
        self.embedding, self.head = source.embedding(sizes), source.head(sizes, own_head)
        self._norm_before_residual = config.get("norm_before_residual", False)
        self._norm_output = config.get("norm_output", False)

        def norm(name: str, size: int = sizes.hidden) -> Norm:
            return Norm.load(loader, name, size, sizes.eps)

        joined = len(self.taps) * target.hidden
        self._joined_norm = norm("input_norm", joined) if config.get("norm_before_fc") else None
        self._tap_norms = []
        if config.get("fc_norm") or config.get("use_aux_norm"):
            old = len(self.taps) == len(_OLD_TAP_NORMS) and weights.has(f"{_OLD_TAP_NORMS[0]}.weight")
            names = _OLD_TAP_NORMS if old else [f"fc_norm.{index}" for index in range(len(self.taps))]
            self._tap_norms = [norm(name, target.hidden) for name in names]
        self._fc = None
        if self.taps != (FINAL,) or sizes.hidden != target.hidden or weights.has("fc.weight"):
            self._fc = loader.linear({"fc": sizes.hidden}, joined, Role.SCORES, weights.has("fc.bias"))

        first = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        later = [f"layers.{index}" for index in range(1, layers)]
        rope = sizes.rope_table(source.positions, self.ops.device)
        self._token_norm, self._state_norm = norm(f"{first}.input_layernorm"), norm(f"{first}.hidden_norm")
        self.layers = [Layer.load(loader.under(first), sizes, rope, 2 * sizes.hidden)]
        self.layers += [Layer.load(loader.under(name), sizes, rope) for name in later]
        self.later_norms = [
            norm(f"{name}.{'hidden_norm' if weights.has(f'{name}.hidden_norm.weight') else 'input_layernorm'}")
            for name in later
        ]
        self._final_norm = norm("norm")
        weights.check_all_taken(but=("t2d", "verifier_"))

    def read_target(self, tapped: Sequence[Tensor]) -> Tensor:
        if self._fc is None:
            return tapped[0].float()
        if self._tap_norms:
            tapped = [norm(state.float())[1] for norm, state in zip(self._tap_norms, tapped, strict=True)]
        joined = torch.cat(list(tapped), 1)
        x = self._joined_norm(joined.float())[1] if self._joined_norm else joined.to(self.ops.dtype)
        return self.ops.linear(x, self._fc)

    def enter(self, embedded: Tensor, state: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(state)[1]
        residual = normed.float() if self._norm_before_residual else state
        return residual, torch.cat([self._token_norm(embedded)[1], normed], 1)

    def leave(self, residual: Tensor, parts: Tensor) -> Output:
        state, final = self._final_norm(residual, parts)
        return Output(final.float() if self._norm_output else state, final)
