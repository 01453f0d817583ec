"""Drawing with FlashInfer's kernels. The distribution is the usual one, but the draws are not keyed by position."""

import torch
from flashinfer import sampling
from torch import Tensor

from forerun.ops.contract import Sampler
from forerun.ops.records import Batch, Draws, Tables, Top

_NUMBERS_PER_DRAW = 1024  # A row uses one for each round of rejection, and each round halves a range of floats.


class FlashInferSampler:
    def __init__(self, rest: Sampler, device: torch.device) -> None:
        self._rest = rest
        # On the device, since a graph would record a host's offset, and every replay would repeat the draws.
        self._offset = torch.zeros(1, dtype=torch.int64, device=device)

    def adjust(self, logits: Tensor, tables: Tables, batch: Batch) -> Tensor:
        return self._rest.adjust(logits, tables, batch)

    def draw(self, logits: Tensor, tables: Tables, draws: Draws, filtered: bool) -> Tensor:
        request = draws.request
        temperature = tables.temperature[request]
        greedy = temperature == 0
        probs = sampling.softmax(logits, temperature.masked_fill(greedy, 1), enable_pdl=False)
        # The kernels take one seed for a whole batch. Every rank finds the same one here.
        stream = {"seed": tables.seed[request].sum(0, keepdim=True), "offset": self._offset.add_(_NUMBERS_PER_DRAW)}
        if filtered:
            top_k, top_p = tables.top_k[request], tables.top_p[request]
            probs = probs * (probs >= tables.min_p[request, None] * probs.amax(1, keepdim=True))
            # The kernel needs rows that sum to one, while top-p is a share of the mass before min-p.
            kept = probs.sum(1)
            limits = top_k.masked_fill(top_k == 0, logits.shape[1]), (top_p / kept).masked_fill(top_p >= 1, 2)
            tokens = sampling.top_k_top_p_sampling_from_probs(
                probs / kept[:, None], *limits, filter_apply_order="joint", **stream
            )
        else:
            tokens = sampling.sampling_from_probs(probs, **stream)
        return torch.where(greedy, logits.argmax(1).int(), tokens)

    def top(self, logits: Tensor, k: int, noise: tuple[Tables, Draws] | None, vocabulary: Tensor | None) -> Top:
        """A drafter cannot share these draws' noise, so its best guesses are simply its likeliest tokens."""
        return self._rest.top(logits, k, None, vocabulary)
