"""Putting grammars to work on the device: corrected trees, and a token mask for each of their nodes."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, islice
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from forerun.engine.forest import Forest
from forerun.engine.grammar_budget import GrammarBudget
from forerun.engine.messages import Job
from forerun.engine.plan import Plan
from forerun.ops.records import NO_COST, Tree
from forerun.runtime.layout import Layout
from forerun.runtime.ranks import Ranks
from forerun.runtime.tables import zeros
from forerun.runtime.transfer import write

if TYPE_CHECKING:
    from forerun.engine.grammar import Constraint


@dataclass(eq=False)
class Node:
    token: int
    cost: int  # given its parent
    votes: int = 0  # none for a token that the grammar forces
    children: list["Node"] = field(default_factory=list)


class _Ranked(NamedTuple):
    node: Node
    parent: int
    depth: int
    cost: int


class Masks:
    """These calls read the trees, so they are the only part of a step that waits for the device."""

    def __init__(self, tree: Tree, rows: int, width: int, vocabulary: int, ranks: Ranks) -> None:
        self._budget = GrammarBudget(ranks)
        self._tree, device = tree, tree.size.device
        self.constraints: WeakValueDictionary[int, Constraint] = WeakValueDictionary()  # by job
        self._shape, self._width, self._device = (1 + rows * width, -(-vocabulary // 32) * 4), width, device
        self._first = torch.zeros(rows, dtype=torch.int32, device=device)  # by table row; 0 without a grammar
        allowed = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._penalties = torch.where(allowed > 0, 0.0, -torch.inf).to(device)  # for each bit of a byte
        self._roots: dict[int, Node] = {}  # by entry

    @cached_property
    def _bits(self) -> Tensor:
        return zeros(self._shape, torch.uint8, self._device)

    def start_step(self, running_jobs: Iterable[Job]) -> set[int]:
        """Call this before scheduling. It returns the ids of the jobs that must skip the step: see `GrammarBudget`."""
        return self._budget.start_step(list(running_jobs), self.constraints)

    def correct(self, plan: Plan) -> Forest:
        """Rewrite the trees that have a grammar: illegal guesses go, and forced tokens come as sure guesses."""
        forest, rooms = Forest.of(self._tree, len(plan.trees)), self._tree.room.tolist()
        for index, entry in enumerate(plan.trees):
            if entry.job.grammar is not None:
                self._roots[index] = root = _read(forest, index, self._width)
                self._budget.run_traversal(
                    entry.job, partial(self.constraints[entry.job.id].correct, root, rooms[index])
                )
                _write(forest, index, list(islice(_by_cost(root), self._width)))
        forest.store(self._tree)
        return forest

    def prepare(self, plan: Plan, corrected: Forest | None, rows: int) -> None:
        """Compute the masks of the nodes that can be among the step's `rows`, and drop the others."""
        threshold = NO_COST
        if corrected is not None:
            in_use = np.arange(corrected.cost.shape[1]) < corrected.size[:, None]
            threshold = np.sort(corrected.cost[in_use])[:rows][-1]
        first, bits = np.zeros(len(self._first), np.int32), [np.full(self._shape[1], 255, np.uint8)]
        for index, entry in enumerate(plan.entries):
            if entry.job.grammar is None:
                continue
            is_tree = corrected is not None and index < len(plan.trees)
            root = self._roots.pop(index) if is_tree else Node(0, 0)
            kept = {ranked.node for ranked in islice(_by_cost(root), self._width) if ranked.cost <= threshold}
            for node in kept:
                node.children = [child for child in node.children if child in kept]
            masks = self._budget.run_traversal(entry.job, partial(self.constraints[entry.job.id].masks, root))
            nodes = list(_by_cost(root))
            first[entry.row] = len(bits)
            bits += [masks[ranked.node][: self._shape[1]] for ranked in nodes]
            if corrected is not None and is_tree:
                _write(corrected, index, nodes)
        if corrected is not None:
            corrected.store(self._tree)
        write(self._first, first)
        write(self._bits[: len(bits)], np.stack(bits))

    def apply(self, scores: Tensor, layout: Layout) -> Tensor:
        first = self._first[layout.batch.draws.request]
        bits = self._bits.index_select(0, first + layout.sampled(layout.batch.node) * (first > 0))
        return (
            scores + self._penalties.index_select(0, bits.flatten().int()).view(len(scores), -1)[:, : scores.shape[1]]
        )


def _read(forest: Forest, index: int, most: int) -> Node:
    """The tree's cheapest nodes. Reading twice as many as can be kept leaves some to spare for the illegal ones."""
    size = forest.size[index]
    token, parent, _, votes, cost = (table[index, :size].tolist() for table in forest[1:])
    nodes = {0: Node(token[0], 0)}
    for node in sorted(range(1, size), key=cost.__getitem__)[: 2 * most]:
        nodes[node] = Node(token[node], cost[node] - cost[parent[node]], votes[node])
        nodes[parent[node]].children.append(nodes[node])
    return nodes[0]


def _by_cost(root: Node) -> Iterator[_Ranked]:
    order = count()
    heap = [(0, next(order), _Ranked(root, -1, 0, 0))]
    for index in count():
        if not heap:
            return
        ranked = heapq.heappop(heap)[2]
        yield ranked
        for child in ranked.node.children:
            cost = ranked.cost + child.cost
            heapq.heappush(heap, (cost, next(order), _Ranked(child, index, ranked.depth + 1, cost)))


def _write(forest: Forest, index: int, nodes: list[_Ranked]) -> None:
    forest.size[index] = len(nodes)
    columns = zip(*((it.node.token, it.parent, it.depth, it.node.votes, it.cost) for it in nodes), strict=True)
    for table, column in zip(forest[1:], columns, strict=True):
        table[index, : len(nodes)] = column
