"""Running a draft from many roots of known texts at once, as it would run from each of them when served."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from forerun.models.drafts.block import BlockNetwork
from forerun.models.drafts.eagle3 import Eagle3Network
from forerun.models.drafts.heads import MarkovHead
from forerun.models.drafts.source import DraftSource
from forerun.training.lesson import Lesson
from forerun.training.recipe import Recipe


class Guesses(NamedTuple):
    """Each root's guess for the token `depth` + 1 after it, given the true tokens between."""

    root: np.ndarray
    depth: int
    logits: Tensor
    confidence: Tensor | None


class Judge(Protocol):
    def __call__(self, guesses: Guesses) -> np.ndarray:
        """Which roots are worth following further."""


class Chained:
    """EAGLE3's training-time test: each pass reads the states that the one before it gave out."""

    def __init__(self, source: DraftSource, recipe: Recipe) -> None:
        self._network, self._guesses = Eagle3Network(source), recipe.guesses

    def unroll(self, lesson: Lesson, root: np.ndarray, judge: Judge) -> None:
        network, ops = self._network, self._network.ops
        # Every row reads the state of the position before it. A text's first has none, and is hidden.
        others = np.setdiff1d(lesson.position.nonzero()[0], root)
        rows = lesson.upload(np.concatenate([others, root]) - 1)
        context, state = network.read_target([lesson.tapped[rows]]).split([len(others), len(root)])
        kv = _empty_kv(network, lesson.size)
        network.store(context, kv, lesson.committed(others), 1)

        layout, trail = lesson.committed(root), np.zeros((len(root), 0), np.int64)
        for depth in range(self._guesses):
            state, final = network.forward(state, kv, layout, 1)
            kept = judge(Guesses(root, depth, ops.linear(final, network.head.matrix), None))
            kept = (kept & (lesson.ahead[root] > depth + 1)).nonzero()[0]
            if not len(kept) or depth + 1 == self._guesses:
                return
            root, state = root[kept], state.index_select(0, lesson.upload(kept))
            trail = np.column_stack([trail[kept], kv[0].shape[2] + np.arange(len(kept))])
            kv = [torch.cat(parts, 2) for parts in zip(kv, _empty_kv(network, len(kept)), strict=True)]
            layout = lesson.guessed(root, trail)


class Blocks:
    """DFlash and DSpark: a block at each root, all in one pass."""

    def __init__(self, source: DraftSource, recipe: Recipe) -> None:
        self._network, self._recipe = BlockNetwork(source), recipe
        self._markov = MarkovHead(source, self._network) if recipe.algorithm == "DSPARK" else None

    def unroll(self, lesson: Lesson, root: np.ndarray, judge: Judge) -> None:
        network, rows = self._network, self._recipe.block_rows
        kv = _empty_kv(network, lesson.size + len(root) * rows)
        network.store_context([lesson.tapped], kv, lesson.committed(np.arange(lesson.size)))
        finals = network.forward(lesson.upload(lesson.tokens[root]), kv, lesson.blocks(root, rows))

        block = np.arange(len(root))
        for depth, final in enumerate(finals[:, -self._recipe.guesses :].unbind(1)):
            final = final.index_select(0, lesson.upload(block))
            logits, confidence = network.logits(final[:, None]).squeeze(1), None
            if self._markov:
                previous = lesson.upload(lesson.tokens[root + depth])[:, None]
                logits, confidence, _ = self._markov(logits, final.float(), previous, None)
                assert confidence is not None
                logits, confidence = logits.squeeze(1), confidence.squeeze(1)
            kept = judge(Guesses(root, depth, logits, confidence)) & (lesson.ahead[root] > depth + 1)
            root, block = root[kept], block[kept]
            if not len(root):
                return


def _empty_kv(network: Eagle3Network | BlockNetwork, slots: int) -> list[Tensor]:
    """A tensor for each layer, since the gradient of a write is as large as the tensor written to."""
    sizes, ops = network.sizes, network.ops
    shape = (2, sizes.kv_heads, slots, sizes.head_size)
    return [torch.zeros(shape, dtype=ops.dtype, device=ops.device) for _ in range(sizes.layers)]
