"""What passes between the API, which knows text, and the core, which knows tokens. All of it is plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

# An end token; the cap; a grammar that is complete, so that the last token is text; a grammar's failure; or logits that
# are NaN or infinite.
Finish = Literal["end", "length", "grammar", "error", "non_finite"]


@dataclass(frozen=True)
class Sampling:
    """How one sequence chooses its tokens."""

    seed: int  # 0 <= seed < 2**63
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    min_new_tokens: int = 0


@dataclass(frozen=True)
class Job:
    """One sequence to generate. The API has checked it: tokens are in the vocabulary, and it fits the context."""

    id: int
    prompt: list[int]
    max_new_tokens: int  # at least 1
    sampling: Sampling
    end_tokens: list[int] = field(default_factory=list)
    top_logprobs: int | None = None  # None: no logprobs; 0: only each token's own
    cache_salt: str | None = None
    speculate: bool = True
    grammar: str | None = None  # in llguidance's serialised form; it governs the answer from its first token
    # These two need `top_logprobs`.
    scored_from: int | None = None  # the first prompt token to get logprobs, at least 1
    watched_tokens: list[int] = field(default_factory=list)  # up to MAX_TOP, whose logprobs come at each position
    original_logprobs: bool = True  # False: output logprobs are of the logits that the sampler sees, over temperature
    priority: int = 0  # higher values are scheduled first
    group_id: int | None = None  # shared by the jobs of one request, for fair scheduling; None: a group of one

    def get_group_id(self) -> int:
        return self.id if self.group_id is None else self.group_id


@dataclass(frozen=True)
class Update:
    """The tokens that one step gave one job. They stop at an end token, which is included, or at the cap."""

    id: int
    tokens: list[int]
    finish: Finish | None
    guesses: int | None  # how many the step verified; None if the tokens came from a prompt's last chunk
    sources: list[str | None]  # per token: the drafter that guessed it, or None for the target's own
    logprobs: list[float] | None
    top_logprobs: list[list[tuple[int, float]]] | None
    cached_tokens: int
    preemptions: int
    watched_logprobs: list[list[float]] | None = None
    error: str | None = None  # why the job's grammar could not be compiled or followed
    # In the first update only, for the prompt from `scored_from` on.
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[list[tuple[int, float]]] | None = None
    prompt_watched_logprobs: list[list[float]] | None = None


@dataclass(frozen=True)
class Ready:
    """What the API needs to know about a core that has started."""

    settings: dict[str, Any]  # every resolved value
    tokenizer_folder: str | None  # None when token ids go in and out
    vocab_size: int
    context_length: int  # the most tokens of a prompt and its answer together; the KV pool can lower it
    pool_tokens: int
    end_tokens: list[int]  # from the model's config and generation config
    sampling_defaults: dict[str, float]  # temperature, top_k, top_p, min_p, repetition_penalty: those the model sets
    model_type: str
    architectures: list[str]
    weight_bytes: int  # of the target, read by each step
