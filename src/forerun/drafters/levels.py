"""Growing trees level by level: run the likeliest nodes through a network, and graft its choices below them."""

from typing import Any

from torch import Tensor

from forerun.drafters.contract import Needs, Round, Setup
from forerun.ops.records import MAX_TOP, Guesses, Shape
from forerun.runtime.layout import Layout
from forerun.runtime.tables import PlaceTable


class Frontier:
    """Which nodes one network has run in this step, and so where their KV is."""

    def __init__(self, setup: Setup) -> None:
        self._sampler = setup.sampler
        self._levels = setup.settings.speculative_num_steps
        self._branches = setup.settings.speculative_eagle_topk
        self._places = PlaceTable(setup.rows, setup.ops.device)

    def needs(self, **more: Any) -> Needs:
        places = self._levels * self._branches
        return Needs(
            self._levels, places * self._branches, self._levels, repeats=True, places=places, learned=True, **more
        )

    def start_at_roots(self, round: Round) -> None:
        """For a network that runs the roots in its own way."""
        round.ops.rank(round.tree, self._places.of(round.tree), 1, True, False)

    def advance(self, round: Round, fresh: bool = False, stepwise: bool = False) -> Layout:
        """Rows for each tree's likeliest nodes that have not run, whoever guessed them. See `Ops.rank`."""
        trees, places = len(round.roots), self._places.of(round.tree)
        width = 1 if fresh and stepwise else round.breadth
        picks = round.ops.rank(round.tree, places, width, fresh, stepwise)
        shape = Shape(trees, width, round.depth, 0, 1, trees * width, trees * width, round.context)
        batch = round.ops.lay_out(round.tables, round.entries, round.tables.length, shape, (round.tree, places, picks))
        return Layout(batch, shape, round.tables.slots)

    def branch(self, round: Round, layout: Layout, logits: Tensor, vocabulary: Tensor | None = None) -> None:
        """Graft each sample's best tokens, ranked with the noise that the target will draw with."""
        batch, branches = layout.batch, min(self._branches, MAX_TOP, logits.shape[1])
        top = self._sampler.top(logits, branches, (round.tables, batch.draws), vocabulary)
        under = layout.sampled(batch.node)
        guesses = Guesses(batch.sample_offset, under, top.token, top.logprob.exp(), layout.shape.width)
        round.ops.graft(round.tree, guesses, round.voter, False)
