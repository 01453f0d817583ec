"""What a step asks of whoever decides how much to speculate, and what it reports back."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

import numpy as np

from forerun.engine.forest import Forest
from forerun.runtime.ranks import Ranks


class Stage(NamedTuple):
    """One call of a drafter."""

    turn: int  # among all stages
    drafter: int
    level: int | None  # None for `extend`
    voter: int
    catches_up: bool  # a lagging drafter must first work off its backlog

    @property
    def kind(self) -> Hashable:
        """Stages of one kind cost the same."""
        return self.drafter, self.level and 1


class Timing(NamedTuple):
    seconds: float
    typical: bool  # it had no graph to record and no prompt to run, so later steps will be like it


class Trace(NamedTuple):
    """What a step's speculation did and took."""

    stages: list[Stage]
    stage_timings: list[Timing]
    history: np.ndarray | None  # [stage, tree, 1 + C]: size and costs after each stage
    rows: int
    verify_timing: Timing
    tokens: int


class Budget(Protocol):
    """The decisions of one step. `trees` are the current ones, if they can be read for free. Work that is not
    `ready` must first be recorded as a graph."""

    breadth: int
    learns: bool  # from the trees after each stage

    @property
    def weights(self) -> np.ndarray | None:
        """What a token is worth in each tree, if not the same."""

    def allows(self, stage: Stage, trees: Forest | None, ready: bool) -> bool: ...

    def rows(self, trees: Forest | None, ready: Callable[[int], bool]) -> int: ...


@dataclass
class FixedBudget:
    breadth: int
    total_rows: int
    levels: float = inf  # of each drafter
    drafters: float = inf
    learns: bool = False
    weights = None

    def allows(self, stage: Stage, trees: Forest | None, ready: bool) -> bool:
        return (stage.level or 0) < self.levels and stage.drafter < self.drafters

    def rows(self, trees: Forest | None, ready: Callable[[int], bool]) -> int:
        return self.total_rows


class SharedBudget:
    """Rank 0's budget, on every rank. The others have no planner: their clocks would lead them to other choices."""

    def __init__(self, ranks: Ranks, own: Budget | None, breadth: int, weights: list[float] | None) -> None:
        self._ranks, self._own, self.breadth = ranks, own, breadth
        self.weights = None if weights is None else np.array(weights)
        self.learns = own is not None and own.learns

    @classmethod
    def of(cls, own: Budget | None, ranks: Ranks) -> "Budget | None":
        """`own` is None on the other ranks, and on rank 0 if the step does not draft."""
        if ranks.size == 1:
            return own
        terms = None if own is None else (own.breadth, None if own.weights is None else own.weights.tolist())
        terms = ranks.decide("budget", terms)
        return None if terms is None else cls(ranks, own, *terms)

    def allows(self, stage: Stage, trees: Forest | None, ready: bool) -> bool:
        return self._ranks.decide(f"turn {stage.turn}", bool(self._own and self._own.allows(stage, trees, ready)))

    def rows(self, trees: Forest | None, ready: Callable[[int], bool]) -> int:
        return self._ranks.decide("rows", self._own.rows(trees, ready) if self._own else 0)
