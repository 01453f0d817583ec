"""SELF: a low-precision copy of the target.

It reads the target's KV, so it has no prefill and never falls behind. It writes only the slots from the root's
on, which verification overwrites.
"""

from forerun.drafters.contract import Drafter, Round, Setup
from forerun.drafters.levels import Frontier
from forerun.models.decoder import Decoder


class SelfDraft(Drafter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        source, target = setup.draft, setup.target
        self._head = source.target_head()
        sizes = source.windowed(target.sizes)
        self._model = Decoder(source.target_loader, sizes, setup.positions, target.embedding, self._head.matrix)
        self._frontier = Frontier(setup)
        self.needs = self._frontier.needs()

    def propose(self, round: Round, level: int) -> None:
        layout = self._frontier.advance(round, fresh=level == 0)
        final, _ = self._model.forward(layout, round.target.drafting())
        self._frontier.branch(round, layout, self._model.logits(final, layout), self._head.tokens)
