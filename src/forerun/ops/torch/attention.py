"""RoPE, the KV write, and attention over a prefix and a trail."""

import torch
from torch import Tensor

from forerun.ops.records import FP8, FP8_LARGEST, Batch, Rotary, Shape
from forerun.ops.torch.layers import rms_norm

# Bounds the scores held at once, in elements.
_SCORES_AT_ONCE = 1 << 26


def rope_store(qkv: Tensor, rotary: Rotary, kv: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, _, size = kv.shape
    heads = qkv.unflatten(1, (-1, size))
    query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = rotary.table[batch.position][:, None].chunk(2, dim=-1)

    def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
        low, high = (x.float() if norm is None else rms_norm(x.float(), norm, rotary.eps)).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)

    new = torch.stack([rotate(key, rotary.key_norm), value]).transpose(1, 2)
    # FP8 has no infinity, so a value too large for it becomes the largest.
    kv[:, :, batch.slot] = new.clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8) if kv.dtype == FP8 else new
    return rotate(query, rotary.query_norm)


def attend(query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, shape: Shape, first: Tensor | None) -> Tensor:
    rows, heads, size = query.shape
    first = torch.zeros_like(batch.prefix) if first is None else first
    out = query.new_zeros(rows + 1, heads * size)  # the extra row takes what padding computes
    for begin, end, longest in (0, shape.trees, shape.width), (shape.trees, shape.trees + shape.chunks, shape.span):
        rows_at_once = max(_SCORES_AT_ONCE // (heads * shape.context), 1)
        for skipped in range(0, longest, rows_at_once):
            steps = torch.arange(skipped, min(skipped + rows_at_once, longest), device=query.device)
            entries_at_once = max(rows_at_once // max(len(steps), size), 1)
            for entry in range(begin, end, entries_at_once):
                offset = batch.offset[entry : min(entry + entries_at_once, end) + 1, None]
                row = offset[:-1] + steps  # [entries, steps]
                live = row < offset[1:]
                # Padding repeats its entry's last row, so that it reads nothing that a live row does not.
                source = torch.where(live, row, offset[1:] - 1).clamp(min=0)
                seen = _attend_rows(query, kv, slots[:, : shape.context], batch, first, source)
                out[torch.where(live, row, rows)] = seen.to(query.dtype)
    return out[:rows]


def _attend_rows(query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, first: Tensor, row: Tensor) -> Tensor:
    """Attention [b, q, heads * d] of the rows [b, q], where each b is one request. k is a key and t a trail step."""
    _, kv_heads, _, size = kv.shape
    grouped = query[row].unflatten(2, (kv_heads, -1)).float() * size**-0.5
    prefix, branch, first = batch.prefix[row, None], batch.branch[row, None], first[row, None]
    position = torch.arange(slots.shape[1], device=row.device)
    step = torch.arange(batch.trail.shape[1], device=row.device)
    sees_key = (position >= first) & (position < prefix)
    sees_step = (prefix + step >= first) & (step < branch)

    # Unseen slots may hold NaN, which a weight of zero would not hide.
    key, value = torch.where(sees_key.any(1)[..., None], kv[:, :, slots[batch.request[row[:, 0]]]].float(), 0)
    trail_key, trail_value = torch.where(sees_step[..., None], kv[:, :, batch.trail[row]].float(), 0)

    scores = torch.cat(
        [torch.einsum("bqhgd,hbkd->bqhgk", grouped, key), torch.einsum("bqhgd,hbqtd->bqhgt", grouped, trail_key)], -1
    )
    sees = torch.cat([sees_key, sees_step], -1)[:, :, None, None]
    weights = scores.masked_fill(~sees, -1e30).softmax(-1)
    on_keys, on_trail = weights.split([len(position), len(step)], -1)
    mixed = torch.einsum("bqhgk,hbkd->bqhgd", on_keys, value)
    return (mixed + torch.einsum("bqhgt,hbqtd->bqhgd", on_trail, trail_value)).flatten(2)
