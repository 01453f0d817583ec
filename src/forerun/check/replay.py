"""Leading a drafter along answers that are already known, and scoring its first choices.

The target runs over each text once. A variant of the draft then costs only its own work, and the planner and the
other drafters have no say in the result.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.drafters.contract import Backlog, Drafter, Round, Seated, Setup, Verified
from forerun.drafters.registry import drafter_class
from forerun.engine.lineup import Lineup
from forerun.engine.messages import Job
from forerun.ops.records import MAX_DEPTH, Entries, Shape, Tree
from forerun.runtime.layout import Layout
from forerun.runtime.tables import make_tables, make_tree
from forerun.runtime.transfer import upload

_ROW = 1  # of the tables; row 0 is for padding
_AHEAD = MAX_DEPTH + 2  # slots that a chain can write past the text


@dataclass(frozen=True)
class Score:
    """By depth: the guesses that followed only right ones, and those of them that were right."""

    tried: list[int]
    right: list[int]

    @property
    def rates(self) -> list[float]:
        return [right / tried for tried, right in zip(self.tried, self.right, strict=True) if tried]

    @property
    def tokens_per_step(self) -> float:
        """With the target's own token."""
        return 1 + sum(accumulate(self.rates, mul))


class _Text(NamedTuple):
    job: Job
    tokens: list[int]
    features: dict[int, Tensor]  # [T, H] by tap


class Replay:
    def __init__(self, setup: Setup, jobs: Sequence[Job], answers: Sequence[list[int]], taps: Iterable[int]) -> None:
        """`taps` covers those of every variant."""
        self._setup, self._ops = replace(setup, rows=_ROW + 1), setup.ops
        texts = [job.prompt + answer for job, answer in zip(jobs, answers, strict=True)]
        self._positions = max(map(len, texts)) + _AHEAD
        self._tables = make_tables(_ROW + 1, self._positions, setup.target.sizes.vocabulary, setup.ops.device)
        self._tables.slots[_ROW] = torch.arange(1, self._positions + 1)
        self._request = self._upload([_ROW])
        self._cache = setup.target.plain_cache(self._positions + 1, _ROW + 1, MAX_DEPTH + 1)
        self._texts = [self._record(job, text, sorted(taps)) for job, text in zip(jobs, texts, strict=True)]

    def score(self, name: str, changes: Mapping[str, Any]) -> Score:
        """Of the named drafter, with these settings changed."""
        settings = replace(self._setup.settings, speculative_eagle_topk=1, **changes)
        source = replace(self._setup.draft, settings=settings)
        drafter = drafter_class(name)(replace(self._setup, settings=settings, draft=source))
        lineup = Lineup({name: drafter}, MAX_DEPTH + 1, simulated=False)
        tree = make_tree(1, lineup.capacity, len(lineup.voter_names), self._ops.device)
        score = Score([0] * lineup.depth, [0] * lineup.depth)
        for text in self._texts:
            self._follow(drafter, text, tree, score)
        return score

    def _record(self, job: Job, tokens: list[int], taps: list[int]) -> _Text:
        target = self._setup.target
        self._seat(job, tokens)
        chunks = [target.forward(layout, self._cache, taps)[1] for _, layout, _ in self._chunks(0, len(tokens))]
        features = {tap: torch.cat([chunk[tap] for chunk in chunks]) for tap in taps}
        return _Text(job, tokens, features)

    def _follow(self, drafter: Drafter, text: _Text, tree: Tree, score: Score) -> None:
        """As in serving, a step's root is the token after the last step's right guesses."""
        needs, ops, tables = drafter.needs, self._ops, self._tables
        kv = needs.kv.allocate(self._positions + 1, ops) if needs.kv else self._cache.full.kv
        self._seat(text.job, text.tokens)
        drafter.admit(Seated(_ROW, None, 0, 0))
        nothing, no_logits = self._upload([0]), self._setup.zeros(1, 0, dtype=torch.float32)
        committed, root = 0, len(text.job.prompt)
        while root + 1 < len(text.tokens):
            for entries, layout, rows in self._chunks(committed, root):
                if needs.kv is None:  # it reads the target's cache
                    self._setup.target.forward(layout, self._cache)
                outcome = ops.accept(tables, entries, nothing, layout.batch, layout.shape, nothing)
                features = {tap: text.features[tap][rows] for tap in needs.taps}
                drafter.observe(Verified(ops, tables, entries, layout, outcome, no_logits, features, kv, False))
                # A lagging drafter runs each root in its own first level.
                if needs.lags and (count := rows.stop - rows.start - (0 < committed == rows.start)):
                    drafter.catch_up(tables, kv, [(_ROW, count)], layout.shape.context)

            truth = text.tokens[root + 1 : root + 1 + len(score.tried)]
            right = self._guess(drafter, kv, tree, root, truth)
            for depth in range(min(right + 1, len(truth))):
                score.tried[depth] += 1
                score.right[depth] += depth < right
            committed, root = root, root + right + 1

    def _guess(self, drafter: Drafter, kv: Tensor, tree: Tree, root: int, truth: list[int]) -> int:
        """How many guesses of the drafter's chain are right."""
        tree.size.fill_(1)
        tree.room.fill_(len(truth))
        tree.token[0, 0] = self._tables.tokens[_ROW, root]
        round = Round(
            ops=self._ops,
            tables=self._tables,
            entries=Entries(self._request, self._upload([1])),
            tree=tree,
            roots=self._upload([0]),
            voter=0,
            kv=kv,
            target=self._cache,
            breadth=1,
            depth=min(drafter.needs.depth, MAX_DEPTH),
            context=self._context(root + _AHEAD),
            backlog=Backlog(1, 1),
        )
        chain: list[int] = []
        for level in range(drafter.needs.levels):
            drafter.propose(round, level)
            chain = tree.token[0, 1 : int(tree.size[0])].tolist()
            if chain != truth[: level + 1]:
                break
        return next((depth for depth, token in enumerate(chain) if token != truth[depth]), len(chain))

    def _seat(self, job: Job, tokens: list[int]) -> None:
        tables = self._tables
        self._cache.clear(_ROW)
        tables.tokens[_ROW, : len(tokens)] = self._upload(tokens)
        tables.seed[_ROW], tables.temperature[_ROW] = job.sampling.seed, job.sampling.temperature

    def _chunks(self, start: int, end: int) -> Iterator[tuple[Entries, Layout, slice]]:
        tables, most = self._tables, self._setup.settings.chunked_prefill_size
        for first in range(start, end, most):
            size = min(most, end - first)
            entries = Entries(self._request, self._upload([size]))
            shape = Shape(0, 1, 1, 1, 1 << (size - 1).bit_length(), size, 1, self._context(end + 1))
            tables.length[_ROW] = first
            batch = self._ops.lay_out(tables, entries, tables.length, shape, None)
            yield entries, Layout(batch, shape, tables.slots), slice(first, first + size)

    def _context(self, keys: int) -> int:
        return min(self._ops.context_bucket(keys), self._positions)

    def _upload(self, values: list[int]) -> Tensor:
        return upload(values, torch.int32, self._ops.device)
