"""First weights whose attention already does something useful.

From random weights, a draft takes many steps to find the tokens just before it, and more to copy a phrase. Both are
set here by least squares on a few texts. They are ordinary weights, which training goes on to change.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from forerun.ops.torch.layers import rms_norm
from forerun.training.lesson import Lesson

_NEAR_PAIRS = 3 / 8  # the share of RoPE's pairs, from the quickest, that tells distance
_NEARNESS, _SELF = 2.7, 1.4
_MATCH, _COPYING = 1.6, 1.3


def prime_block(weights: Mapping[str, Tensor], lesson: Lesson, embedding: Tensor, mask: int, head_size: int) -> None:
    """A mask knows nothing until it looks at its anchor and at the end of the text."""
    context, tokens = _inputs(weights, lesson, embedding)
    one = _constant(torch.cat([context, tokens, _normed(embedding[mask]).expand(len(tokens) // 4, -1)]))
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            _look_nearby(weight, one, head_size)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            weight *= 1.2


def prime_chained(weights: Mapping[str, Tensor], lesson: Lesson, shared: tuple[Tensor, Tensor], head_size: int) -> None:
    """A row reads its own token only through attention, so heads look at their own row and near it. A few copy."""
    query, key, value, output = (weights[f"midlayer.self_attn.{name}_proj.weight"] for name in "qkvo")
    fc, (embedding, head), group = weights["fc.weight"], shared, len(query) // len(key)
    hidden, half = len(fc), head_size // 2
    copiers = min(len(key) // head_size // 2, hidden // (2 * head_size))
    later = lesson.upload(lesson.position.nonzero()[0])
    ids = lesson.upload(lesson.tokens)[later]
    tokens = _normed(embedding[ids])
    # Random axes, clear of the direction that all embeddings share.
    axes = torch.cat([tokens.mean(0, keepdim=True), value[: copiers * head_size, :hidden]])
    axes = torch.linalg.qr(axes.T).Q.T[1:]
    naming = axes[: copiers * half] / (tokens @ axes.T).square().mean().sqrt()

    # The state's first channels name the token that it was made at, which the earliest tap still shows.
    earliest = lesson.tapped[later, :hidden].float()
    fc[: len(naming)] = 0
    fc[: len(naming), :hidden] = 0.7 * _least_squares(earliest, tokens @ naming.T, 0.03)
    states = _inputs(weights, lesson, embedding)[0]

    key *= _SELF
    one = _constant(torch.cat([tokens, states], 1))
    _look_nearby(key, one, head_size)
    query.copy_(key.unflatten(0, (-1, head_size)).repeat_interleave(group, 0).flatten(0, 1))

    # An induction head: find the rows that came just after this row's token, and guess their tokens.
    # It matches in the pairs that RoPE turns slowest, so that distance matters little.
    slow = torch.arange(head_size, device=fc.device).view(4, -1)[1::2].flatten()
    guessing = _least_squares(_normed(head[ids]), tokens @ axes.T, 0.03)
    for index in range(copiers):
        own, asking = (slice(at * head_size, (at + 1) * head_size) for at in (index, index * group))
        named = torch.arange(index * half, (index + 1) * half, device=fc.device)
        query[asking], key[own], value[own] = 0, 0, 0
        query[asking][slow, :hidden] = _MATCH * naming[named]
        key[own][slow, hidden + named] = _MATCH / states[:, named].square().mean().sqrt()
        value[own, :hidden], output[:, asking] = axes[own], _COPYING * guessing[own].T


def _inputs(weights: Mapping[str, Tensor], lesson: Lesson, embedding: Tensor) -> tuple[Tensor, Tensor]:
    """The normed states and embeddings. A text's first position is left out, since its states are outliers."""
    later = lesson.upload(lesson.position.nonzero()[0])
    states = lesson.tapped[later].float() @ weights["fc.weight"].T
    return _normed(states), _normed(embedding[lesson.upload(lesson.tokens)[later]])


def _look_nearby(projection: Tensor, one: Tensor, head_size: int) -> None:
    """Where a query and a key share a constant, RoPE makes their product fall with distance."""
    projection.unflatten(0, (-1, head_size))[:, : round(_NEAR_PAIRS * head_size / 2)] += _NEARNESS * one


def _constant(inputs: Tensor) -> Tensor:
    """The weights that read about 1 from any input, in place of the bias that these layouts lack."""
    return _least_squares(inputs, torch.ones_like(inputs[:, :1]), 0.3)[0]


def _least_squares(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    gram = inputs.T @ inputs / len(inputs)
    gram.diagonal().add_(ridge)
    return torch.linalg.solve(gram, inputs.T @ outputs / len(inputs)).T


def _normed(x: Tensor) -> Tensor:
    return rms_norm(x.float(), x.new_ones(()), 1e-6)
