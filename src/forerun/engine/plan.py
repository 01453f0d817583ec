"""A step as plain data: what the scheduler asks for, and what comes back."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from forerun.engine.messages import Job


class Admission(NamedTuple):
    """A request takes a table row."""

    row: int
    job: Job
    tokens: list[int]  # the prompt, and after a preemption the answer so far
    length: int  # where its prefill starts
    cached: int  # positions whose KV the prefix cache supplied; more than `length` if a drafter needs it to back off
    drafted: int  # those of them that a lagging drafter has too


class Growth(NamedTuple):
    row: int
    first_page: int  # index in the request's page list
    pages: list[int]


class WindowPage(NamedTuple):
    """Sliding layers keep one of a request's pages in a page of their own."""

    row: int
    at: int  # index in the request's page list
    page: int
    twin: int


class Restore(NamedTuple):
    """A row's recurrent state starts from a snapshot, or from nothing."""

    row: int
    snapshot: int | None


class Mark(NamedTuple):
    """A row's recurrent state is to be saved when it covers so many positions."""

    row: int
    position: int
    snapshot: int


Order = WindowPage | Restore | Mark


class TreeEntry(NamedTuple):
    row: int
    job: Job
    length: int  # of committed KV when the step starts, at least
    slack: int  # the step in flight can add this much
    backlog: int  # of `length`, the positions that a lagging drafter has not run
    pace: float  # its recent tokens per step

    @property
    def tokens_left(self) -> int:
        return len(self.job.prompt) + self.job.max_new_tokens - self.length - 1


class ChunkEntry(NamedTuple):
    row: int
    job: Job
    length: int
    size: int
    last: bool  # it ends the prompt, so its sample is the next token
    scored: range  # its rows whose following prompt token wants logprobs


@dataclass(frozen=True)
class Plan:
    admissions: list[Admission]
    growth: list[Growth]
    orders: list[Order]
    trees: list[TreeEntry]
    chunks: list[ChunkEntry]
    rows_in_flight: int  # of trees
    crowded: bool  # requests are waiting

    @cached_property
    def constrained(self) -> bool:
        return any(entry.job.grammar is not None for entry in self.entries)

    @cached_property
    def entries(self) -> list[TreeEntry | ChunkEntry]:
        return [*self.trees, *self.chunks]


class Launched(NamedTuple):
    """What the scheduler must know about a step before its results are in."""

    rows: int  # of all trees
    most_advance: int  # of one
    caught_up: bool  # lagging drafters ran each tree that speculates, up to its root


class Score(NamedTuple):
    """The logprobs at one position."""

    own: float
    top: list[tuple[int, float]]
    watched: list[float]


class Result(NamedTuple):
    """What a step did for one entry."""

    advance: int
    tokens: list[int]
    guesses: int
    sources: list[str | None]
    scores: list[Score]  # per token, if logprobs are wanted
    prompt_scores: list[Score]
    finite_count: int | None = (
        None  # tokens before the first one sampled from non-finite logits; None if all are finite
    )
