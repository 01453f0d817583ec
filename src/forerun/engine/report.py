"""Reading the arrays that a step sends to the host."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from forerun.engine.budget import Stage
from forerun.engine.forest import SAMPLED_TREES, Forest, level_of
from forerun.engine.messages import Job
from forerun.engine.plan import Plan, Result, Score


@dataclass(frozen=True)
class Report:
    plan: Plan
    padded_trees: int
    arrays: dict[str, np.ndarray]  # named by `Verifier.run`
    stages: list[Stage]

    @property
    def tree_tokens(self) -> int:
        return int(self.arrays["produced"][: len(self.plan.trees)].sum())

    @cached_property
    def accepted_nodes(self) -> np.ndarray:
        """[tree, D + 1]: the root and the accepted guesses, then -1."""
        trees = len(self.plan.trees)
        path = self.arrays["path"][:trees]
        nodes = np.take_along_axis(self.arrays["picked"][:trees], path, 1)
        return np.where(np.arange(path.shape[1]) < self.arrays["produced"][:trees, None], nodes, -1)

    @cached_property
    def history(self) -> np.ndarray:
        return self.arrays["history"][[stage.turn for stage in self.stages], : len(self.plan.trees)]

    @property
    def forest(self) -> Forest:
        trees = min(len(self.plan.trees), SAMPLED_TREES)
        names = "size", "node_token", "parent", "depth", "votes", "cost"
        return Forest._make(self.arrays[name][:trees] for name in names)

    def results(self, voter_names: list[str]) -> list[Result]:
        plan, arrays = self.plan, self.arrays
        advance, produced, tokens, offset = (
            arrays[name].tolist() for name in ("advance", "produced", "token", "sample_offset")
        )
        guessers = self._guessers(voter_names) if "picked" in arrays else []
        indices = [*range(len(plan.trees)), *range(self.padded_trees, self.padded_trees + len(plan.chunks))]
        scored = pairwise(accumulate([0] * (len(plan.trees) + 1) + [len(chunk.scored) for chunk in plan.chunks]))
        has_non_finite = not np.isfinite(arrays["max_logit"][: offset[-1]]).all()
        results = []
        for index, entry, (begin, end) in zip(indices, plan.entries, scored, strict=True):
            count, job = produced[index], entry.job
            wanted = job.top_logprobs is not None
            result = Result(
                advance=advance[index],
                tokens=tokens[index][:count],
                guesses=offset[index + 1] - offset[index] - 1,
                sources=[*guessers[index][1:count], None] if count > 1 else [None],
                scores=self._scores("", offset[index] + arrays["path"][index, :count], job) if wanted else [],
                prompt_scores=self._scores("prompt_", np.arange(begin, end), job) if begin < end else [],
                finite_count=self._count_finite_tokens(index, count) if has_non_finite else None,
            )
            results.append(result)
        return results

    def _count_finite_tokens(self, index: int, token_count: int) -> int | None:
        """Check the accepted path only: a rejected draft token must not fail its request."""
        path = self.arrays["path"][index, : max(token_count, 1)]
        is_finite = np.isfinite(self.arrays["max_logit"][self.arrays["sample_offset"][index] + path])
        return None if is_finite.all() else int(is_finite.argmin())

    def _scores(self, prefix: str, rows: np.ndarray, job: Job) -> list[Score]:
        own = self.arrays[f"{prefix}logprob"][rows, : 1 + len(job.watched_tokens)].tolist()
        top = (self.arrays[prefix + name][rows, : job.top_logprobs].tolist() for name in ("top_token", "top_logprob"))
        return [Score(row[0], list(zip(*best, strict=True)), row[1:]) for row, *best in zip(own, *top, strict=True)]

    def _guessers(self, voter_names: list[str]) -> list[list[str]]:
        """For each accepted node, who voted for it most strongly. Only forced tokens have no vote."""
        votes = np.take_along_axis(self.arrays["votes"][: len(self.plan.trees)], self.accepted_nodes, 1)
        strongest = level_of(votes[..., None], np.arange(len(voter_names))).argmax(2)
        return np.array([*voter_names, "GRAMMAR"], object)[np.where(votes > 0, strongest, -1)].tolist()
