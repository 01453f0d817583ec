"""A whole decoder: the target, or a draft that is a model of its own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache as memoised

import torch
from torch import Tensor

from forerun.cache.kv import FullCache
from forerun.cache.model import ModelCache
from forerun.cache.recurrent import RecurrentCache
from forerun.models.architecture import Architecture
from forerun.models.layer import Layer, Norm, RecurrentLayer
from forerun.models.weights import Loader, Weights
from forerun.ops.records import Linear
from forerun.runtime.layout import Layout

# The tap for the state after the last norm. Tap i >= 0 is the residual stream that enters layer i.
FINAL = -1

# Where checkpoints keep the multi-token prediction modules that they carry for drafting.
MTP_PREFIXES = ("mtp_layers.", "mtp.")


class Decoder:
    def __init__(self, loader: Loader, sizes: Architecture, positions: int, embedding: Linear, head: Linear) -> None:
        self.ops, self.sizes, self.embedding, self.head = loader.ops, sizes, embedding, head
        rope = memoised(lambda local: sizes.rope_table(positions, loader.ops.device, local))

        def layer(index: int, scope: Loader) -> Layer | RecurrentLayer:
            dense = sizes.mixture is not None and index in sizes.mixture.dense_layers
            if index in sizes.recurrent_layers:
                return RecurrentLayer.load(scope, sizes, dense)
            return Layer.load(scope, sizes, rope(index in sizes.local_layers), dense=dense)

        scopes = [loader.under(f"layers.{index}") for index in range(sizes.layers)]
        self._norms = [Norm.of_stream(scope, "input_layernorm", sizes) for scope in scopes]
        self._layers = [layer(index, scope) for index, scope in enumerate(scopes)]
        self._final_norm = Norm.of_stream(loader, "norm", sizes)
        self._embedding_scale = float(torch.tensor(sizes.hidden**0.5, dtype=self.ops.dtype))  # rounded, as trained
        loader.weights.check_all_taken(but=(*MTP_PREFIXES, "embed_tokens", "lm_head"))

    def recurrent_cache(self, rows: int, places: int, snapshots: int = 0) -> RecurrentCache | None:
        shape = self.sizes.recurrent_shape
        return shape and RecurrentCache(self.ops, shape, rows, snapshots, places)

    def cache_of(self, kv: Tensor, recurrent: RecurrentCache | None) -> ModelCache:
        """`kv` holds every position of every attention layer."""
        return ModelCache(FullCache(self.ops, kv), recurrent, self.sizes.recurrent_layers)

    def plain_cache(self, slots: int, rows: int, places: int = 1) -> ModelCache:
        """For running the model outside an engine."""
        return self.cache_of(self.sizes.kv_shape.allocate(slots, self.ops), self.recurrent_cache(rows, places))

    def forward(self, layout: Layout, cache: ModelCache, taps: Sequence[int] = ()) -> tuple[Tensor, dict[int, Tensor]]:
        """Writes the rows' KV. Returns their final states [T, H], and the tapped states by tap."""
        firsts = {window: layout.first_in(window) for window in set(self.sizes.windows)}
        residual, parts = self.ops.embed(self.embedding, layout.batch.token), None
        if self.sizes.scaled_embedding:
            residual = residual * self._embedding_scale
        tapped = {}
        for index, (memory, seen) in enumerate(cache.by_layer(layout)):
            residual, x = self._norms[index](residual, parts)
            if index in taps:
                tapped[index] = residual
            residual, parts = self._layers[index](residual, x, memory, seen, firsts[self.sizes.windows[index]])
        tapped[self.sizes.layers], tapped[FINAL] = self._final_norm(residual, parts)
        return tapped[FINAL], {tap: tapped[tap] for tap in taps}

    def logits(self, final: Tensor, layout: Layout) -> Tensor:
        """[S, V] for the sampled rows."""
        return self.ops.linear(layout.sampled(final), self.head)


def load_target(loader: Loader, sizes: Architecture, positions: int) -> Decoder:
    """An embedding is only looked up, so rounding it gains no time, unless it is the head as well."""
    name, shape = head_name(loader.weights, sizes), (sizes.vocabulary, sizes.hidden, sizes.vocabulary)
    embedding = head = loader.for_head().scores(name, *shape)
    if name != "embed_tokens":
        embedding = replace(loader, format="full").scores("embed_tokens", *shape)
    return Decoder(loader, sizes, positions, embedding, head)


def head_name(weights: Weights, sizes: Architecture) -> str:
    """A stored head wins over a config that says it is tied, unless it is a mere copy."""
    return "embed_tokens" if sizes.tied and not has_own_head(weights, sizes) else "lm_head"


def has_own_head(weights: Weights, sizes: Architecture) -> bool:
    if not weights.has("lm_head.weight"):
        return False
    head, embedding = (
        weights.take(f"{it}.weight", sizes.vocabulary, sizes.hidden) for it in ("lm_head", "embed_tokens")
    )
    return not (isinstance(head, Tensor) and isinstance(embedding, Tensor) and torch.equal(head, embedding))
