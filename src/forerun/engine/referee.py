"""Keeping score of the drafters: calibration, statistics, and a warning about one that keeps failing."""

import logging
from typing import Any

import numpy as np
from torch import Tensor

from forerun.engine.forest import level_of
from forerun.engine.lineup import Lineup
from forerun.engine.odds import Odds, judged_guesses
from forerun.engine.report import Report
from forerun.engine.simulation import Simulation
from forerun.ops.records import VOTE_LOWEST
from forerun.runtime.transfer import write

logger = logging.getLogger("forerun")

_STEPS_PER_FIT = 8  # fewer at first
# A learned drafter is failing if, after so many tries, so few of its first levels held the next token.
_FAIR_TRIAL, _FAILING_SHARE = 32, 0.1


class Referee:
    def __init__(self, lineup: Lineup, price: Tensor, simulation: Simulation | None) -> None:
        self._lineup, self._price, self._simulated = lineup, price, simulation is not None
        self._odds = Odds(len(lineup.voter_names))
        write(price, simulation.reprice(self._odds.prices()) if simulation else self._odds.prices())
        self._steps = self._next_fit = self._dropped = 0
        self._trials = {stage: [0, 0] for stage in lineup.stages if stage.level == 0}  # tries and hits
        self._warned: set[str] = set()
        self.reset_statistics()

    def reset_statistics(self) -> None:
        self._trees = self._tokens = 0

    def statistics(self) -> dict[str, Any]:
        if not self._trees or not self._lineup.drafters:
            return {}
        return {"avg_spec_accept_length": self._tokens / self._trees, "spec_nan_guesses": self._dropped}

    def judge(self, report: Report) -> None:
        self._trees += int(np.count_nonzero(report.arrays["produced"][: len(report.plan.trees)]))
        self._tokens += report.tree_tokens
        self._steps += 1
        if not report.stages or self._simulated:
            return
        self._dropped = int(report.arrays["dropped"][0])
        forest = report.forest
        trees = len(forest.size)
        votes, depth, hit = judged_guesses(forest, report.accepted_nodes[:trees], report.arrays["token"][:trees])
        self._odds.tally(votes, hit)
        if self._steps >= self._next_fit:
            self._next_fit = self._steps + min(1 + self._steps // _STEPS_PER_FIT, _STEPS_PER_FIT)
            self._odds.fit()
            write(self._price, self._odds.prices())

        # A tree near its limit has no room for guesses, and says nothing about the drafters.
        tries = sum(tree.job.speculate and tree.tokens_left > 2 for tree in report.plan.trees[:trees])
        for stage in self._trials.keys() & report.stages:
            trial = self._trials[stage]
            trial[0] += tries
            trial[1] += int((level_of(votes[hit & (depth == 1)], stage.voter) >= VOTE_LOWEST).sum())
            self._warn_if_failing(stage.drafter, *trial)

    def _warn_if_failing(self, drafter: int, tries: int, hits: int) -> None:
        name = self._lineup.names[drafter]
        failing = (
            self._lineup.drafters[drafter].needs.learned and tries >= _FAIR_TRIAL and hits < _FAILING_SHARE * tries
        )
        if failing and name not in self._warned:
            self._warned.add(name)
            logger.warning(
                f"The {name} drafter guessed the next token in only {hits} of {tries} tries, so it gains little. "
                "Output is unaffected. `forerun check` looks for the cause."
            )
