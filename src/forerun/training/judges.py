"""What is made of a draft's guesses: a loss to train on, or the tokens per step that serving would give."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.training.lesson import Lesson
from forerun.training.unrolling import Guesses
from forerun.training.vocabulary import Columns

_TEMPERATURE = 0.7
_DECAY = 0.8
_PLAUSIBLE = 0.2
_CONFIDENCE = 0.3


class Distillation:
    """Cross-entropy against the target's distribution over the sampled columns."""

    def __init__(self, lesson: Lesson, columns: Columns, head: Tensor, prune: bool) -> None:
        """`head` holds the target's rows for the columns. With `prune`, a path that no tree would hold is dropped."""
        self._lesson, self._columns, self._prune = lesson, columns, prune
        self._boost = lesson.upload(columns.boost, torch.float32)
        self._teacher = (functional.linear(lesson.final, head).float() / _TEMPERATURE).softmax(1)
        self.total = self._boost.new_zeros(())
        self.weight = 0.0

    def __call__(self, guesses: Guesses) -> np.ndarray:
        lesson, (root, depth, logits, confidence) = self._lesson, guesses
        column = self._columns.of_token[lesson.tokens[root + depth + 1]]
        guessable = column >= 0
        weight = _DECAY**depth * guessable
        teacher = self._teacher.index_select(0, lesson.upload(lesson.root_number[root + depth]))
        logprobs = (logits + self._boost).log_softmax(1)
        losses = -torch.linalg.vecdot(teacher, logprobs)

        true = lesson.upload(column.clip(0))[:, None]
        if confidence is not None:
            right = (logits.detach().gather(1, true)[:, 0] == logits.detach().amax(1)).float()
            losses = losses - _CONFIDENCE * torch.lerp(1 - confidence, confidence, right).clamp(min=1e-6).log()
        self.total = self.total + losses @ lesson.upload(weight, torch.float32)
        self.weight += float(weight.sum())
        if not self._prune:
            return np.ones_like(guessable)
        return guessable & (logprobs.detach().gather(1, true)[:, 0] > np.log(_PLAUSIBLE)).cpu().numpy()


class Steps(NamedTuple):
    """Of greedy decoding with a chain of guesses, after each answer's first token."""

    tokens: int = 0
    steps: int = 0
    first_right: int = 0

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / max(self.steps, 1)


class Acceptance:
    def __init__(self, lesson: Lesson, tokens: Tensor) -> None:
        """`tokens` are those of the logits' columns."""
        self._lesson, self._tokens = lesson, tokens
        self._right = np.zeros(lesson.size, np.int64)  # guesses in a row, from each root

    def __call__(self, guesses: Guesses) -> np.ndarray:
        root, depth, logits, _ = guesses
        right = self._tokens[logits.max(1).indices].cpu().numpy() == self._lesson.tokens[root + depth + 1]
        self._right[root] += right
        return right

    def steps(self) -> Steps:
        """As in serving, a step's root is the token after the last step's right guesses."""
        steps = first_right = following = 0
        for root in self._lesson.roots.tolist():
            if root >= following:
                steps, first_right = steps + 1, first_right + bool(self._right[root])
                following = root + self._right[root] + 1
        return Steps(len(self._lesson.roots), steps, first_right)
