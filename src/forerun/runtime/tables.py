"""Making the device state that outlives a step."""

import mmap
from math import prod

import torch
from torch import Tensor

from forerun.ops.records import COST_PER_BIT, MAX_CAPACITY, VOTE_BITS, Places, Tables, Tree


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that, on the CPU, take no memory until they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def make_tables(rows: int, positions: int, vocabulary: int, device: torch.device) -> Tables:
    def table(dtype: torch.dtype, *shape: int) -> Tensor:
        return zeros((rows, *shape), dtype, device)

    return Tables(
        tokens=table(torch.int32, positions),
        slots=table(torch.int32, positions),
        length=table(torch.int32),
        limit=table(torch.int32),
        seed=table(torch.int64),
        temperature=table(torch.float32),
        top_k=table(torch.int32),
        top_p=table(torch.float32),
        min_p=table(torch.float32),
        adjusted=table(torch.int32),
        min_length=table(torch.int32),
        frequency_penalty=table(torch.float32),
        presence_penalty=table(torch.float32),
        repetition_penalty=table(torch.float32),
        counts=table(torch.int32, vocabulary),
        ends=table(torch.uint8, vocabulary),
        bias=table(torch.float32, vocabulary),
    )


def make_tree(entries: int, capacity: int, voters: int, device: torch.device) -> Tree:
    def table(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    return Tree(
        size=table(entries),
        room=table(entries),
        token=table(entries, capacity),
        parent=table(entries, capacity) - 1,
        depth=table(entries, capacity),
        votes=table(entries, capacity),
        cost=table(entries, capacity),
        price=table(1 << voters * VOTE_BITS) + COST_PER_BIT,
        dropped=table(1),
    )


def make_places(tree: Tree) -> Places:
    return Places(torch.full_like(tree.token, -1), torch.zeros_like(tree.size))


def first_trees(tree: Tree, count: int) -> Tree:
    size, room, token, parent, depth, votes, cost = (field[:count] for field in tree[:7])
    return Tree(size, room, token, parent, depth, votes, cost, tree.price, tree.dropped)


class PlaceTable:
    """One network's `Places`, for trees whose capacity is settled only once every drafter is loaded."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._place = zeros((rows * MAX_CAPACITY,), torch.int32, device)
        self._used = zeros((rows,), torch.int32, device)

    def of(self, tree: Tree) -> Places:
        return Places(self._place[: tree.token.numel()].view(tree.token.shape), self._used[: len(tree.size)])
