"""Logprobs of sampled tokens and of prompts."""

import torch
from torch import Tensor

from forerun.engine.state import DeviceState
from forerun.models.decoder import Decoder
from forerun.ops.contract import Sampler
from forerun.ops.records import Batch

_ROWS_AT_ONCE = 256  # bounds the logits held for a prompt


def process_logits(state: DeviceState, logits: Tensor, scores: Tensor, request: Tensor) -> Tensor:
    """Return the logits [S, V] that output logprobs are computed from.

    A request that asks for original logprobs gets its `logits`, bit for bit. The others get `scores` (the logits after
    penalties, bias and masks) divided by their temperature, as in SGLang.
    """
    if scores is not logits:
        scores = torch.where(state.original_logprobs[request, None], logits, scores)
    temperature = state.logprob_temperature[request, None]
    # Subtracting the maximum first keeps fp32 precision at low temperatures.
    return (scores - torch.where(temperature == 1, 0, scores.amax(1, keepdim=True))) / temperature


def score_samples(
    sampler: Sampler, state: DeviceState, logits: Tensor, request: Tensor, token: Tensor, top: int, watched: int
) -> dict[str, Tensor]:
    """For each row of logits: `token`'s logprob, the `top` best, and those of its request's `watched` tokens."""
    best = sampler.top(logits, top, None, None)
    named = torch.cat([token[:, None], state.watched[request, :watched]], 1) if watched else token[:, None]
    own = logits.gather(1, named.long()) - best.log_total[:, None]
    return {"logprob": own, "top_token": best.token, "top_logprob": best.logprob}


def score_prompts(
    sampler: Sampler,
    state: DeviceState,
    model: Decoder,
    final: Tensor,
    batch: Batch,
    spans: tuple[tuple[int, range], ...],
    top: int,
    watched: int,
) -> dict[str, Tensor]:
    """The same for the tokens that follow some rows of some entries, in order."""
    rows = torch.cat(
        [batch.offset[entry] + torch.arange(span.start, span.stop, device=final.device) for entry, span in spans]
    )
    parts = []
    for block in rows.split(_ROWS_AT_ONCE):
        request = batch.request[block]
        following = state.tables.tokens[request, batch.position[block] + 1]
        logits = model.ops.linear(final[block], model.head)
        parts.append(score_samples(sampler, state, logits, request, following, top, watched))
    return {f"prompt_{name}": torch.cat([part[name] for part in parts]) for name in parts[0]}
