"""How much to speculate: which levels of drafting to run, and how many rows to verify.

Time has a price in tokens: the rate that the engine now achieves. A set of trees is worth its expected accepted
guesses less the price of verifying them, at the best row count. A stage of drafting runs if it is expected to add
more worth than its own time costs. Where reading the trees is free, each choice looks at this very step's trees;
elsewhere it rests on the last few steps'.

While no request waits, a token is worth more in a request that will be among the last to finish: the others then
keep no step running. Without this, cheap tokens for easy requests would be bought by slowing the hard ones.

A new graph can take longer to record than a small model's step. So it is recorded only once doing without it has
cost as much.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import inf

import numpy as np

from forerun.engine.budget import Stage, Trace
from forerun.engine.costs import LADDER, CostModel
from forerun.engine.forest import Forest, expected_guesses
from forerun.engine.plan import Plan
from forerun.runtime.graphs import entry_bucket

_EXPLORATION = 0.004  # the share of time for trying a stage that does not seem to pay
_FIRST_CHANCE = 0.7  # an untried stage is assumed to add one guess this likely
_LIKELY_ANSWER = 128  # tokens left, over which catching up must repay itself
_URGENCY = 6  # how sharply the requests with the most steps left are favoured
_MARGIN = 0.03  # of a plain step, which drafting must gain to be worth the doubt
_REST_STEPS, _REST_SECONDS = 8, 0.02  # where nothing pays, only one step in so many, and in so long, is planned
_ROWS_PER_TREE = np.append(0, np.geomspace(1 / 16, 128, 23))


@dataclass
class Costs:
    verify: CostModel
    stages: dict[Hashable, CostModel]  # by kind
    recording: float  # seconds for one graph
    bookkeeping: float = 0.0  # the host's own seconds in a step that drafts, where the device waits for them


class _Average:
    """A ratio of sums in which the past fades, so that one fresh trial outweighs many stale ones."""

    def __init__(self, first: float | np.ndarray, weight: float, memory: float) -> None:
        self.value, self._weight, self._memory, self._step = first, weight, memory, 0

    def add(self, total: float | np.ndarray, weight: float, step: int) -> None:
        kept = self._weight * self._memory ** (step - self._step) + 1e-6
        self.value = (self.value * kept + total) / (kept + weight)
        self._weight, self._step = kept + weight, step


@dataclass
class _Experience:
    """What speculation has yielded at about one batch size."""

    speedup: _Average = field(default_factory=lambda: _Average(1.0, 1.0, 0.95))
    guesses: _Average = field(default_factory=lambda: _Average(np.log2(1 + _ROWS_PER_TREE) / 2, 0.5, 0.9))
    yields: dict[Stage, _Average] = field(default_factory=dict)  # worth added, per unit of open mass
    # Seconds put by for a stage or a row count that was passed over.
    savings: dict[Stage | int, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    rested: float = inf  # steps since one was planned and nothing paid


class Planner:
    def __init__(self, costs: Costs, most_width: int, most_breadth: int, row_bucket: Callable[[int], int]) -> None:
        self.costs, self.most_width, self._most_breadth, self.row_bucket = costs, most_width, most_breadth, row_bucket
        self.ladder = np.unique([row_bucket(int(rows)) for rows in LADDER])
        self._experience: dict[int, _Experience] = defaultdict(_Experience)
        self._breadths: dict[int, int] = {}
        self._rest = max(_REST_STEPS, _REST_SECONDS / float(costs.verify.seconds(1, 1, 0)))

    def rests(self, trees: int) -> bool:
        """Whether this step can decode plainly without a plan."""
        experience = self._experience[trees.bit_length()]
        experience.steps += 1
        experience.rested += 1
        return experience.rested < self._rest or trees >= self.ladder[-1]

    def note_bookkeeping(self, seconds: float) -> None:
        self.costs.bookkeeping += (min(seconds, 2 * self.costs.bookkeeping + 1e-4) - self.costs.bookkeeping) / 8

    def breadth(self, trees: int) -> int:
        """Wide levels pay while rows are nearly free. The choice is kept, since each breadth has its own graphs."""
        trees, verify = entry_bucket(trees), self.costs.verify
        if trees not in self._breadths:
            breadth, plain = self._most_breadth, verify.seconds(trees, trees, 0)
            while breadth > 1 and verify.seconds(2 * breadth * trees, trees, 0) > 1.6 * plain:
                breadth //= 2
            self._breadths[trees] = breadth
        return self._breadths[trees]

    def budget(self, plan: Plan) -> "AdaptiveBudget":
        trees = len(plan.trees)
        return AdaptiveBudget(self, plan, self.breadth(trees), self._experience[trees.bit_length()])


class AdaptiveBudget:
    learns = True

    def __init__(self, planner: Planner, plan: Plan, breadth: int, experience: _Experience) -> None:
        self._costs, self._plan, self.breadth, self._experience = planner.costs, plan, breadth, experience
        self._trees, self._keys = trees, keys = len(plan.trees), sum(tree.length for tree in plan.trees)
        ladder, roots = planner.ladder, planner.row_bucket(trees)
        choices = ladder[(ladder >= roots) & (ladder <= trees * planner.most_width)]
        self._rows = choices if len(choices) else np.array([roots])
        self._guess_rows = self._rows / trees - 1
        # Rows cost more on top of a prompt chunk, but the chunk's own time is not speculation's to win back.
        chunk_rows = sum(chunk.size for chunk in plan.chunks)
        seconds = self._costs.verify.seconds(
            np.append([roots, roots + chunk_rows], self._rows + chunk_rows), trees, keys
        )
        self._plain_seconds = float(seconds[0])
        self._speedup = max(float(experience.speedup.value), 1)
        self._price = self._speedup / self._plain_seconds  # tokens per tree and second
        self._row_prices = self._price * (seconds[2:] - seconds[1])
        tokens_left, speculate = np.array([(tree.tokens_left, tree.job.speculate) for tree in plan.trees]).T
        self._tokens_left, self._room = tokens_left.clip(1, _LIKELY_ANSWER), (tokens_left - 1) * speculate
        self.weights = np.ones(trees) if plan.crowded or trees == 1 else self._weigh()
        self._masses: dict[Stage, float] = {}
        self._steps = experience.rested if experience.rested < inf else 1  # that this one stands for
        experience.rested = 0 if self._room.max() > 0 else inf

    def _weigh(self) -> np.ndarray:
        """A token saves its row's share of a step in any request, and the rest only in the one that finishes last."""
        pace = np.array([tree.pace for tree in self._plan.trees]).clip(min=1)
        last = (self._tokens_left / pace) ** _URGENCY
        shared = min(float(self._costs.verify.seconds(1, 1, 0)) / self._plain_seconds, 0.85)
        return 1 - shared + shared * last / last.mean() * pace.mean() / pace

    def allows(self, stage: Stage, trees: Forest | None, ready: bool) -> bool:
        experience, cost = self._experience, self._costs.stages[stage.kind]
        seconds = float(cost.seconds(entry_bucket(self._trees) * self.breadth, self._trees, self._keys))
        seconds += 0 if self._masses else self._costs.bookkeeping + _MARGIN * self._plain_seconds
        backlog = sum(tree.backlog for tree in self._plan.trees) if stage.catches_up else 0
        catch_up = float(cost.seconds(backlog, 1, 0)) if backlog else 0
        steps_left = max(float(self._tokens_left.mean()) / self._speedup, 1)
        if trees is None:
            mass = float((self.weights * (self._room > (stage.level or 0))).mean())
        else:
            mass = trees.open_mass(stage.voter, self.breadth, self.weights, self._room)
        if not mass:
            return False
        if stage not in experience.yields:
            hoped = (_FIRST_CHANCE * self._guess_rows.clip(max=1) - self._row_prices).max()
            experience.yields[stage] = _Average(max(hoped, 0), 1, 0.97)
        gain = float(experience.yields[stage].value) * mass / self._price - seconds - catch_up / steps_left

        if gain > 0:
            experience.rested = inf
        experience.savings[stage] += max(gain, _EXPLORATION * self._plain_seconds * self._steps)
        outlay = (0 if gain > 0 else seconds + catch_up) + (0 if ready else self._costs.recording)
        if experience.savings[stage] > outlay:
            experience.savings[stage], self._masses[stage] = 0, mass
        return stage in self._masses

    def rows(self, trees: Forest | None, ready: Callable[[int], bool]) -> int:
        if trees is None:
            guesses = np.interp(self._guess_rows, _ROWS_PER_TREE, np.asarray(self._experience.guesses.value))
        else:
            guesses = expected_guesses(trees.size, trees.cost, self.weights, self._guess_rows)
        worth, savings = guesses - self._row_prices, self._experience.savings
        order = np.argsort(-worth, kind="stable").tolist()
        best, usable = order[0], next((choice for choice in order if ready(int(self._rows[choice]))), order[0])
        savings[int(self._rows[best])] += (worth[best] - worth[usable]) / self._price
        if savings[int(self._rows[best])] < self._costs.recording:
            return int(self._rows[usable])
        savings[int(self._rows[best])] = 0
        return int(self._rows[best])

    def learn(self, trace: Trace) -> None:
        costs, experience = self._costs, self._experience
        for stage, timing in zip(trace.stages, trace.stage_timings, strict=True):
            if timing.typical:
                rows = entry_bucket(self._trees) * self.breadth
                costs.stages[stage.kind].record(rows, self._trees, self._keys, timing.seconds)
        if trace.verify_timing.typical:
            costs.verify.record(trace.rows, self._trees, self._keys, trace.verify_timing.seconds)
        timings = [*trace.stage_timings, trace.verify_timing]
        if all(timing.typical for timing in timings):
            plain_steps = sum(timing.seconds for timing in timings) / self._plain_seconds
            experience.speedup.add(trace.tokens / self._trees, plain_steps, experience.steps)

        if trace.history is not None:
            worth = 0.0
            for stage, trees in zip(trace.stages, trace.history, strict=True):
                guesses = expected_guesses(trees[:, 0], trees[:, 1:], self.weights, self._guess_rows)
                before, worth = worth, max(float((guesses - self._row_prices).max()), 0)
                experience.yields[stage].add(worth - before, self._masses[stage], experience.steps)
            experience.guesses.add(
                expected_guesses(trees[:, 0], trees[:, 1:], self.weights, _ROWS_PER_TREE), 1, experience.steps
            )
