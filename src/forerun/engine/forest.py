"""The host's copy of a step's first trees, from which it learns and plans."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from forerun.ops.records import COST_PER_BIT, VOTE_BITS, VOTE_HIGHEST, VOTE_LOWEST, Tree
from forerun.runtime.transfer import write

# So many trees stand for the whole batch.
SAMPLED_TREES = 16


class Forest(NamedTuple):
    """Fields as in `Tree`."""

    size: np.ndarray
    token: np.ndarray
    parent: np.ndarray
    depth: np.ndarray
    votes: np.ndarray
    cost: np.ndarray

    @classmethod
    def of(cls, tree: Tree, count: int) -> "Forest":
        """A view on the CPU. Elsewhere it is a copy, for which the host waits."""
        return cls._make(table[:count].cpu().numpy() for table in _tables(tree))

    def store(self, tree: Tree) -> None:
        for table, values in zip(_tables(tree), self, strict=True):
            write(table[: len(values)], values)

    def open_mass(self, voter: int, breadth: int, weights: np.ndarray, room: np.ndarray) -> float:
        """The chance, per tree, that the walk ends at one of the likeliest nodes that this voter could yet expand.

        What another level can gain is about proportional to it.
        """
        chance = node_chances(self.size, self.cost[:, : self.size.max()])
        tree, node = np.nonzero(chance[:, 1:])
        node += 1
        parent = self.parent[tree, node]
        ends_here = chance.copy()
        np.subtract.at(ends_here, (tree, parent), chance[tree, node])
        voted = level_of(self.votes[tree, node], voter) >= VOTE_LOWEST
        chance[tree[voted], parent[voted]] = ends_here[tree[voted], parent[voted]] = 0
        ends_here *= self.depth[:, : chance.shape[1]] < room[:, None]
        likeliest = np.argsort(-chance, axis=1)[:, :breadth]
        return float(np.take_along_axis(ends_here, likeliest, 1).clip(min=0).sum(1) @ weights) / len(chance)


def _tables(tree: Tree) -> tuple[Tensor, ...]:
    return tree.size, tree.token, tree.parent, tree.depth, tree.votes, tree.cost


def level_of(votes: np.ndarray, voter: int | np.ndarray) -> np.ndarray:
    return votes >> voter * VOTE_BITS & VOTE_HIGHEST


def node_chances(size: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The chance that each node is accepted: 1 for a root, and 0 past a tree's size."""
    return np.exp2(cost * (-1 / COST_PER_BIT)) * (np.arange(cost.shape[1]) < size[:, None])


def expected_guesses(size: np.ndarray, cost: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Weighted accepted guesses per tree, if the best nodes of all trees got this many `rows` per tree."""
    chances = np.sort(node_chances(size, cost[:, : size.max()])[:, 1:] * weights[: len(size), None], axis=None)[::-1]
    totals = np.append(0, chances.cumsum())
    return np.interp(rows * len(size), np.arange(len(totals)), totals) / len(size)
