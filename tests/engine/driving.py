"""Running jobs on a core."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from forerun.engine.core import Core
from forerun.engine.messages import Job, Sampling
from tests.tiny import VOCABULARY

SMALL = {
    "max_total_tokens": 4096,
    "max_running_requests": 8,
    "chunked_prefill_size": 128,
    "cpu_threads": 1,
    "skip_server_warmup": True,
}
PINNED_TREE = {
    "speculative_adaptive": False,
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 3,
    "speculative_num_draft_tokens": 8,
}
SAMPLINGS = [
    {},
    {"temperature": 0.3},
    {"temperature": 1.0, "top_k": 4},
    {"temperature": 0.8, "top_p": 0.4, "min_p": 0.1},
    {"frequency_penalty": -0.4, "presence_penalty": 0.6, "repetition_penalty": 1.2},
    {"temperature": 0.5, "frequency_penalty": 0.5, "logit_bias": [(5, 6.0), (6, 6.0), (7, -3.0)], "min_new_tokens": 9},
]


def start(model, device, **settings):
    return Core({"model_path": str(model), "device": device, **SMALL, **settings})


@dataclass
class Answer:
    """Equal answers have the same bits, however they were reached."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top_logprobs: list = field(default_factory=list)
    finish: str | None = None
    updates: list = field(default_factory=list, compare=False, repr=False)

    def add(self, update):
        assert self.finish is None
        self.tokens += update.tokens
        self.logprobs += update.logprobs or []
        self.top_logprobs += update.top_logprobs or []
        self.finish = update.finish
        self.updates.append(update)

    @property
    def runs(self):
        return [len(update.tokens) for update in self.updates if update.guesses is not None]

    @property
    def tokens_per_step(self):
        return sum(self.runs) / len(self.runs)


def together(core, jobs):
    answers = defaultdict(Answer)
    for job in jobs:
        core.submit(job)
    while not core.idle:
        for update in core.step():
            answers[update.id].add(update)
    return [answers[job.id] for job in jobs]


def one_by_one(core, jobs):
    return [together(core, [job])[0] for job in jobs]


def job(id, prompt, cap, end_tokens=(), top_logprobs=2, speculate=True, cache_salt=None, **sampling):
    """Its seed is its id, by which the scripted drafter finds its script."""
    return Job(id, list(prompt), cap, Sampling(id, **sampling), list(end_tokens), top_logprobs, cache_salt, speculate)


def varied_jobs(count, seed=0, longest_prompt=90, cap=40):
    """Prompts that repeat themselves and share beginnings, with every kind of sampling."""
    rng = random.Random(seed)
    opening = [rng.randrange(VOCABULARY) for _ in range(longest_prompt // 2)]
    jobs = []
    for id in range(count):
        own = [rng.randrange(8) for _ in range(rng.randint(1, longest_prompt // 2))]
        prompt = opening[: rng.choice([0, len(opening) // 2, len(opening)])] + own
        ends = [6] * (id % 2)
        jobs.append(job(id, prompt, rng.randint(cap // 2, cap), ends, [2, 0, None, 7][id % 4], **SAMPLINGS[id % 6]))
    return jobs
