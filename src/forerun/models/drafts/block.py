"""The backbone of DFlash and DSpark: a block of masks that attends to the target's features, in one pass."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.errors import LaunchError
from forerun.models.drafts.chained import LayerKV
from forerun.models.drafts.convolution import Convolution, plain
from forerun.models.drafts.source import DraftSource
from forerun.models.layer import Layer, Norm
from forerun.models.weights import load_torch_file
from forerun.ops.records import Role
from forerun.runtime.layout import Layout
from forerun.runtime.transfer import upload


class _Sight(NamedTuple):
    """What a layer's rows see."""

    window: int | None
    causal: bool


class BlockNetwork:
    def __init__(self, source: DraftSource) -> None:
        loader, config, target = source.loader, source.config, source.target.sizes
        if config.get("projector_type", "dspark") != "dspark":
            config.refuse("projector_type")
        self.ops, self.sizes = ops, sizes = loader.ops, config.architecture()
        config.check_fits(sizes, target)
        source.check_vocabulary(sizes)
        spread = [round(1 + i * (target.layers - 4) / max(sizes.layers - 1, 1)) for i in range(sizes.layers)]
        self.taps = config.taps([layer + 1 for layer in (spread if sizes.layers > 1 else [target.layers // 2])], target)
        self._embedding, self.head = source.embedding(sizes), source.head(sizes)
        self._embedding_scale = config.get("input_embedding_scale", 1)
        self._mask = self._mask_embedding(source)
        self._logit_scale, self._logit_cap = config.get("output_multiplier", 1), config.get("final_logit_softcapping")

        self._sights = [self._sight(source, index) for index in range(sizes.layers)]
        self._window_from_anchor = config.from_speculators
        self._context_window = source.settings.speculative_draft_window_size
        self._fc = loader.linear({"fc": sizes.hidden}, len(self.taps) * target.hidden, Role.SCORES)
        self._context_norm = Norm.load(loader, "hidden_norm", sizes.hidden, sizes.eps)
        keys_and_values = {
            f"layers.{index}.self_attn.{name}": sizes.kv_heads * sizes.head_size
            for index in range(sizes.layers)
            for name in ("k_proj", "v_proj")
        }
        self._context_kv = loader.linear(keys_and_values, sizes.hidden, Role.PLAIN, sizes.qkv_bias)

        rope = sizes.rope_table(source.positions, ops.device)
        scopes = [loader.under(f"layers.{index}") for index in range(sizes.layers)]
        self._norms = [Norm.load(scope, "input_layernorm", sizes.hidden, sizes.eps) for scope in scopes]
        self._layers = [Layer.load(scope, sizes, rope) for scope in scopes]
        self._wrappers = [
            [
                Convolution(scope.under(name), config, sizes.hidden) if config.get("conv_kernel_size") else plain
                for name in ("attention_conv", "mlp_conv")
            ]
            for scope in scopes
        ]
        self._final_norm = Norm.load(loader, "norm", sizes.hidden, sizes.eps)

    def store_context(self, tapped: Sequence[Tensor], kv: LayerKV, layout: Layout) -> None:
        """Every layer's keys and values come from the same state, so one product makes them all."""
        ops = self.ops
        _, context = self._context_norm(ops.linear(torch.cat(list(tapped), 1).to(ops.dtype), self._fc))
        for index, part in enumerate(ops.linear(context, self._context_kv).chunk(len(self._layers), 1)):
            ops.rope_store(part, self._layers[index].attention.rotary, kv[index], layout.batch)

    def forward(self, anchors: Tensor, kv: LayerKV, layout: Layout) -> Tensor:
        """Final states [B, rows, H] of equal blocks, each starting at its anchor.

        Served, a block is a chunk. In training many share a text, so each is a trail, which says what its rows see.
        """
        blocks, rows = len(anchors), layout.shape.rows // len(anchors)
        residual = torch.cat(
            [self.ops.embed(self._embedding, anchors)[:, None], self._mask.expand(blocks, rows - 1, -1)], 1
        )
        residual = (
            residual.flatten(0, 1) if self._embedding_scale == 1 else residual.flatten(0, 1) * self._embedding_scale
        )
        views, parts = {sight: self._view(sight, layout) for sight in set(self._sights)}, None
        for index, (layer, (around_attention, around_mlp)) in enumerate(zip(self._layers, self._wrappers, strict=True)):
            seeing, first = views[self._sights[index]]
            residual, x = self._norms[index](residual, parts)
            parts = around_attention(partial(layer.attention, kv=kv[index], layout=seeing, first=first), x, rows)
            residual, x = layer.mlp_norm(residual, parts)
            parts = around_mlp(layer.mlp, x, rows)
        return self._final_norm(residual, parts)[1].unflatten(0, (blocks, rows))

    def logits(self, final: Tensor) -> Tensor:
        logits = self.ops.linear(final.flatten(0, 1).contiguous(), self.head.matrix).unflatten(0, final.shape[:2])
        logits = logits if self._logit_scale == 1 else logits * self._logit_scale
        return (logits / self._logit_cap).tanh() * self._logit_cap if self._logit_cap else logits

    def _view(self, sight: _Sight, layout: Layout) -> tuple[Layout, Tensor | None]:
        if layout.shape.trees:
            return layout, None
        batch, rows = layout.batch, layout.shape.span
        anchor = batch.start[:, None].expand(-1, rows).flatten()
        firsts = []
        if sight.window:
            firsts.append(anchor - sight.window if self._window_from_anchor else batch.position - (sight.window - 1))
        if self._context_window:
            firsts.append(anchor - self._context_window)
        if not sight.causal:
            prefix = anchor + rows
            if sight.window and not self._window_from_anchor:
                prefix = prefix.minimum(batch.position + sight.window)
            layout = layout._replace(batch=batch._replace(prefix=prefix))
        return layout, firsts[0].maximum(firsts[-1]).clamp(min=0) if firsts else None

    @staticmethod
    def _sight(source: DraftSource, layer: int) -> _Sight:
        config, window = source.config, source.config.window(layer)
        return _Sight(window, config.get("is_causal", bool(window) and not config.get("sliding_window_non_causal")))

    def _mask_embedding(self, source: DraftSource) -> Tensor:
        file, config = source.checkpoint.folder / "mask_embedding.pt", source.config
        if file.exists():
            stored = load_torch_file(file, source.checkpoint.snapshot)
            vector = stored.get("embedding") if isinstance(stored, dict) else None
            if not isinstance(vector, Tensor) or vector.numel() != self.sizes.hidden:
                raise LaunchError(f"{file} must hold an `embedding` of {self.sizes.hidden} numbers.")
            return vector.to(self.ops.device, torch.float32).view(1, 1, -1)
        token = config.get("mask_token_id")
        if token is None and (source.target_checkpoint.folder / "tokenizer.json").exists():
            added = source.target_checkpoint.read_json("tokenizer.json").get("added_tokens", [])
            token = {entry["content"]: entry["id"] for entry in added}.get(config.get("mask_token", "<|MASK|>"))
        if token not in range(source.target.sizes.vocabulary):
            raise LaunchError(
                f"The draft {config.owner} needs a mask_token_id in the target's vocabulary, not {token}."
            )
        return self.ops.embed(self._embedding, upload([token], torch.int32, self.ops.device))[None].clone()
