"""STANDALONE: a smaller model with the same tokenizer."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.drafters.contract import Drafter, Round, Seated, Setup
from forerun.drafters.levels import Frontier
from forerun.models.decoder import Decoder, head_name
from forerun.models.families import overridden, read_architecture
from forerun.ops.records import Entries, Shape, Tables
from forerun.runtime.layout import Layout
from forerun.runtime.transfer import upload


class Standalone(Drafter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        source = setup.draft
        config = overridden(source.checkpoint.read_json("config.json"), setup.settings.speculative_draft_override_args)
        sizes = source.windowed(read_architecture(config, source.checkpoint.name))
        source.check_vocabulary(sizes)
        self._head = source.full_head(
            source.loader, head_name(source.loader.weights, sizes), sizes.vocabulary, sizes.hidden
        )
        self._model = Decoder(
            source.loader, sizes, setup.positions, source.embedding(sizes, own=True), self._head.matrix
        )
        self._frontier = Frontier(setup)
        self._drafted = setup.zeros(setup.rows)  # positions with KV, per table row
        needs, shape = self._frontier.needs(kv=sizes.kv_shape, lags=True), sizes.recurrent_shape
        self._recurrent = self._model.recurrent_cache(setup.rows, needs.places + 1)
        row_bytes = shape.row_bytes(setup.ops.dtype, needs.places + 1) if shape else 0
        self.needs = replace(needs, state_bytes=setup.rows * row_bytes)

    def admit(self, seated: Seated) -> None:
        self._drafted[seated.row].fill_(seated.drafted)
        if self._recurrent:
            self._recurrent.clear(seated.row)

    def catch_up(self, tables: Tables, kv: Tensor, chunks: list[tuple[int, int]], context: int) -> None:
        rows, counts = zip(*chunks, strict=True)
        entries = Entries(*(upload(column, torch.int32, kv.device) for column in (rows, counts)))
        layout = self._take(tables, entries, sum(counts), max(counts), context)
        self._model.forward(layout, self._model.cache_of(kv, self._recurrent))

    def propose(self, round: Round, level: int) -> None:
        cache = self._model.cache_of(round.kv, self._recurrent)
        if level == 0:
            # The tokens committed since its last turn, up to the root. Their KV as guesses is not kept.
            request = round.entries.request
            count = (round.tables.length[request] + 1 - self._drafted[request]) * (round.roots + 1)
            layout = self._take(round.tables, Entries(request, count), *round.backlog, round.context)
            self._frontier.start_at_roots(round)
        else:
            layout, cache = self._frontier.advance(round), cache.drafting(past_root=True)
        final, _ = self._model.forward(layout, cache)
        self._frontier.branch(round, layout, self._model.logits(final, layout), self._head.tokens)

    def _take(self, tables: Tables, entries: Entries, rows: int, span: int, context: int) -> Layout:
        """Rows for the entries' next tokens, which from now on count as drafted."""
        chunks = len(entries.request)
        shape = Shape(trees=0, width=1, depth=1, chunks=chunks, span=span, rows=rows, samples=chunks, context=context)
        batch = self.setup.ops.lay_out(tables, entries, self._drafted, shape, None)
        self._drafted.index_add_(0, entries.request, entries.count)
        return Layout(batch, shape, tables.slots)
