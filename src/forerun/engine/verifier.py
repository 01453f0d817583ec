"""Forward, sample, accept and commit: the target's part of a step, which replays as one graph."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.cache.model import ModelCache
from forerun.drafters.contract import Verified
from forerun.engine.forest import SAMPLED_TREES
from forerun.engine.logprobs import process_logits, score_prompts, score_samples
from forerun.engine.simulation import Simulation
from forerun.engine.speculator import Speculator
from forerun.engine.state import DeviceState
from forerun.models.decoder import Decoder
from forerun.ops.contract import Ops, Sampler
from forerun.ops.records import NO_COST, Picks, Places, Shape, Tree
from forerun.runtime.layout import Layout
from forerun.runtime.ranks import Ranks
from forerun.runtime.tables import PlaceTable
from forerun.runtime.transfer import Manifest, Outbox


class Wants(NamedTuple):
    """The optional work of a step."""

    drafted: bool
    adjusted: bool
    filtered: bool
    masked: bool
    top_logprobs: int  # 0 if no request wants logprobs
    processed_logprobs: bool  # some request's output logprobs are not the model's own
    watched: int
    scored: tuple[tuple[int, range], ...]  # entries, and their rows that give prompt logprobs


@dataclass(frozen=True)
class Verifier:
    ops: Ops
    sampler: Sampler
    ranks: Ranks
    model: Decoder
    cache: ModelCache
    state: DeviceState
    speculator: Speculator
    places: PlaceTable
    simulation: Simulation | None
    outbox: Outbox

    def run(self, shape: Shape, wants: Wants) -> Manifest:
        ops, tables = self.ops, self.state.tables
        entries = self.state.entries(shape.trees + shape.chunks)
        grown = self._pick(shape) if wants.drafted else None
        batch = ops.lay_out(tables, entries, tables.length, shape, grown)
        layout = walked = Layout(batch, shape, tables.slots)

        final, features = self.model.forward(layout, self.cache, self.speculator.lineup.taps)
        logits = self.model.logits(final, layout)
        scores = self.sampler.adjust(logits, tables, batch) if wants.adjusted else logits
        scores = self.speculator.masks.apply(scores, layout) if wants.masked else scores
        samples = self.sampler.draw(scores, tables, batch.draws, wants.filtered)
        self.ranks.adopt(samples)
        if self.simulation and grown:
            walked, samples = self.simulation.force(layout, samples)

        outcome = ops.accept(tables, entries, self.state.emit(len(entries.request)), walked.batch, shape, samples)
        self.cache.commit(entries, layout, outcome)
        self.speculator.observe(
            Verified(ops, tables, entries, layout, outcome, logits, features, self.cache.full.kv, wants.drafted)
        )

        results = outcome._asdict() | {"sample_offset": batch.sample_offset, "max_logit": logits.amax(1)}
        counts = wants.top_logprobs, wants.watched
        if wants.top_logprobs:
            if wants.processed_logprobs:
                logits = process_logits(self.state, logits, scores, batch.draws.request)
            results |= score_samples(self.sampler, self.state, logits, batch.draws.request, samples, *counts)
        if wants.scored:
            results |= score_prompts(self.sampler, self.state, self.model, final, batch, wants.scored, *counts)
        if grown:
            results |= self._trees(grown[0], grown[2])
        return self.outbox.fill(results)

    def _pick(self, shape: Shape) -> tuple[Tree, Places, Picks]:
        """Give the step's rows to the likeliest nodes of the whole batch. A parent is likelier than its children."""
        tree, rows = self.speculator.tree(shape.trees), shape.samples - shape.chunks
        if self.simulation:
            self.simulation.graft(tree, self.state.roots(shape.trees))
        places = self.places.of(tree)
        picks = self.ops.rank(tree, places, shape.width, True, False)
        if rows < picks.cost.numel():
            cost = torch.addcmul(picks.cost, picks.cost.sign(), self.state.handicaps(shape.trees)[:, None])
            cost, index = cost.flatten().topk(rows, largest=False, sorted=False)
            count = torch.zeros_like(picks.count).index_add_(0, index // shape.width, (cost < NO_COST).int())
            picks = picks._replace(count=count)
        return tree, places, picks

    def _trees(self, tree: Tree, picks: Picks) -> dict[str, Tensor]:
        sampled = {
            "size": tree.size,
            "node_token": tree.token,
            "parent": tree.parent,
            "depth": tree.depth,
            "cost": tree.cost,
        }
        return {name: field[:SAMPLED_TREES] for name, field in sampled.items()} | {
            "votes": tree.votes,
            "picked": picks.node,
            "history": self.speculator.history(len(tree.size)),
            "dropped": tree.dropped,
        }
