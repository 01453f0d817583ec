"""Answering prompts one at a time, against the clock."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from forerun.engine.core import Core
from forerun.engine.messages import Job
from forerun.errors import LaunchError

_WARM_UP_TOKENS = 32


@dataclass
class Run:
    """The counts and the time cover decoding alone, from each answer's first token to its last."""

    answers: list[list[int]] = field(default_factory=list)
    sources: Counter[str | None] = field(default_factory=Counter)  # tokens by the drafter that guessed them
    steps: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.sources.total() / self.seconds

    def first_difference(self, other: "Run") -> tuple[int, int] | None:
        """The index of the prompt, and of the token in its answer."""
        for index, (ours, theirs) in enumerate(zip(self.answers, other.answers, strict=True)):
            if ours != theirs:
                pairs = enumerate(zip(ours, theirs, strict=False))
                return index, next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
        return None


def answer(core: Core, warm_up: Job, jobs: Sequence[Job]) -> Run:
    """Each answer stops at the model's own end tokens."""
    context = core.ready.context_length
    longest = max(len(job.prompt) for job in (warm_up, *jobs))
    if longest >= context:
        raise LaunchError(f"A prompt has {longest} tokens, which leaves no room in a context of {context}.")
    _answer(core, replace(warm_up, max_new_tokens=_WARM_UP_TOKENS), Run())
    run = Run()
    for job in jobs:
        core.flush()
        _answer(core, replace(job, end_tokens=core.ready.end_tokens), run)
    if not run.steps:
        raise LaunchError("Every answer ended at its first token, so there is nothing to check. Give other --prompts.")
    return run


def _answer(core: Core, job: Job, run: Run) -> None:
    core.submit(replace(job, max_new_tokens=min(job.max_new_tokens, core.ready.context_length - len(job.prompt))))
    tokens: list[int] = []
    arrivals = []
    while not core.idle:
        for update in core.step():
            arrivals.append(time.perf_counter())
            if tokens:
                run.sources.update(update.sources)
            tokens += update.tokens
    run.answers.append(tokens)
    run.steps += len(arrivals) - 1
    run.seconds += arrivals[-1] - arrivals[0]
