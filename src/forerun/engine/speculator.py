"""The propose phase: drafters take turns at the shared trees, for as long as the budget allows."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.cache.model import ModelCache
from forerun.drafters.contract import Backlog, Drafter, Round, Seated, Verified
from forerun.engine.budget import Budget, Stage
from forerun.engine.forest import SAMPLED_TREES, Forest
from forerun.engine.lineup import Lineup
from forerun.engine.masks import Masks
from forerun.engine.plan import Admission, Plan, TreeEntry
from forerun.engine.state import DeviceState
from forerun.ops.contract import Ops
from forerun.ops.records import Tree
from forerun.runtime.graphs import Graphs, GraphSize, entry_bucket
from forerun.runtime.ranks import Ranks
from forerun.runtime.tables import first_trees, make_tree
from forerun.runtime.transfer import Moment

# A lagging drafter takes up to this many tokens of backlog along in its first level. More get passes of their own.
_FOLDED_BACKLOG = 16


class Span(NamedTuple):
    start: Moment
    end: Moment
    typical: bool


class Proposed(NamedTuple):
    stages: list[Stage]
    spans: list[Span]
    planted: bool  # the trees are this step's; if not, only the roots are verified
    forest: Forest | None  # the trees, if the host has them
    corrected: bool  # by grammars


class Speculator:
    def __init__(
        self,
        lineup: Lineup,
        kvs: list[Tensor],
        target: ModelCache,
        ops: Ops,
        ranks: Ranks,
        state: DeviceState,
        graphs: Graphs,
        chunk_size: int,
        peek: bool,
    ) -> None:
        """`peek` lets the budget read the trees between stages, which is free only where no step is in flight."""
        self.lineup, self.kvs, self._ops, self._state, self._graphs = lineup, kvs, ops, state, graphs
        self._target, self._ranks, self._chunk_size, self._peek = target, ranks, chunk_size, peek
        trees = entry_bucket(len(state.tables.length) - 1)
        self._tree = make_tree(trees, lineup.capacity, len(lineup.voter_names), ops.device)
        self._history = self._tree.cost.new_zeros(len(lineup.stages), SAMPLED_TREES, 1 + lineup.capacity)
        self._sampled = [self._tree.size[:SAMPLED_TREES, None], self._tree.cost[:SAMPLED_TREES]]
        self.masks = Masks(self._tree, len(state.tables.length), lineup.width, state.tables.counts.shape[1], ranks)

    def tree(self, trees: int) -> Tree:
        return first_trees(self._tree, trees)

    def history(self, trees: int) -> Tensor:
        """[stage, tree, 1 + C]: the first trees' sizes and costs after each stage that ran."""
        return self._history[:, :trees]

    def admit(self, admission: Admission) -> None:
        for drafter in self.lineup.drafters:
            drafter.admit(Seated(admission.row, admission.job.cache_salt, admission.cached, admission.drafted))

    def observe(self, verified: Verified) -> None:
        for drafter, kv in zip(self.lineup.drafters, self.kvs, strict=True):
            drafter.observe(verified._replace(kv=kv))

    def propose(self, plan: Plan, trees: int, context: int, budget: Budget | None) -> Proposed:
        """`trees` counts the padding too. Without a budget nothing is drafted."""
        stages: list[Stage] = []
        spans: list[Span] = []
        if budget is None:
            return Proposed(stages, spans, False, None, False)
        plant = partial(self._graphs.run, ("plant", trees), GraphSize(trees, trees), partial(self._plant, trees))
        constrained = any(entry.job.grammar is not None for entry in plan.trees)
        forest = None
        if constrained:
            plant()
            forest = self.masks.correct(plan)  # forced tokens go in first, so that the drafters build on them

        start = Moment(self._ops.device)
        for stage in self.lineup.stages:
            if not self._follows(stage, stages):
                continue
            drafter = self.lineup.drafters[stage.drafter]
            backlog = self._backlog(plan) if stage.catches_up else Backlog(0, 0)
            call = stage._replace(turn=0, level=stage.level and 1) if drafter.needs.repeats else stage
            key = call, trees, budget.breadth, context, backlog
            size = GraphSize(trees, max(trees * max(budget.breadth, drafter.needs.rows), backlog.rows))
            typical = self._graphs.ready(key, size)
            if not budget.allows(stage, forest if self._peek else None, typical):
                continue
            if not stages and not constrained:
                plant()
                forest = Forest.of(self._tree, len(plan.trees)) if self._peek else None
            if stage.catches_up and any(entry.backlog > _FOLDED_BACKLOG for entry in plan.trees):
                self._catch_up(drafter, self.kvs[stage.drafter], plan.trees, context)
                typical = False
            self._graphs.run(key, size, partial(self._run, *key))
            if budget.learns:
                torch.cat(self._sampled, 1, out=self._history[stage.turn, : len(self._sampled[0])])
            stages.append(stage)
            spans.append(Span(start, start := Moment(self._ops.device), typical))

        if constrained and stages:
            forest = self.masks.correct(plan)
        return Proposed(stages, spans, bool(stages) or constrained, forest, constrained)

    def _follows(self, stage: Stage, done: list[Stage]) -> bool:
        if stage.level is None:
            return any(other.drafter != stage.drafter for other in done)
        return stage.level == 0 or self.lineup.stages[stage.turn - 1] in done

    def _backlog(self, plan: Plan) -> Backlog:
        """A bound on what is left after `_catch_up`."""
        entries = plan.trees
        known = sum(1 + entry.backlog * (entry.backlog <= _FOLDED_BACKLOG) for entry in entries)
        # The step in flight gives at most a token for each of its rows.
        rows = entry_bucket(max(known + min(sum(entry.slack for entry in entries), plan.rows_in_flight), 4))
        return Backlog(rows, min(rows, _FOLDED_BACKLOG + self.lineup.depth + 2))

    def _catch_up(self, drafter: Drafter, kv: Tensor, entries: list[TreeEntry], context: int) -> None:
        chunks: list[tuple[int, int]] = []
        room = self._chunk_size
        for entry in entries:
            left = entry.backlog if entry.backlog > _FOLDED_BACKLOG else 0
            while left:
                chunks.append((entry.row, min(left, room)))
                left, room = left - chunks[-1][1], room - chunks[-1][1]
                if not room:
                    drafter.catch_up(self._state.tables, kv, chunks, context)
                    chunks, room = [], self._chunk_size
        if chunks:
            drafter.catch_up(self._state.tables, kv, chunks, context)

    def _plant(self, trees: int) -> None:
        tables, tree, entries = self._state.tables, self.tree(trees), self._state.entries(trees)
        length = tables.length.index_select(0, entries.request)
        tree.size.copy_(entries.count)
        tree.token[:, 0] = tables.tokens.view(-1).index_select(
            0, length.add(entries.request, alpha=tables.tokens.shape[1])
        )
        # The token after the deepest guess must still be under the limit.
        room = tables.limit.index_select(0, entries.request) - length - 2
        torch.minimum(room.relu_(), self._state.depths(trees), out=tree.room)

    def _run(self, stage: Stage, trees: int, breadth: int, context: int, backlog: Backlog) -> None:
        tree, drafter = self.tree(trees), self.lineup.drafters[stage.drafter]
        round = Round(
            ops=self._ops,
            tables=self._state.tables,
            entries=self._state.entries(trees),
            tree=tree,
            roots=self._state.roots(trees),
            voter=stage.voter,
            kv=self.kvs[stage.drafter],
            target=self._target,
            breadth=breadth,
            depth=self.lineup.depth,
            context=context,
            backlog=backlog,
        )
        if stage.level is None:
            drafter.extend(round)
        else:
            drafter.propose(round, stage.level)
        # Drafters need not give the same bits on every rank.
        self._ranks.adopt(tree.size, tree.token, tree.parent, tree.depth, tree.votes, tree.cost)
