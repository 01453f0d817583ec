"""Calibration: from the drafters' votes on a node to the chance that the target accepts it."""

import numpy as np

from forerun.engine.forest import Forest, level_of
from forerun.ops.records import COST_PER_BIT, VOTE_BITS, VOTE_FLOOR, VOTE_LOWEST, VOTE_PASSED, VOTE_STEP

# How much of the long and of the recent tally survives a fit.
_MEMORY = np.array([0.99, 0.6])[:, None]
_SURPRISE = 3.5  # standard deviations between the recent tally and the model, past which the long one is stale
_PASSED_LOG_ODDS = -2.0  # first guess at what it means that another voter named other tokens


class Odds:
    """A logistic model for each combination of votes. It starts by taking the voters at their word.

    Corrections are added for each voter's level, for who voted, and for the very combination, so that what is
    learned from common combinations carries over to rare ones.
    """

    def __init__(self, voters: int) -> None:
        combination = np.arange(1 << voters * VOTE_BITS)
        levels = level_of(combination, np.arange(voters)[:, None])
        voted = levels >= VOTE_LOWEST
        claimed = _sigmoid(VOTE_FLOOR + (levels - VOTE_LOWEST + 0.5) * VOTE_STEP) * voted
        anyone = (1 - (1 - claimed).prod(0)).clip(1e-3, 0.999)
        self._prior = np.log(anyone / (1 - anyone)) + _PASSED_LOG_ODDS * (levels == VOTE_PASSED).any(0)

        pattern = (np.minimum(levels, VOTE_LOWEST) * 3 ** np.arange(voters)[:, None]).sum(0)
        in_company = voted.sum(0) > voted
        # Each term: which of its weights a combination uses, and how firmly a weight is held near zero.
        self._terms = [(pattern, 1.0), *((index, 2.0) for index in levels * 2 + in_company), (combination, 6.0)]
        self._weights = [np.zeros(index.max() + 1) for index, _ in self._terms]
        self._tried, self._hits = np.zeros((2, len(_MEMORY), len(combination)))

    def tally(self, votes: np.ndarray, hit: np.ndarray) -> None:
        for tried, hits in zip(self._tried, self._hits, strict=True):
            np.add.at(tried, votes, 1)
            np.add.at(hits, votes[hit], 1)

    def fit(self) -> None:
        """One damped Newton step for each term, from where the last fit ended."""
        seen = np.flatnonzero(self._tried[0] > 0.01)
        log_odds = self._log_odds(seen)
        chance, tried, hits = _sigmoid(log_odds), self._tried[1, seen], self._hits[1, seen]
        stale = seen[(hits - tried * chance) ** 2 > _SURPRISE**2 * (tried * chance * (1 - chance) + 0.1)]
        self._tried[0, stale], self._hits[0, stale] = self._tried[1, stale], self._hits[1, stale]

        tried, hits = self._tried[0, seen], self._hits[0, seen]
        for (index, firmness), weights in zip(self._terms, self._weights, strict=True):
            chance, used = _sigmoid(log_odds), index[seen]
            slope = np.bincount(used, hits - tried * chance, len(weights)) - firmness * weights
            step = (slope / (np.bincount(used, tried * chance * (1 - chance), len(weights)) + firmness)).clip(-1, 1)
            weights += step
            log_odds += step[used]
        self._tried *= _MEMORY
        self._hits *= _MEMORY

    def prices(self) -> np.ndarray:
        """`Tree.price`."""
        bits = np.log2(1 + np.exp(-self._log_odds(slice(None))))
        bits[0] = 0  # a node without votes is one that a grammar forces
        return (bits * COST_PER_BIT).round().clip(1, 16 * COST_PER_BIT).astype(np.int32)

    def _log_odds(self, which: np.ndarray | slice) -> np.ndarray:
        terms = zip(self._terms, self._weights, strict=True)
        return self._prior[which] + sum(weights[index[which]] for (index, _), weights in terms)


def judged_guesses(forest: Forest, path: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The votes, depth and fate of every child of an accepted node, whether it was verified or not.

    `path` [B, D + 1] holds the accepted nodes and then -1, and `tokens` what the target chose at each.
    """
    tree, node = np.nonzero(np.arange(1, forest.size.max()) < forest.size[:, None])
    node += 1
    above = np.minimum(forest.depth[tree, node], path.shape[1]) - 1
    judged = path[tree, above] == forest.parent[tree, node]
    tree, node, above = tree[judged], node[judged], above[judged]
    return forest.votes[tree, node], above + 1, forest.token[tree, node] == tokens[tree, above]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))
