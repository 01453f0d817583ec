"""Small heads that condition a block's row on the token chosen before it: DSpark's, and DFlash 2's selector.

Shapes: B blocks, F paths through each, H hidden size, V outputs of the head.
"""

from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from forerun.errors import LaunchError
from forerun.models.drafts.block import BlockNetwork
from forerun.models.drafts.source import DraftSource
from forerun.ops.contract import Sampler
from forerun.ops.records import MAX_TOP


class Conditioned(NamedTuple):
    logits: Tensor  # [B, F, V]
    confidence: Tensor | None  # [B, F] that the best token is right
    memory: Tensor | None  # [B, F, r] for the paths that continue these


class Conditioner(Protocol):
    def __call__(self, logits: Tensor, final: Tensor, previous: Tensor, memory: Tensor | None) -> Conditioned:
        """From one row's `logits` [B, V] and fp32 `final` state [B, H], and each path's `previous` token [B, F]."""


class _Dense(NamedTuple):
    """A product too small to be worth packing."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def load(cls, source: DraftSource, name: str, outputs: int, inputs: int) -> "_Dense":
        return cls(
            source.loader.tensor(f"{name}.weight", outputs, inputs), source.loader.tensor(f"{name}.bias", outputs)
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1)
        if len(self.weight) == 1:  # cuBLAS takes three times as long over a single output
            return (x * self.weight[0]).sum(-1, keepdim=True) + self.bias
        return functional.linear(x, self.weight, self.bias)


def has_confidence_head(source: DraftSource) -> bool:
    enabled = source.config.get("enable_confidence_head", source.config.get("confidence_head_alpha", 0) > 0)
    return enabled or source.loader.weights.has("confidence_head.proj.weight")


class MarkovHead:
    """With a rank of 0 it adds nothing to the logits, and only the confidence head is left."""

    def __init__(self, source: DraftSource, network: BlockNetwork) -> None:
        config, loader, hidden, head = source.config, source.loader, network.sizes.hidden, network.head
        self._ops, self._rank = loader.ops, config.get("markov_rank", 0)
        rank, kind = self._rank, config.get("markov_head_type", "vanilla").lower()
        if kind not in ("vanilla", "gated", "rnn"):
            raise LaunchError(f"The draft {config.owner} has the unknown markov_head_type {kind!r}.")
        self._gate = self._joint = self._confidence = None
        if rank:
            exact, vocabulary = replace(loader, format="full"), source.target.sizes.vocabulary
            self._first = exact.scores("markov_head.markov_w1", network.sizes.vocabulary, rank, vocabulary)
            self._second = loader.scores("markov_head.markov_w2", head.stored, rank, head.rows)
        if rank and kind == "gated":
            self._gate = _Dense.load(source, "markov_head.gate_proj", rank, hidden + rank)
        if rank and kind == "rnn":
            self._joint = _Dense.load(source, "markov_head.joint_proj", 3 * rank, 2 * rank + hidden)
        self._confidence_reads_token = bool(rank) and config.get("confidence_head_with_markov", False)
        if has_confidence_head(source):
            self._confidence = _Dense.load(
                source, "confidence_head.proj", 1, hidden + rank * self._confidence_reads_token
            )

    def __call__(self, logits: Tensor, final: Tensor, previous: Tensor, memory: Tensor | None) -> Conditioned:
        ops, paths = self._ops, previous.shape
        state, logits = final[:, None].expand(*paths, -1), logits[:, None]
        inputs = [state]
        if self._rank:
            bias = token = ops.embed(self._first, previous.flatten().contiguous()).unflatten(0, paths)
            inputs += [token] * self._confidence_reads_token
            if self._gate:
                bias = self._gate(state, token).sigmoid() * token
            if self._joint:
                memory = torch.zeros_like(token) if memory is None else memory
                keep, candidate, output = self._joint(memory, token, state).chunk(3, -1)
                memory, bias = torch.lerp(candidate.tanh(), memory, keep.sigmoid()), output.tanh()
            added = ops.linear(bias.flatten(0, 1).to(ops.dtype).contiguous(), self._second)
            logits = logits + added.unflatten(0, paths)
        confidence = self._confidence(*inputs)[..., 0].sigmoid() if self._confidence else None
        return Conditioned(logits.expand(*paths, -1), confidence, memory)


class Selector:
    """Rescores a row's best few tokens by how well each follows the token before."""

    def __init__(self, source: DraftSource, network: BlockNetwork, sampler: Sampler) -> None:
        loader, rank = source.loader.under("candidate_selector"), source.config.need("selector_rank")
        self._sampler, self._tokens = sampler, network.head.tokens
        self._candidates = min(source.config.need("selector_top_k"), network.head.matrix.outputs)
        self._projection = loader.tensor("hidden_projection.weight", rank, network.sizes.hidden)

        def codebook(name: str) -> Tensor:
            suffix = ".weight" * loader.weights.has(f"{loader.prefix}{name}.weight")
            stored = loader.tensor(name + suffix, network.sizes.vocabulary, rank)
            return functional.pad(stored, (0, 0, 0, max(source.target.sizes.vocabulary - len(stored), 0)))

        self._before, self._after = codebook("predecessor_codebook"), codebook("successor_codebook")

    def __call__(self, logits: Tensor, final: Tensor, previous: Tensor, memory: Tensor | None) -> Conditioned:
        if self._candidates <= MAX_TOP:
            column = self._sampler.top(logits.contiguous(), self._candidates, None, None).token.long()
        else:
            column = logits.topk(self._candidates).indices
        after = self._after[column if self._tokens is None else self._tokens[column]]  # [B, candidates, r]
        query = self._before[previous] * functional.linear(final, self._projection)[:, None]
        scores = logits.gather(1, column)[:, None] + query @ after.mT
        rescored = logits.new_full((*previous.shape, logits.shape[1]), -torch.inf)
        return Conditioned(rescored.scatter_(2, column[:, None].expand_as(scores), scores), None, None)
