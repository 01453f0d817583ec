"""Simulated acceptance: commit a given number of tokens per step, whatever the target samples."""

import random

import numpy as np
import torch
from torch import Tensor

from forerun.config.settings import Settings
from forerun.engine.forest import level_of
from forerun.ops.contract import Ops
from forerun.ops.records import MAX_DEPTH, NO_COST, VOTE_LOWEST, Guesses, Tree
from forerun.runtime.layout import Layout
from forerun.runtime.ranks import Ranks
from forerun.runtime.transfer import write

_FIXED_TOKEN = 100


class Simulation:
    """As in SGLang, one length is drawn for each step.

    A chain of that length is grafted onto each tree, under a vote so cheap that it takes the first rows. The walk is
    then forced along it, so the KV and the drafters' state are those of the committed text.
    """

    def __init__(self, settings: Settings, ops: Ops, depth: int, voter: int, trees: int, vocabulary: int) -> None:
        assert settings.speculative_simulate_acc_len is not None
        self._ops, self._voter = ops, voter
        self._mean = min(settings.speculative_simulate_acc_len, depth + 1)
        # Cutting both tails alike keeps the mean.
        normal = settings.speculative_simulate_acc_method == "multinomial"
        self._spread = min(self._mean - 1, depth + 1 - self._mean) if normal else 0
        self._fixed = settings.speculative_simulate_acc_token_mode == "fixed"
        self._token = min(_FIXED_TOKEN, vocabulary - 1)
        self._random = random.Random(settings.random_seed)
        self._carry, self._drawn = 0.5, 0
        self._length = torch.ones(1, dtype=torch.int32, device=ops.device)
        self._offset = torch.arange(trees + 1, dtype=torch.int32, device=ops.device)
        self._filler = torch.full((trees, depth), self._token, dtype=torch.int32, device=ops.device)
        self._chance = torch.zeros(trees, depth, device=ops.device)

    def reprice(self, prices: np.ndarray) -> np.ndarray:
        forced = level_of(np.arange(len(prices)), self._voter) >= VOTE_LOWEST
        return np.where(forced, 1, prices + MAX_DEPTH)

    def draw(self, ranks: Ranks) -> None:
        deviation = ranks.decide("simulated length", self._random.gauss(0, 1))
        length = self._mean + min(max(deviation, -self._spread), self._spread)
        # Carrying the fraction over gives the mean sooner than rounding at random would.
        whole, self._carry = divmod(length + self._carry, 1)
        if self._drawn != whole:
            self._drawn = int(whole)
            self._length.fill_(self._drawn)
            write(self._chance, np.tile(np.arange(self._chance.shape[1]) < whole - 1, (len(self._chance), 1)) / 2)

    def graft(self, tree: Tree, roots: Tensor) -> None:
        trees = len(roots)
        token = self._filler[:trees] if self._fixed else self._deepest_path(tree)
        self._ops.graft(
            tree, Guesses(self._offset[: trees + 1], roots, token, self._chance[:trees], 1), self._voter, True
        )

    def force(self, layout: Layout, samples: Tensor) -> tuple[Layout, Tensor]:
        """Rows and samples with which the accept walk follows the chain to its end, and no further."""
        batch, shape = layout.batch, layout.shape
        parent = batch.parent.masked_fill(batch.place >= self._length, -1)
        if not self._fixed:
            followed = layout.sampled(parent.roll(-1) == batch.place)
            samples = torch.where(followed, layout.sampled(batch.token.roll(-1)), samples)
        elif shape.chunks:
            of_tree = torch.arange(shape.samples, device=samples.device) < batch.sample_offset[shape.trees]
            samples = samples.masked_fill(of_tree, self._token)
        else:
            samples = torch.full_like(samples, self._token)
        return layout._replace(batch=batch._replace(parent=parent)), samples

    def _deepest_path(self, tree: Tree) -> Tensor:
        """The tokens down to the cheapest of each tree's deepest nodes, and then filler."""
        node = torch.arange(tree.token.shape[1], device=tree.token.device)
        tip = tree.cost.sub(tree.depth, alpha=NO_COST).masked_fill_(node >= tree.size[:, None], NO_COST).argmin(1)
        # Mark its ancestors by doubling the jump toward the root.
        marked, above = (node == tip[:, None]).int(), tree.parent.clamp(min=0).long()
        for _ in range(self._filler.shape[1].bit_length()):
            marked, above = marked.scatter_add(1, above, marked), above.gather(1, above)
        by_depth = torch.cat([tree.token[:, :1], self._filler[: len(tip)]], 1)
        return by_depth.scatter_(1, (tree.depth * (marked > 0)).long(), tree.token)[:, 1:].contiguous()
