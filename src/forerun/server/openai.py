"""OpenAI's completions, and what they share with its chat."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from forerun.api import checks, native
from forerun.api import params as sampling
from forerun.api.answer import Answer, Piece
from forerun.api.frontend import MAX_LABEL_LENGTH, Frontend, Scoring
from forerun.api.lazy import BATCH_VALUES, LazyList
from forerun.api.native import Reply
from forerun.api.reasoning import Thinking
from forerun.errors import RequestError
from forerun.server.bodies import MAX_ANSWERS, CompletionBody, OpenAIBody, SamplingFields, StreamOptions
from forerun.server.unsupported import reject_ignored_fields


class OpenAIRequest(ABC):
    """Checks a request and makes its answers; then turns their pieces into a reply, or into a stream's events."""

    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, frontend: Frontend, body: OpenAIBody) -> None:
        reject_ignored_fields(body, frontend.settings)
        self.streaming = bool(body.stream)
        self.answers: list[Answer] = []
        self._frontend = frontend
        self._body = body
        self._options = body.stream_options or StreamOptions()
        self._name = checks.text("rid", body.rid or self.PREFIX + uuid.uuid4().hex, MAX_LABEL_LENGTH)
        self._head = {
            "id": self._name,
            "object": self.CHUNK if self.streaming else self.WHOLE,
            "created": int(time.time()),
            "model": frontend.settings["served_model_name"],
            **frontend.notice,
        }
        self._prompted: list[Answer] = []  # the first choice of each prompt
        self._completion_tokens = 0
        self._unfinished = 0

    def whole(self, pieces: list[Piece]) -> Reply:
        self._completion_tokens = sum(piece.completion_tokens for piece in pieces)
        if len(pieces) == 1:
            return self._head | {"choices": [self._whole_choice(pieces[0])], "usage": self._usage()} | self._extension()
        choices = LazyList(map(self._whole_choice, pieces), BATCH_VALUES)
        # `usage` is deferred too, because building the choices counts their reasoning tokens.
        return self._head | {"choices": choices, "usage": self._usage} | self._extension()

    def events(self, piece: Piece) -> list[Reply]:
        self._completion_tokens += len(piece.tokens)
        self._unfinished -= piece.finish is not None
        events = [self._head | {"choices": [choice]} for choice in self._deltas(piece)]
        if self._options.continuous_usage_stats:
            events = [event | {"usage": self._usage()} for event in events]
        if not self._unfinished:
            if self._options.include_usage:
                events.append(self._head | {"choices": [], "usage": self._usage()})
            events[-1] |= self._extension()
        return events

    @abstractmethod
    def _whole_choice(self, piece: Piece) -> Reply: ...

    @abstractmethod
    def _deltas(self, piece: Piece) -> list[Reply]:
        """A choice for each event that a piece makes."""

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Reply: ...

    def _params(self, max_tokens: int | None, defaults: dict[str, Any]) -> sampling.Params:
        body = self._body
        given = {name: getattr(body, name) for name in SamplingFields.model_fields}
        given |= {"max_new_tokens": max_tokens, "min_new_tokens": body.min_tokens, "sampling_seed": body.seed}
        for name, grammar in _response_format(body.response_format).items():
            if given[name]:
                raise RequestError(f"A request may have one grammar, and this one has response_format and {name}")
            given[name] = grammar
        return self._frontend.params(checks.fields("the request", given), defaults)

    def _ask(self, prompt: list[int], params: sampling.Params, scoring: Scoring | None, thinking: Thinking) -> None:
        if scoring:
            self._tokenizer = self._frontend.need_tokenizer("logprobs on this route")
        answers = self._frontend.answers(
            prompt,
            params,
            name=self._name,
            scoring=scoring,
            thinking=thinking,
            cache_salt=self._body.cache_salt,
            priority=self._body.priority,
            first_index=len(self.answers),
        )
        self.answers += answers
        self._prompted.append(answers[0])
        self._unfinished += len(answers)

    def _choice(self, piece: Piece) -> Reply:
        choice: Reply = {
            "index": piece.answer.index,
            "logprobs": None if piece.answer.job.top_logprobs is None else self._logprobs(piece),
            "finish_reason": piece.finish and piece.finish["type"],
            "matched_stop": piece.finish and piece.finish.get("matched"),
        }
        if self._body.return_token_ids or self._frontend.tokenizer is None:
            choice["token_ids"] = piece.tokens
        if self._body.return_token_sources:
            spans = itertools.zip_longest(piece.texts, piece.sources)
            choice["token_sources"] = LazyList({"text": text or "", "source": source} for text, source in spans)
        return choice

    def _reports_tokens(self, piece: Piece) -> bool:
        """Whether a piece is news even without text, as when a character is incomplete or a stop may be starting."""
        body = self._body
        asked = body.return_token_ids or body.return_token_sources or self._frontend.tokenizer is None
        return bool(piece.tokens and (asked or piece.scores.own))

    def _usage(self) -> Reply:
        prompt_tokens = sum(len(answer.job.prompt) for answer in self._prompted)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(answer.cached_tokens for answer in self._prompted)},
        }

    def _extension(self) -> Reply:
        if not self._body.return_spec_tokens_details:
            return {}
        details = [native.speculation_info(self._frontend, answer) for answer in self.answers]
        return {"sglext": {"spec_tokens_details": details if len(details) > 1 else details[0]}}


def _response_format(given: dict[str, Any] | None) -> dict[str, Any]:
    """As a sampling parameter."""
    kind = given.get("type") if given else "text"
    if not given or kind == "text":
        return {}
    if kind == "json_object":
        return {"json_schema": given.get("schema") or {"type": "object"}}
    if kind == "structural_tag":
        return {"structural_tag": given}
    if kind != "json_schema":
        kinds = "text, json_object, json_schema or structural_tag"
        raise RequestError(f"response_format must have the type {kinds}, not {checks.shown(kind)}")
    schema = checks.fields("response_format.json_schema", given.get("json_schema")).get("schema", given.get("schema"))
    if schema in (None, ""):
        raise RequestError("response_format needs a schema, in json_schema.schema")
    return {"json_schema": schema}


class CompletionRequest(OpenAIRequest):
    PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, frontend: Frontend, body: CompletionBody) -> None:
        super().__init__(frontend, body)
        self._offsets: Counter[int] = Counter()
        params = self._params(body.max_tokens, {"max_new_tokens": 16})
        if body.best_of not in (None, 1, params.choices):
            raise RequestError("best_of must equal n: Forerun does not rank choices")
        batched = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        prompts = body.prompt if batched else [body.prompt]
        native.check_answer_count(len(prompts) * params.choices, MAX_ANSWERS)
        scoring = None if body.logprobs is None else Scoring(body.logprobs, 0 if body.echo else None)
        self._echoes: dict[int, str] = {}  # each prompt, until its choice has begun
        for prompt in prompts:
            whole = frontend.encode("prompt", prompt) if isinstance(prompt, str) else prompt
            tokens, first = frontend.fit(whole), len(self.answers)
            self._ask(tokens, params, scoring, frontend.thinking(tokens, new_turn=False))
            if body.echo:
                tokenizer = frontend.need_tokenizer("echo")
                if isinstance(prompt, str) and len(tokens) == len(whole):
                    text = prompt
                else:
                    text = tokenizer.decode(tokens, params.skip_special_tokens)
                self._echoes |= dict.fromkeys(range(first, len(self.answers)), text)

    def _whole_choice(self, piece: Piece) -> Reply:
        choice = self._choice(piece)
        return choice | {"text": self._echoes.pop(piece.answer.index, "") + piece.text}

    def _deltas(self, piece: Piece) -> list[Reply]:
        choice = self._whole_choice(piece)
        return [choice] if choice["text"] or piece.finish or self._reports_tokens(piece) else []

    def _logprobs(self, piece: Piece) -> Reply:
        answer = piece.answer
        echo = self._echoes.get(answer.index)
        prompt, scores = ([], []) if echo is None else (answer.job.prompt, [answer.prompt_scores])
        # The first token of the prompt has no logprob; after an early abort, none of its tokens has one.
        unscored = [None] * (len(prompt) - sum(len(part.own) for part in scores))
        tokens, scores = prompt + piece.tokens, [*scores, piece.scores]
        positions = itertools.chain.from_iterable(zip(part.own, part.top, strict=True) for part in scores)
        top = (
            {self._key(token): logprob for token, logprob in [*row, (sampled, own)]}  # always with the token itself
            for sampled, (own, row) in zip(tokens[len(unscored) :], positions, strict=True)
        )
        return {
            "tokens": LazyList(map(self._tokenizer.token_text, tokens)),
            "token_logprobs": LazyList(itertools.chain(unscored, *(part.own for part in scores))),
            "top_logprobs": LazyList(itertools.chain(unscored, top), answer.logprobs_each),
            "text_offset": LazyList(self._text_offsets(answer, tokens, echo or "")),
        }

    def _text_offsets(self, answer: Answer, tokens: list[int], echo: str) -> Iterator[int]:
        """In characters. All parts of one character have its offset, and a token that the text omits has no length."""
        offset = self._offsets[answer.index]
        for token in tokens:
            data = self._tokenizer.token_bytes(token)
            starts = [byte >> 6 != 0b10 for byte in data]  # UTF-8 marks the bytes that continue a character
            yield offset if starts[:1] != [False] else max(offset - 1, 0)
            if token not in self._tokenizer.special_ids:
                offset += sum(starts)
            elif offset < len(echo):
                offset += sum(starts) * echo.startswith(data.decode(), offset)
            elif not answer.params.skip_special_tokens:
                offset += sum(starts)
        self._offsets[answer.index] = offset

    def _key(self, token: int) -> str:
        """Parts of characters are spelled out, as OpenAI does, or they would all be one key."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
