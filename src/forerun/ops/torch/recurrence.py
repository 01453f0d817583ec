"""The gated delta layer. Every node of a tree replays its own ancestors, so this back end needs no route."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.records import PADDING, Batch, Entries, Outcome, Shape
from forerun.ops.recurrence import RATES, UNIT_EPS, DeltaWeights, Heads, Memory, Walk
from forerun.ops.torch.layers import rms_norm


class TorchRecurrence:
    def __init__(self, ops: object) -> None:
        """It needs nothing of its back end."""

    def plot(self, walk: Walk, batch: Batch, shape: Shape, past_root: bool) -> None:
        row, live = _rows(batch, 0, shape.trees, shape.width)
        parent = torch.where(batch.branch[row] > past_root, batch.parent[row], -1)
        walk.parent[batch.request[row] * live, batch.place[row] * live] = parent

    def mix(
        self,
        projected: Tensor,
        logits: Tensor,
        weights: DeltaWeights,
        heads: Heads,
        memory: Memory,
        batch: Batch,
        shape: Shape,
        pending: bool,
    ) -> Tensor:
        inputs, gate = projected[:, : heads.channels + heads.all_values].tensor_split([heads.channels], 1)
        logits = logits.float().sum(0)
        # The extra row takes what padding computes.
        mixed = gate.new_zeros(shape.rows + 1, heads.value_heads, heads.value_size, dtype=torch.float32)
        if shape.trees and pending:
            row, live = _rows(batch, 0, shape.trees, shape.width)
            row, live = row.flatten(), live.flatten()
            nodes = batch.request[row] * live, batch.place[row] * live
            output = _explore(inputs[row], logits[row], weights, heads, memory, *nodes, shape.depth)
            mixed[torch.where(live, row, shape.rows)] = output
        for first, count, most in (0, 0 if pending else shape.trees, 1), (shape.trees, shape.chunks, shape.span):
            if count:
                row, live = _rows(batch, first, count, min(most, shape.rows))
                request, start = batch.request[row[:, 0]] * live[:, 0], batch.start[first : first + count]
                stream = torch.cat([memory.window[0, request], inputs[row]], 1)
                query, operands = _prepare(stream.unfold(1, heads.taps, 1).mT, logits[row], weights, heads)
                output = _advance(heads, memory, 0, request, start, live, inputs[row], operands, query)
                mixed[torch.where(live, row, shape.rows)] = output
        normed = rms_norm(mixed[:-1], weights.norm, weights.eps).flatten(1)
        gated = torch.where(batch.request[:, None] == PADDING, 0, normed * functional.silu(gate.float()))
        return gated.to(projected.dtype)

    def commit(
        self, heads: Heads, memory: Memory, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome
    ) -> None:
        request, start, path = (field[: shape.trees] for field in (entries.request, batch.start, outcome.path))
        live = torch.arange(path.shape[1], device=path.device) < outcome.advance[: shape.trees, None]
        for layer in range(len(memory.state)):
            inputs, operands = (kept[layer, request[:, None], path] for kept in (memory.inputs, memory.operands))
            _advance(heads, memory, layer, request, start, live, inputs, operands, None)


def _rows(batch: Batch, first: int, count: int, most: int) -> tuple[Tensor, Tensor]:
    """The rows [count, most] of a run of entries, and which of them exist."""
    offset = batch.offset[first : first + count + 1, None]
    row = offset[:-1] + torch.arange(most, device=offset.device)
    live = row < offset[1:]
    return row * live, live


def _prepare(seen: Tensor, logits: Tensor, weights: DeltaWeights, heads: Heads) -> tuple[Tensor, Tensor]:
    """Queries [..., value heads, key size] and operands, from what the convolution has `seen` [..., taps, channels]."""

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (heads.key_heads, -1))
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)

    convolved = functional.silu((seen * weights.filter).sum(-2))
    query, key, value = convolved.split([heads.all_keys, heads.all_keys, heads.all_values], -1)
    query, key = _by_value_head(unit(query) * heads.key_size**-0.5, heads), unit(key)
    beta, time = logits.chunk(2, -1)
    decay = torch.exp(-weights.log_rate.exp() * functional.softplus(time + weights.time_bias))
    overlap = (query * _by_value_head(key, heads)).sum(-1)
    rates = functional.pad(torch.stack([decay, beta.sigmoid(), overlap], -1), (0, RATES - 3))
    operands = torch.cat([key.flatten(-2), value, rates.flatten(-2)], -1)
    return query, functional.pad(operands, (0, heads.operands - operands.shape[-1]))


def _by_value_head(x: Tensor, heads: Heads) -> Tensor:
    return x[..., None, :].expand(*x.shape[:-1], heads.value_heads // heads.key_heads, -1).flatten(-3, -2)


def _step(heads: Heads, state: Tensor, operands: Tensor, live: Tensor) -> Tensor:
    """The states [n, value heads, key size, value size] after a step of those that are `live` [n]."""
    key, value, rest = operands.tensor_split([heads.all_keys, heads.all_keys + heads.all_values], 1)
    key = _by_value_head(key.unflatten(1, (heads.key_heads, -1)), heads)[..., None, :]
    decay, beta = (rest[:, index : RATES * heads.value_heads : RATES, None, None] for index in range(2))
    change = beta * (value.unflatten(1, (heads.value_heads, 1, -1)) - decay * (key @ state))
    return torch.where(live[:, None, None, None], decay * state + key.mT * change, state)


def _read(query: Tensor, state: Tensor) -> Tensor:
    return (query[..., None, :] @ state).squeeze(-2)


def _advance(
    heads: Heads,
    memory: Memory,
    layer: int,
    request: Tensor,
    start: Tensor,
    live: Tensor,
    inputs: Tensor,
    operands: Tensor,
    query: Tensor | None,
) -> Tensor:
    """Commit the `live` [n, steps] tokens of each request. Returns their outputs, if there are queries."""
    states, windows = memory.state[layer].unflatten(2, (heads.key_size, -1)), memory.window[layer]
    count, to_mark = live.sum(1), memory.mark[request, 0] - start
    state = marked = states[request]
    outputs = state.new_zeros(*live.shape, heads.value_heads, heads.value_size)
    for step in range(live.shape[1]):
        state = _step(heads, state, operands[:, step], live[:, step])
        marked = torch.where(to_mark[:, None, None, None] == step + 1, state, marked)
        if query is not None:
            outputs[:, step] = _read(query[:, step], state)

    reached = (to_mark > 0) & (to_mark <= count)
    snapshot = torch.where(reached, memory.mark[request, 1], PADDING)
    stream = torch.cat([windows[request], inputs], 1)
    entry, tap = torch.arange(len(request), device=live.device), torch.arange(heads.taps - 1, device=live.device)
    for target, result, steps in (snapshot, marked, to_mark * reached), (request, state, count):
        states[target], windows[target] = result, stream[entry[:, None], steps[:, None] + tap]
    return outputs


def _explore(
    inputs: Tensor,
    logits: Tensor,
    weights: DeltaWeights,
    heads: Heads,
    memory: Memory,
    request: Tensor,
    place: Tensor,
    depth: int,
) -> Tensor:
    """The outputs of nodes, which become pending."""
    lineage = [place]  # upward, and then on from -1 into the window
    for _ in range(max(depth, heads.taps - 1)):
        below = lineage[-1]
        lineage.append(torch.where(below >= 0, memory.walk.parent[request, below.clamp(min=0)], below - 1))

    memory.inputs[0, request, place] = inputs
    owner, near = request[:, None], torch.stack(lineage[: heads.taps][::-1], 1)
    committed = memory.window[0, owner, near.clamp(max=-1)]
    seen = torch.where(near[..., None] < 0, committed, memory.inputs[0, owner, near.clamp(min=0)])
    query, memory.operands[0, request, place] = _prepare(seen, logits, weights, heads)

    state = memory.state[0, request].unflatten(2, (heads.key_size, -1))
    for node in reversed(lineage[: depth + 1]):
        state = _step(heads, state, memory.operands[0, request, node.clamp(min=0)], node >= 0)
    return _read(query, state)
