"""Texts that the target has read, packed for one step, and the layouts of a draft's rows over them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.ops.records import Batch, Draws, Shape
from forerun.runtime.layout import Layout
from forerun.runtime.transfer import upload
from forerun.training.texts import Text


class Reading(NamedTuple):
    text: Text
    tapped: Tensor  # [tokens, taps * H], each channel divided by its usual size
    final: Tensor  # [roots, H] what the target's head reads at each root


class Lesson:
    """An index counts the positions of all texts, one text after another, and is also the slot of that position.

    Indices stay on the host, which must know how many rows each text has.
    """

    def __init__(self, readings: Sequence[Reading]) -> None:
        texts = [reading.text for reading in readings]
        self.tapped = torch.cat([reading.tapped for reading in readings])
        self.final = torch.cat([reading.final for reading in readings])
        self.device, self.size = self.final.device, len(self.tapped)
        self._lengths = np.array([len(text.tokens) for text in texts])
        self._text = np.repeat(np.arange(len(texts)), self._lengths)
        starts = self._lengths.cumsum() - self._lengths
        self._slots = self.upload(starts[:, None] + np.arange(self._lengths.max()).clip(max=self._lengths[:, None] - 1))
        self.tokens = np.concatenate([text.tokens for text in texts])
        self.position = np.arange(self.size) - starts[self._text]
        self.ahead = np.concatenate([text.ahead() for text in texts])
        self.roots = self.ahead.nonzero()[0]
        self.root_number = (self.ahead > 0).cumsum() - 1  # of each index that is a root

    def upload(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(np.ascontiguousarray(values), dtype, self.device)

    def committed(self, index: np.ndarray) -> Layout:
        """Rows at these rising indices, which write to their own slots and see their texts up to themselves."""
        return self._layout(index, 0, index, self.position[index] + 1, np.zeros((len(index), 0), np.int64), 1)

    def guessed(self, root: np.ndarray, trail: np.ndarray) -> Layout:
        """One row under each root, at the end of a trail [roots, depth] of slots."""
        return self._layout(root, trail.shape[1], trail[:, -1], self.position[root] + 1, trail, 1)

    def blocks(self, anchor: np.ndarray, rows: int) -> Layout:
        """Rows from each anchor on, in the slots after the texts'. They see the text before it, and each other."""
        slots = self.size + np.arange(len(anchor) * rows).reshape(-1, rows)
        step, anchor = np.tile(np.arange(rows), len(anchor)), anchor.repeat(rows)
        return self._layout(anchor, step, slots.flatten(), self.position[anchor], slots.repeat(rows, 0), rows)

    def _layout(
        self,
        root: np.ndarray,
        step: np.ndarray | int,
        slot: np.ndarray,
        prefix: np.ndarray,
        trail: np.ndarray,
        width: int,
    ) -> Layout:
        """A text is an entry. Two fields are on the host: `offset`, and `start`, which is where the text ends."""
        texts, rows, depth, request = len(self._lengths), len(root), trail.shape[1], self._text[root]
        token = self.tokens[np.minimum(root + step, self.size - 1)]
        rowwise = self.upload(
            np.stack([request, token, self.position[root] + step, slot, prefix, np.full(rows, depth)])
        )
        unused = rowwise[0, :0]
        batch = Batch(
            offset=torch.from_numpy(request.searchsorted(np.arange(texts + 1))),
            start=torch.from_numpy(self._lengths),
            request=rowwise[0],
            token=rowwise[1],
            position=rowwise[2],
            slot=rowwise[3],
            prefix=rowwise[4],
            branch=rowwise[5],
            trail=self.upload(trail),
            node=unused,
            place=unused,
            parent=unused,
            sample_offset=unused,
            sampled=unused,
            draws=Draws(unused, unused),
        )
        return Layout(batch, Shape(texts, width, depth, 0, 1, rows, 0, int(self._lengths.max())), self._slots)
