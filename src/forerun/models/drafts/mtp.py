"""A multi-token prediction module from the target's own files, in Qwen3.5's layout or MiMo-7B's."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.models.decoder import FINAL
from forerun.models.drafts.chained import ChainedNetwork, Output
from forerun.models.drafts.source import DraftSource
from forerun.models.layer import Layer, Norm
from forerun.ops.records import Role
from forerun.runtime.layout import Layout

# The norms of the token, of the state and of the output, and then the projection.
_QWEN_NAMES = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"
_MIMO_NAMES = "token_layernorm", "hidden_layernorm", "final_layernorm", "input_proj"


class MtpNetwork(ChainedNetwork):
    def __init__(self, source: DraftSource, index: int, rope: Tensor, normed_state: bool) -> None:
        """Without `normed_state` it hands on its state from before the last norm, as chained modules expect."""
        target, files = source.target.sizes, source.target_loader
        self._mimo = not files.weights.has("mtp.fc.weight", usually=target.output_gate)
        loader = files.under(f"mtp_layers.{index}" if self._mimo else "mtp")
        layer = loader if self._mimo else loader.under(f"layers.{index}")
        self.sizes = sizes = source.windowed(replace(target, windows=(None,), delta=None))
        self.ops, self.taps, self.embedding = loader.ops, (FINAL,), source.target.embedding
        self._first_position, self._normed_state = index + 1, normed_state
        *norms, projection = _MIMO_NAMES if self._mimo else _QWEN_NAMES
        self._token_norm, self._state_norm, self._final_norm = (Norm.of_stream(loader, name, sizes) for name in norms)
        self._input_norm = Norm.of_stream(layer, "input_layernorm", sizes)
        self._projection = loader.linear({projection: sizes.hidden}, 2 * sizes.hidden, Role.SCORES)
        self.layers, self.later_norms = [Layer.load(layer, sizes, rope)], []
        loader.weights.check_all_taken(under=layer.prefix)

    def enter(self, embedded: Tensor, state: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        if self._mimo:  # it blanks the token of a module's first row, and puts the state first
            embedded = embedded * (layout.batch.position != self._first_position)[:, None]
        halves = [self._token_norm(embedded)[1], self._state_norm(state)[1]]
        return self._input_norm(self.ops.linear(torch.cat(halves[::-1] if self._mimo else halves, 1), self._projection))

    def leave(self, residual: Tensor, parts: Tensor) -> Output:
        state, final = self._final_norm(residual, parts)
        return Output(final.float() if self._normed_state else state, final)
