"""The host's record of a request. Each of its lengths changes in one method only."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forerun.engine.messages import Finish, Job, Update
from forerun.engine.plan import Launched, Result, Score

if TYPE_CHECKING:
    from forerun.engine.fair_queue import RequestGroup
    from forerun.engine.grammar import Constraint


@dataclass(eq=False)
class Request:
    """What survives a preemption."""

    job: Job
    tokens: list[int]
    constraint: "Constraint | None"
    prompt_scores: list[Score] = field(default_factory=list)
    cached_tokens: int = 0
    preemptions: int = 0

    @property
    def limit(self) -> int:
        return len(self.job.prompt) + self.job.max_new_tokens

    @property
    def unscored(self) -> range:
        """The positions that have yet to give logprobs for the prompt token after them."""
        if self.job.scored_from is None:
            return range(0)
        return range(self.job.scored_from - 1 + len(self.prompt_scores), len(self.job.prompt) - 1)

    @property
    def reusable(self) -> int:
        """How many positions may come from the prefix cache, which keeps no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def take(self, result: Result, from_chunk: bool) -> Update:
        """Append a step's tokens, up to the first that ends the request."""
        first, taken, finish = len(self.tokens) == len(self.job.prompt), 0, None
        has_nan_prompt = first and any(math.isnan(score.own) for score in self.prompt_scores)
        finite_count = 0 if has_nan_prompt else result.finite_count
        while finish is None and taken < len(result.tokens):
            finish = "non_finite" if taken == finite_count else self._append(result.tokens[taken])
            taken += 1
        taken -= finish in ("error", "non_finite")
        scores = _columns(result.scores[:taken], self.job.top_logprobs is not None, self.job)
        prompt = _columns(self.prompt_scores, first and self.job.scored_from is not None, self.job)
        return Update(
            id=self.job.id,
            tokens=result.tokens[:taken],
            finish=finish,
            guesses=None if from_chunk else result.guesses,
            sources=result.sources[:taken],
            logprobs=scores[0],
            top_logprobs=scores[1],
            watched_logprobs=scores[2],
            cached_tokens=self.cached_tokens,
            preemptions=self.preemptions,
            error=self.constraint.error if self.constraint and finish == "error" else None,
            prompt_logprobs=prompt[0],
            prompt_top_logprobs=prompt[1],
            prompt_watched_logprobs=prompt[2],
        )

    def _append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        by_grammar = self.constraint.commit(token) if self.constraint else None
        may_end = len(self.tokens) > len(self.job.prompt) + self.job.sampling.min_new_tokens
        if token in self.job.end_tokens and may_end and by_grammar != "error":
            return "end"
        return by_grammar or ("length" if len(self.tokens) == self.limit else None)


def _columns(scores: list[Score], wanted: bool, job: Job) -> tuple[Any, Any, Any]:
    if not wanted:
        return None, None, None
    watched = [score.watched for score in scores] if job.watched_tokens else None
    return [score.own for score in scores], [score.top for score in scores], watched


@dataclass(frozen=True)
class Flight:
    """A request's part in a step whose results are not in yet."""

    chunk: int  # rows, which are sure to be committed; 0 for a tree
    launched: Launched


@dataclass(eq=False)
class Seat:
    """What a running request holds: a table row and pages."""

    request: Request
    group: "RequestGroup"
    row: int
    prefill_end: int  # the tokens known at admission
    committed: int  # positions with KV, as far as the host has heard
    drafted: int  # positions with a lagging drafter's KV, likewise
    pages: list[int] = field(default_factory=list)
    companions: dict[int, int] = field(default_factory=dict)  # see `Keeper`
    flights: list[Flight] = field(default_factory=list)
    pace: float = 1.0
    is_cacheable: bool = True  # False after non-finite logits, since its KV may hold NaN
    leaving: bool = False  # finished, aborted or preempted, and waiting for its flights to land

    @property
    def length(self) -> int:
        """`committed` once the flights have landed, at least."""
        return self.committed + sum(flight.chunk for flight in self.flights)

    @property
    def slack(self) -> int:
        """How much more it may be."""
        return sum(flight.launched.most_advance for flight in self.flights if not flight.chunk)

    @property
    def backlog(self) -> int:
        drafting = any(flight.launched.caught_up and not flight.chunk for flight in self.flights)
        return 0 if drafting or not self.request.job.speculate else max(self.length - self.drafted, 0)

    @property
    def will_finish(self) -> bool:
        """The steps in flight are sure to reach the cap, since each tree gives a token."""
        trees = sum(not flight.chunk for flight in self.flights)
        return self.length + trees + 1 >= self.request.limit

    def reserve(self, pages: list[int]) -> None:
        self.pages += pages

    def land(self, advance: int) -> Flight:
        flight = self.flights.pop(0)
        if not self.leaving:
            if flight.launched.caught_up and not flight.chunk and self.request.job.speculate:
                self.drafted = self.committed + 1
            self.committed += advance
            self.pace += 0 if flight.chunk else (advance - self.pace) / 8
        return flight
