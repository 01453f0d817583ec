"""A mixture of experts with static shapes: pairs are sorted by expert into tiles, and each tile is one product."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from forerun.ops.experts import Bank, Stack
from forerun.ops.records import PADDING, Linear

if TYPE_CHECKING:
    from forerun.ops.torch.backend import TorchOps

# Bounds the copies of weights that are gathered for tiles, in elements.
_GATHERED_AT_ONCE = 1 << 26


class TorchExperts:
    def __init__(self, ops: "TorchOps") -> None:
        self._ops = ops

    def stack(self, matrices: Iterable[Linear], count: int) -> Stack:
        each: list[Linear] = []
        stacked: dict[str, Tensor] = {}
        for index, matrix in enumerate(matrices):
            for field, tensor in _tensors(matrix).items():
                if index == 0:
                    stacked[field] = tensor.new_empty(count, *tensor.shape)
                # Not `set_`, after which a view would still keep the memory of its old base.
                torch.utils.swap_tensors(tensor, stacked[field][index].copy_(tensor))
            each.append(matrix)
        return Stack(tuple(each), each[0]._replace(**stacked))  # type: ignore[arg-type]

    def mix(self, x: Tensor, logits: Tensor, bank: Bank, shared: Tensor | None, request: Tensor | None) -> Tensor:
        logits = logits.sum(0)
        expert, weight = _route(logits[:, : bank.experts], bank)
        runs = (expert >= 0) & (expert < bank.held) & weight.isfinite()
        if request is not None:
            runs &= request[:, None] != PADDING
        tile_expert, members, place = _group(torch.where(runs, expert, bank.held).flatten(), bank.held)
        inner = self._multiply(x[members // bank.chosen], bank.gate_up, tile_expert)
        outputs = self._multiply(inner, bank.down, tile_expert).flatten(0, 1)
        total = x.new_zeros(x.shape, dtype=torch.float32)
        for choice, at in enumerate(place.view_as(expert).T):
            total = total + torch.where(runs[:, choice, None], outputs[at] * weight[:, choice, None], 0)
        if shared is not None:
            total = total + shared.sum(0) * logits[:, -1:].sigmoid()
        return total[None]

    def _multiply(self, x: Tensor, stack: Stack, tile_expert: Tensor) -> Tensor:
        """x is [tiles, height, inputs]."""
        whole = stack.whole
        product = torch.vmap(lambda rows, fields: self._ops.linear(rows, whole._replace(**fields)))
        at_once = max(_GATHERED_AT_ONCE // (whole.inputs * whole.outputs), 1)
        return torch.cat(
            [
                product(rows, {field: tensor.index_select(0, experts) for field, tensor in _tensors(whole).items()})
                for rows, experts in zip(x.split(at_once), tile_expert.split(at_once), strict=True)
            ]
        )


def _tensors(matrix: Linear) -> dict[str, Tensor]:
    return {field: value for field, value in matrix._asdict().items() if isinstance(value, Tensor)}


def _route(logits: Tensor, bank: Bank) -> tuple[Tensor, Tensor]:
    """Each row's choices [T, K], counted from the bank's first expert, and their weights."""
    ranked, expert = logits.sort(dim=1, descending=True, stable=True)
    weight = (ranked[:, : bank.chosen] if bank.renormalise else ranked).softmax(1)
    return expert[:, : bank.chosen] - bank.first, weight[:, : bank.chosen]


def _group(expert: Tensor, held: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile's expert, its pairs [tiles, height], and each pair's place among those.

    A pair whose expert is `held` gets any place, and spare places hold any pair.
    """
    pairs, device = len(expert), expert.device
    height = max(-(-pairs // held), 1)
    tiles = min(pairs, pairs // height + held)
    ranked, order = expert.sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(held + 1, device=device))
    spans = (bounds.diff() + height - 1) // height  # tiles of each expert
    ends = spans.cumsum(0)
    shift = (ends - spans) * height - bounds[:-1]  # from a pair's place in `order` to its place in the tiles
    tile_expert = torch.searchsorted(ends, torch.arange(tiles, device=device), right=True).clamp(max=held - 1)
    sorted_place = torch.arange(tiles * height, device=device).view(tiles, height) - shift[tile_expert, None]
    place = order.argsort() + shift[expert.clamp(max=held - 1)]
    return tile_expert, order[sorted_place.clamp(max=pairs - 1)], place.clamp(max=tiles * height - 1)
