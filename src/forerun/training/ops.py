"""The PyTorch back end, made quick to differentiate over whole texts."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.records import Batch, Linear, Role, Shape
from forerun.ops.torch.backend import TorchOps


class TrainingOps(TorchOps):
    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        """Without the reference's round trip through fp32. No draft that is trained here has a bias."""
        y = functional.linear(x, matrix.weight)
        if matrix.role is Role.GATED:
            gate, up = y.chunk(2, dim=1)
            return functional.silu(gate) * up
        return y.float() if matrix.role is Role.SCORES else y[None] if matrix.role is Role.PARTIAL else y

    def attend(
        self, query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, shape: Shape, first: Tensor | None
    ) -> Tensor:
        """For the layouts of `Lesson`, in which the rows of a text share one product with its keys.

        Letters: h KV heads, g query heads of each, n groups of `shape.width` rows with one trail, t trail steps.
        """
        given = query.dtype
        if query.is_cpu:
            # There each new shape of a bf16 product is compiled, which takes longer than one text's product.
            query, kv = query.float(), kv.float()
        (rows, heads, size), kv_heads = query.shape, kv.shape[1]
        group, lengths, steps = heads // kv_heads, batch.start.tolist(), batch.trail.shape[1]
        counts = (batch.offset.diff() * group).tolist()
        grouped = (query * size**-0.5).unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)  # [h, T * g, d]
        keys, values = (part.split([*lengths, kv.shape[2] - sum(lengths)], 1) for part in kv)

        position = torch.arange(max(lengths), device=query.device)
        hidden = position >= batch.prefix[:, None]
        hidden = hidden if first is None else hidden | (position < first[:, None])
        masks = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat_interleave(group, 0).split(counts)
        scores = [
            torch.baddbmm(mask[:, : key.shape[1]], own, key.mT)
            for own, key, mask in zip(grouped.split(counts, 1), keys, masks, strict=False)
        ]

        if steps:
            trail, by_trail = batch.trail[:: shape.width], (-1, shape.width * group)
            trail_keys, trail_values = kv.index_select(2, trail.flatten()).unflatten(2, trail.shape)  # [h, n, t, d]
            on_trail = (grouped.unflatten(1, by_trail) @ trail_keys.mT).flatten(1, 2).split(counts, 1)
            joined = (torch.cat(pair, 2).softmax(2) for pair in zip(scores, on_trail, strict=True))
            weights, on_trail = zip(*(both.split([both.shape[2] - steps, steps], 2) for both in joined), strict=True)
        else:
            weights = tuple(text.softmax(2) for text in scores)
        mixed = torch.cat([weight @ value for weight, value in zip(weights, values, strict=False)], 1)
        if steps:
            mixed = mixed + (torch.cat(on_trail, 1).unflatten(1, by_trail) @ trail_values).flatten(1, 2)
        return mixed.to(given).unflatten(1, (rows, group)).transpose(0, 1).flatten(1)
