"""The sampling rule: the allowed token with the best logit / temperature + gumbel(seed, position, token)."""

import torch
from torch import Tensor

from forerun.ops.noise import BELOW_ONE, FULL_MASS, GOLDEN, MIX_FIRST, MIX_SECOND
from forerun.ops.records import Batch, Draws, Tables, Top

_WORD = 0xFFFFFFFF


class TorchSampler:
    def adjust(self, logits: Tensor, tables: Tables, batch: Batch) -> Tensor:
        request, position = batch.draws
        counts = tables.counts[request]
        # A node's place is its row within its entry, and the root is counted already.
        row = batch.sampled
        root_row = row - batch.place[row]
        for _ in range(batch.trail.shape[1]):
            guessed = batch.parent[row] >= 0
            counts.scatter_add_(1, batch.token[row, None].long(), guessed[:, None].int())
            row = torch.where(guessed, root_row + batch.parent[row], row)

        seen = counts > 0
        scores = logits - tables.frequency_penalty[request, None] * counts
        scores = scores - tables.presence_penalty[request, None] * seen
        repetition = torch.where(seen, tables.repetition_penalty[request, None], 1)
        scores = torch.where(scores > 0, scores / repetition, scores * repetition) + tables.bias[request]
        banned = (tables.ends[request] > 0) & (position < tables.min_length[request])[:, None]
        return torch.where(tables.adjusted[request, None] > 0, scores.masked_fill(banned, -torch.inf), logits)

    def draw(self, logits: Tensor, tables: Tables, draws: Draws, filtered: bool) -> Tensor:
        scores = _scores(logits, tables, draws, None)
        if filtered:
            scores = scores.masked_fill(~_allowed(logits, tables, draws.request), -torch.inf)
        return scores.argmax(1).int()

    def top(self, logits: Tensor, k: int, noise: tuple[Tables, Draws] | None, vocabulary: Tensor | None) -> Top:
        scores = logits if noise is None else _scores(logits, *noise, vocabulary)
        best = scores.amax(1, keepdim=True)
        log_total = best + (_mass(scores - best).sum(1, keepdim=True) / FULL_MASS).log()
        # `topk` leaves ties open, so rank by the score's bits, as an ordered integer, and then by the column.
        bits = (scores + 0.0).view(torch.int32).long()
        order = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32
        column = (order - torch.arange(scores.shape[1], device=scores.device)).topk(k).indices
        token = column.int() if vocabulary is None else vocabulary[column]
        return Top(token, scores.gather(1, column) - log_total, log_total[:, 0])


def gumbel(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    """Noise [S, V] that depends on nothing but its three arguments."""
    first = _mix(_mix(_mix(position.long() + GOLDEN & _WORD) ^ seed & _WORD) ^ seed >> 32 & _WORD)
    second = _mix(_mix(first + position & _WORD) + (seed & _WORD) & _WORD)
    bits = _mix(_mix(token ^ first[:, None]) + second[:, None] & _WORD)
    # Small uniforms, which floats resolve finely, make the upper tail.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=BELOW_ONE)
    return -(-(-uniform).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * MIX_FIRST & _WORD
    x = (x ^ x >> 13) * MIX_SECOND & _WORD
    return x ^ x >> 16


def _scores(logits: Tensor, tables: Tables, draws: Draws, vocabulary: Tensor | None) -> Tensor:
    token = torch.arange(logits.shape[1], device=logits.device) if vocabulary is None else vocabulary.long()
    temperature = tables.temperature[draws.request, None]
    noise = gumbel(tables.seed[draws.request], draws.position, token)
    return torch.where(temperature > 0, logits / temperature + noise, logits)


def _mass(below_best: Tensor) -> Tensor:
    return (below_best.exp() * FULL_MASS).long()


def _allowed(logits: Tensor, tables: Tables, request: Tensor) -> Tensor:
    """Each filter judges the whole tempered distribution, as in SGLang. Equal logits rank by token id."""
    temperature, top_k, top_p, min_p = (
        setting[request, None] for setting in (tables.temperature, tables.top_k, tables.top_p, tables.min_p)
    )
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    mass = _mass((ranked - ranked[:, :1]) / torch.where(temperature > 0, temperature, 1))
    running = mass.cumsum(1)
    rank = torch.arange(logits.shape[1], device=logits.device)
    allowed = (top_k == 0) | (rank < top_k)
    allowed &= (top_p >= 1) | ((running - mass).float() < top_p * running[:, -1:].float())
    allowed &= mass.float() >= min_p * FULL_MASS
    return torch.empty_like(allowed).scatter_(1, order, allowed | (rank == 0))
