"""One sequence's answer as it grows, and the pieces in which it is read."""

import time
from dataclasses import dataclass, field
from typing import Any

from forerun.api.acceptance import Acceptance
from forerun.api.grammars import gist
from forerun.api.logprobs import Scores
from forerun.api.params import Params
from forerun.api.text import TextStream
from forerun.api.tokenizer import Tokenizer
from forerun.engine.messages import Job, Update
from forerun.errors import NonFiniteLogitsError, RequestError

_NON_FINITE_MESSAGE = (
    "The model produced NaN or infinite logits for this request. If it runs in float16, its activations have probably "
    "overflowed: use --dtype bfloat16 or float32. Otherwise check its weights"
)


@dataclass(slots=True)
class Piece:
    """What an answer has gained since it was last read."""

    answer: "Answer"
    texts: list[str] = field(default_factory=list)  # what each token released; one more may follow, at the finish
    tokens: list[int] = field(default_factory=list)
    sources: list[str | None] = field(default_factory=list)
    scores: Scores = field(default_factory=Scores)
    completion_tokens: int = 0  # of the whole answer so far
    finish: dict[str, Any] | None = None  # SGLang's finish_reason

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Answer:
    def __init__(self, job: Job, index: int, name: str, params: Params, tokenizer: Tokenizer | None) -> None:
        self.job = job
        self.index = index  # among the request's answers
        self.name = name
        self.params = params
        self.logprobs_each = 0 if job.top_logprobs is None else 1 + job.top_logprobs + len(job.watched_tokens)
        self.scored_prompt = 0 if job.scored_from is None else len(job.prompt) - job.scored_from
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.preemptions = 0
        self.weight_version: str | None = None
        self.acceptance = Acceptance()
        self.prompt_scores = Scores()  # from the job's `scored_from` on
        self.finish: dict[str, Any] | None = None
        self.error: RequestError | None = None  # why the whole request must fail
        self.arrived = self.advanced = time.perf_counter()  # the second is when tokens last came
        self.seconds = 0.0  # from arrival to finish
        self._stream = tokenizer and TextStream(tokenizer, params)
        self._special = tokenizer.special_tokens if tokenizer else {}
        self._unread = Piece(self)

    @property
    def due(self) -> bool:
        """Whether a stream has enough to be told."""
        return len(self._unread.tokens) >= self.params.stream_interval

    def add(self, update: Update) -> None:
        """Take a step's tokens, up to the one that completes a stop."""
        self.cached_tokens, self.preemptions = update.cached_tokens, update.preemptions
        if update.prompt_logprobs:
            self.prompt_scores.extend(
                update.prompt_logprobs, update.prompt_top_logprobs, update.prompt_watched_logprobs
            )
        if update.finish == "error":
            self._fail(RequestError(f"The grammar cannot be enforced: {gist(update.error or '')}"))
        elif update.finish == "non_finite":
            self._fail(NonFiniteLogitsError(_NON_FINITE_MESSAGE))
        elif not self.params.max_new_tokens:
            self.end({"type": "length", "length": 0})  # Its one token was the price of scoring the prompt.
        else:
            try:
                self._add_tokens(update)
            except RequestError as error:
                self._fail(error)

    def end(self, finish: dict[str, Any]) -> None:
        if self._stream and self._stream.matched is None and (held := self._stream.end()):
            self._unread.texts.append(held)
        self.seconds = time.perf_counter() - self.arrived
        self.finish = finish

    def abort(self) -> None:
        self.end({"type": "abort", "message": "Aborted", "status_code": None, "err_type": None})

    def take(self) -> Piece:
        piece, self._unread = self._unread, Piece(self)
        piece.completion_tokens, piece.finish = self.completion_tokens, self.finish
        return piece

    def _fail(self, error: RequestError) -> None:
        self.error = error
        self.abort()

    def _add_tokens(self, update: Update) -> None:
        kept, unread = self._add_text(update), self._unread
        sources = update.sources[:kept]
        self.completion_tokens += kept
        unread.tokens += update.tokens[:kept]
        unread.sources += sources
        if update.logprobs is not None:
            unread.scores.extend(update.logprobs[:kept], update.top_logprobs, update.watched_logprobs)
        if update.guesses is not None:
            self.acceptance.count(update.guesses, sources)

        if self._stream and self._stream.matched is not None:
            self.end({"type": "stop", "matched": self._stream.matched})
        elif update.finish == "end":
            spelt = (stop for stop in self.params.stops if self._special.get(stop) == update.tokens[-1])
            self.end({"type": "stop", "matched": next(spelt, update.tokens[-1])})
        elif update.finish == "grammar":
            self.end({"type": "stop", "matched": None})
        elif update.finish == "length":
            self.end({"type": "length", "length": self.completion_tokens})

    def _add_text(self, update: Update) -> int:
        """Returns how many of the tokens belong to the answer."""
        if self._stream:
            trim_end = update.finish == "end" and not self.params.keep_stop
            for count, token in enumerate(update.tokens[:-1] if trim_end else update.tokens, 1):
                self._unread.texts.append(self._stream.add(token))
                if self._stream.matched is not None:
                    return count
        return len(update.tokens)
