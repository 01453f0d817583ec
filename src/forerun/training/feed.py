"""The supply of texts with the target's states, which are computed when needed and never leave memory."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forerun.models.decoder import FINAL
from forerun.runtime.transfer import upload
from forerun.training.lesson import Reading
from forerun.training.recipe import Recipe
from forerun.training.target import Target
from forerun.training.texts import Text

_SPACING = 16  # the fewest steps, on average, before a text comes again. Sooner, it would be learned by heart.


class Reader:
    def __init__(self, target: Target, taps: Sequence[int], dtype: torch.dtype) -> None:
        self._target, self._taps, self._dtype = target, (*taps, FINAL), dtype
        self.usual = torch.ones(len(self._taps), target.files.sizes.hidden, device=target.files.device)

    def calibrate(self, texts: Sequence[Text]) -> list[Reading]:
        """Learn each channel's usual size. Late states are far larger than early ones, and a few channels dwarf all."""
        states = list(self._target.read(texts, self._taps))
        squares = torch.cat([it[self._roots(text)] for text, it in zip(texts, states, strict=True)]).square().mean(0)
        self.usual = (squares + squares.median(1, keepdim=True).values / 16 + 1e-12).sqrt()
        return list(map(self._reading, texts, states))

    def read(self, texts: Sequence[Text]) -> list[Reading]:
        return list(map(self._reading, texts, self._target.read(texts, self._taps)))

    def _reading(self, text: Text, states: Tensor) -> Reading:
        tapped = (states[:, :-1] / self.usual[:-1]).flatten(1)
        return Reading(text, tapped.to(self._dtype), states[self._roots(text), -1].to(self._dtype))

    def _roots(self, text: Text) -> Tensor:
        return upload(text.ahead().nonzero()[0], torch.int64, self._target.files.device)


class Feed:
    """Reading a text costs the target more than learning from it costs the draft.

    So a step takes only a part of its texts fresh, and the rest from a window of those that were read lately.
    """

    def __init__(self, reader: Reader, texts: Sequence[Text], recipe: Recipe, window: int, seed: int) -> None:
        """`window` is in tokens."""
        self._reader, self._texts, self._recipe, self._room, self._seed = reader, texts, recipe, window, seed
        self._window: OrderedDict[int, Reading] = OrderedDict()
        self._epoch, self._order = -1, np.zeros(0, np.int64)
        self._owed = 0.0  # roots that should have been fresh by now
        self.taken = 0  # fresh texts so far, which is the place in the data

    def next(self, generator: np.random.Generator) -> list[Reading]:
        wanted, chosen, roots, tokens = self._recipe.batch_tokens, dict[int, None](), 0, 0

        def has_room() -> bool:
            return roots < wanted and tokens < most_tokens(self._recipe) and len(chosen) < len(self._texts)

        held = sum(reading.text.roots for reading in self._window.values())
        self._owed = min(self._owed + max(wanted / self._recipe.reuse, wanted - held / _SPACING), wanted)
        lately = list(self._window)
        again = iter(generator.choice(len(lately), min(len(lately), wanted), replace=False))
        while has_room():
            at = next(again, None) if self._owed <= 0 else None
            index = self._fresh() if at is None else lately[at]
            if index not in chosen:
                text, chosen[index] = self._texts[index], None
                roots, tokens = roots + text.roots, tokens + len(text.tokens)
                self._owed -= text.roots * (at is None and self._owed > 0)

        unread = [index for index in chosen if index not in self._window]
        self._window.update(zip(unread, self._reader.read([self._texts[index] for index in unread]), strict=True))
        self._room -= sum(len(self._texts[index].tokens) for index in unread)
        readings = [self._window[index] for index in chosen]
        while self._room < 0:
            self._room += len(self._window.popitem(last=False)[1].text.tokens)
        return readings

    def _fresh(self) -> int:
        epoch, place = divmod(self.taken, len(self._texts))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._texts))
        self.taken += 1
        return int(self._order[place])


def most_tokens(recipe: Recipe) -> int:
    """A step takes no further text once it has this many tokens, however long their prompts."""
    return 3 * recipe.batch_tokens
