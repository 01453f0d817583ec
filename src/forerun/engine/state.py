"""Writing a plan into the device's tables."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from forerun.cache.model import ModelCache
from forerun.cache.pool import PagePool
from forerun.engine.messages import Job, Sampling
from forerun.engine.plan import Admission, Growth, Mark, Order, Plan, Restore, WindowPage
from forerun.ops.contract import Ops
from forerun.ops.records import COST_PER_BIT, MAX_TOP, Entries
from forerun.runtime.graphs import entry_bucket
from forerun.runtime.tables import make_tables
from forerun.runtime.transfer import upload, write

_REQUEST, _COUNT, _EMIT, _ROOT, _DEPTH, _HANDICAP = range(6)


def adjusts_logits(sampling: Sampling) -> bool:
    penalised = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
    return bool(penalised or sampling.logit_bias or sampling.min_new_tokens)


def filters_logits(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)


def has_processed_logprobs(job: Job) -> bool:
    """Return whether the output logprobs of `job` differ from the model's own."""
    changes_logits = job.sampling.temperature not in (0, 1) or adjusts_logits(job.sampling) or job.grammar is not None
    return job.top_logprobs is not None and not job.original_logprobs and changes_logits


class DeviceState:
    def __init__(self, ops: Ops, max_running: int, positions: int, vocabulary: int, depth: int) -> None:
        self._device, self._depth = ops.device, depth
        self.tables = make_tables(max_running + 1, positions, vocabulary, ops.device)
        self.watched = torch.zeros(max_running + 1, MAX_TOP, dtype=torch.int32, device=ops.device)
        # By table row, for `process_logits`. They are written only for requests that return logprobs.
        self.original_logprobs = torch.ones(max_running + 1, dtype=torch.bool, device=ops.device)
        self.logprob_temperature = torch.ones(max_running + 1, dtype=torch.float32, device=ops.device)
        # Trees and chunks are padded apart. A width in fours keeps each column's address aligned.
        self._written = np.zeros((6, 8 * -(-entry_bucket(max_running) // 4)), np.int32)
        self._columns = torch.zeros(self._written.shape, dtype=torch.int32, device=ops.device)

    def entries(self, count: int) -> Entries:
        return Entries(self._columns[_REQUEST, :count], self._columns[_COUNT, :count])

    def emit(self, count: int) -> Tensor:
        return self._columns[_EMIT, :count]

    def roots(self, trees: int) -> Tensor:
        """0, or -1 for padding and for requests that do not speculate."""
        return self._columns[_ROOT, :trees]

    def depths(self, trees: int) -> Tensor:
        """How deep guesses may go."""
        return self._columns[_DEPTH, :trees]

    def handicaps(self, trees: int) -> Tensor:
        """What is added to the cost of a tree's guesses when they compete for rows."""
        return self._columns[_HANDICAP, :trees]

    def apply(self, plan: Plan, padded_trees: int, weights: np.ndarray | None, pool: PagePool) -> None:
        for admission in plan.admissions:
            self._admit(admission)
        if plan.growth:
            self._grow(plan.growth, pool)
        columns = np.zeros_like(self._written)
        columns[_ROOT] = -1
        if plan.trees:
            columns.T[: len(plan.trees), :_HANDICAP] = [
                (it.row, 1, 0, it.job.speculate - 1, it.job.speculate * self._depth) for it in plan.trees
            ]
        if plan.chunks:
            columns.T[padded_trees:, :_HANDICAP][: len(plan.chunks)] = [
                (it.row, it.size, it.last, -1, 0) for it in plan.chunks
            ]
        if weights is not None:
            columns[_HANDICAP, : len(weights)] = np.log2(weights.max() / weights) * COST_PER_BIT
        if not np.array_equal(columns, self._written):
            self._written = columns
            write(self._columns, columns)

    def follow(self, orders: list[Order], cache: ModelCache, pool: PagePool) -> None:
        """Snapshots are numbered from 1 in a plan, and from 0 in the cache."""
        if cache.window and (given := [order for order in orders if isinstance(order, WindowPage)]):
            width, twins = self.tables.slots.shape[1] // pool.page_size, [it.twin for it in given]
            self._write_pages(cache.window.slots, [it.row * width + it.at for it in given], twins, pool)
            self._write_pages(cache.window.twin, [it.page for it in given], twins, pool)
        if recurrent := cache.recurrent:
            for order in orders:
                match order:
                    case Restore(row, None):
                        recurrent.clear(row)
                    case Restore(row, int(snapshot)):
                        recurrent.restore(row, snapshot - 1)
                    case Mark(row, position, snapshot):
                        recurrent.mark(row, position, snapshot - 1)

    def _grow(self, growth: list[Growth], pool: PagePool) -> None:
        width = self.tables.slots.shape[1] // pool.page_size
        where = [row * width + first + i for row, first, pages in growth for i in range(len(pages))]
        self._write_pages(self.tables.slots, where, [page for _, _, pages in growth for page in pages], pool)

    def _write_pages(self, table: Tensor, where: list[int], pages: list[int], pool: PagePool) -> None:
        """Spell out the slots of pages, in a table that is indexed as a run of pages."""
        slots = upload(pool.slots(pages), torch.int32, self._device).view(-1, pool.page_size)
        table.view(-1, pool.page_size).index_copy_(0, upload(where, torch.int64, self._device), slots)

    def _admit(self, admission: Admission) -> None:
        tables, row, job = self.tables, admission.row, admission.job
        sampling, prompt = job.sampling, len(job.prompt)
        write(tables.tokens[row, : len(admission.tokens)], np.array(admission.tokens, np.int32))
        if job.watched_tokens:
            write(self.watched[row, : len(job.watched_tokens)], job.watched_tokens)
        values: list[tuple[Tensor, float]] = [
            (tables.length, admission.length),
            (tables.limit, prompt + job.max_new_tokens),
            (tables.seed, sampling.seed),
            (tables.temperature, sampling.temperature),
            (tables.top_k, sampling.top_k),
            (tables.top_p, sampling.top_p),
            (tables.min_p, sampling.min_p),
            (tables.adjusted, adjusts_logits(sampling)),
        ]
        if job.top_logprobs is not None:
            temperature = 1 if job.original_logprobs else sampling.temperature or 1
            values += [(self.original_logprobs, job.original_logprobs), (self.logprob_temperature, temperature)]
        if adjusts_logits(sampling):
            values += [
                (tables.min_length, prompt + sampling.min_new_tokens),
                (tables.frequency_penalty, sampling.frequency_penalty),
                (tables.presence_penalty, sampling.presence_penalty),
                (tables.repetition_penalty, sampling.repetition_penalty),
            ]
            self._scatter(tables.counts[row], dict(Counter(admission.tokens[prompt:])))
            self._scatter(tables.ends[row], dict.fromkeys(job.end_tokens, 1))
            self._scatter(tables.bias[row], dict(sampling.logit_bias))
        for table, value in values:
            table[row].fill_(value)

    def _scatter(self, by_token: Tensor, values: dict[int, float]) -> None:
        by_token.zero_()
        if values:
            tokens = upload(list(values), torch.int64, self._device)
            by_token.index_copy_(0, tokens, upload(list(values.values()), by_token.dtype, self._device))
