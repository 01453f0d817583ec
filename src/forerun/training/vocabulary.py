"""The tokens that a draft can guess, and the sample of them that a step's loss is computed on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from forerun.training.texts import Text


class Columns(NamedTuple):
    tokens: np.ndarray
    boost: np.ndarray  # the log of how many tokens each stands for
    of_token: np.ndarray  # [V] each token's column, or -1


class Vocabulary:
    def __init__(self, texts: Sequence[Text], size: int, target_size: int) -> None:
        def count(parts: list[np.ndarray]) -> np.ndarray:
            return np.bincount(np.concatenate(parts), minlength=target_size)

        self._seen = count([text.tokens for text in texts])
        answered = count([text.tokens[start:end] for text in texts for start, end in text.answers])
        # Answers copy from prompts. Among unseen tokens, a tokenizer gives the commoner ones the lower ids.
        usage = answered + self._seen / 4 + 1 / (2 + 8 * np.arange(target_size) / target_size)
        self.tokens = np.sort(np.argsort(-usage, kind="stable")[:size])
        self._weights = np.zeros(target_size)
        self._weights[self.tokens] = usage[self.tokens] ** 0.75

    def sample(self, needed: np.ndarray, more: int, generator: np.random.Generator) -> Columns:
        """The `needed` tokens that can be guessed, and `more` by priority sampling.

        With their boosts, these give an unbiased estimate of a softmax's total over the whole vocabulary.
        """
        weights = self._weights[self.tokens]
        weights[np.isin(self.tokens, needed)] = np.inf
        priority = weights / (1 - generator.random(len(weights)))
        count = -(-(int(np.isinf(weights).sum()) + more) // 128) * 128  # few sizes, and round ones, for the products
        chosen, threshold = np.arange(len(weights)), 0.0
        if count < len(weights):
            order = np.argpartition(-priority, count)
            chosen, threshold = np.sort(order[:count]), priority[order[count]]
        of_token = np.full(len(self._weights), -1)
        of_token[self.tokens[chosen]] = np.arange(len(chosen))
        return Columns(self.tokens[chosen], np.log(np.maximum(threshold / weights[chosen], 1)), of_token)

    def mask_token(self, embedding: Tensor) -> int:
        """The last of the rarest tokens, among those whose embedding is not mere padding."""
        norms = embedding.norm(dim=1).float().cpu().numpy()
        seen = np.where(norms >= np.median(norms) / 2, self._seen, np.inf)
        return int((seen == seen.min()).nonzero()[0][-1])
