"""The drafters of an engine, and what their needs add up to."""

from collections.abc import Mapping

from forerun.drafters.contract import Drafter
from forerun.engine.budget import Stage
from forerun.errors import LaunchError
from forerun.ops.records import MAX_CAPACITY, MAX_DEPTH

_MOST_VOTERS = 4  # the price table has an entry for each combination of votes


class Lineup:
    def __init__(self, drafters: Mapping[str, Drafter], width: int, simulated: bool) -> None:
        self.names, self.drafters = list(drafters), list(drafters.values())
        needs = [drafter.needs for drafter in self.drafters]
        self.width = width if needs else 1  # the most rows of one tree
        self.depth = min(max((need.depth for need in needs), default=1), max(self.width - 1, 1), MAX_DEPTH)
        nodes = max(1 + sum(need.guesses for need in needs) + simulated * self.depth, self.width)
        self.capacity = min(1 << (nodes - 1).bit_length(), MAX_CAPACITY)
        # One more than a step's rows, for drafts that keep a position's KV in the next one's slot.
        self.lookahead = 1 + max([self.width, *(need.places for need in needs)])
        self.shift = max((need.shift for need in needs), default=0)
        self.taps = sorted({tap for need in needs for tap in need.taps})

        self.voter_names = [name for name, need in zip(self.names, needs, strict=True) for _ in range(need.voters)]
        self.voter_names += ["SIMULATED"] * simulated
        if len(self.voter_names) > _MOST_VOTERS:
            raise LaunchError(f"{' and '.join(self.names)} ask for more than {_MOST_VOTERS} voters.")
        calls: list[tuple[int, int | None]] = [
            (i, level) for i, need in enumerate(needs) for level in range(need.levels)
        ]
        calls += [(i, None) for i, need in enumerate(needs) if need.extends and len(needs) > 1]
        self.stages = [
            Stage(turn, i, level, self.voter_names.index(self.names[i]), needs[i].lags and level == 0)
            for turn, (i, level) in enumerate(calls)
        ]
