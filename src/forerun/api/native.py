"""Requests and replies in SGLang's own format, which `Engine.generate` and /generate share."""

import uuid
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

from forerun.api import checks
from forerun.api.answer import Answer, Piece
from forerun.api.frontend import MAX_LABEL_LENGTH, Frontend, Scoring
from forerun.api.lazy import LazyList, materialize_fields
from forerun.api.logprobs import Scores
from forerun.api.params import MAX_ALTERNATIVES, MAX_COUNT
from forerun.api.stop_patterns import PatternBatch
from forerun.errors import RequestError

# Each of these is one value for all prompts, or a list with a value for each.
PER_PROMPT = (
    "sampling_params",
    "rid",
    "cache_salt",
    "priority",
    "return_logprob",
    "top_logprobs_num",
    "logprob_start_len",
    "token_ids_logprob",
)

UNSUPPORTED = {
    "input_embeds": "embeddings as input",
    "image_data": "images",
    "audio_data": "audio",
    "video_data": "video",
    "return_hidden_states": "returning hidden states",
    "lora_path": "LoRA adapters",
    "custom_logit_processor": "custom logit processors",
    "extra_key": "it; cache_salt partitions the cache",
}

Reply = dict[str, Any]


class NativeRequest:
    """Checks a request and makes its answers; then turns their pieces into replies."""

    def __init__(
        self, frontend: Frontend, given: Mapping[str, Any], *, chat: bool = False, most_answers: int = MAX_COUNT
    ) -> None:
        """`chat` tells that the prompt came from the chat template."""
        checks.refuse_unsupported(given, UNSUPPORTED)
        self._frontend = frontend
        defaults = frontend.chat_defaults if chat else {}
        new_turn = chat or _switch(given, "require_reasoning")
        self.streaming = _switch(given, "stream")
        self._token_text = _switch(given, "return_text_in_logprobs")
        if self._token_text:
            frontend.need_tokenizer("return_text_in_logprobs")
        self._totals: dict[int, Reply] = {}  # what each running answer's stream has said so far
        self._starts: dict[int, int] = {}  # logprob_start_len, of answers that have not reported the prompt's yet

        text, input_ids = given.get("text"), given.get("input_ids")
        if (text is None) == (input_ids is None):
            raise RequestError("Give the prompt either as text or as input_ids")
        prompts, batched = _prompts(text, input_ids)
        check_answer_count(len(prompts), most_answers)
        shared = given.get("sampling_params")
        common = None if isinstance(shared, list) else frontend.params(shared, defaults)
        self.answers: list[Answer] = []
        pattern_batch = PatternBatch(most_answers)
        for prompt, own in zip(prompts, _spread(given, len(prompts), batched), strict=True):
            params = common or frontend.params(own["sampling_params"], defaults)
            if common is None:
                pattern_batch.add_patterns(params.stop_patterns)
            check_answer_count(len(self.answers) + params.choices, most_answers)
            tokens = frontend.fit(prompt if text is None else frontend.encode("the prompt", prompt))
            scoring = _scoring(own, len(tokens), frontend.ready.vocab_size)
            answers = frontend.answers(
                tokens,
                params,
                name=own["rid"],
                scoring=scoring,
                cache_salt=own["cache_salt"],
                priority=own["priority"],
                thinking=frontend.thinking(tokens, new_turn),
                first_index=len(self.answers),
            )
            self.answers += answers
            if scoring and scoring.after is not None:
                self._starts |= {answer.index: scoring.after for answer in answers}
        self._many = batched or len(self.answers) > 1

    def whole(self, pieces: list[Piece]) -> Reply | list[Reply]:
        replies = [self._reply(piece, materialize_fields(self._output(piece))) for piece in pieces]
        return replies if self._many else replies[0]

    def events(self, piece: Piece) -> list[Reply]:
        cumulative = not self._frontend.settings["incremental_streaming_output"]
        reply = self._reply(piece, self._build_event_output(piece, cumulative))
        return [reply | {"index": piece.answer.index} if self._many else reply]

    def _build_event_output(self, piece: Piece, cumulative: bool) -> Reply:
        index = piece.answer.index
        output = materialize_fields(self._output(piece))
        if cumulative:
            if before := self._totals.pop(index, None):
                output = {name: before[name] + new for name, new in output.items()}
            if piece.finish is None:
                # A copy, since the caller may change what it is given.
                self._totals[index] = {name: value[:] for name, value in output.items()}
        return output

    def _output(self, piece: Piece) -> Reply:
        """The fields that grow."""
        output: Reply = {"text": piece.text, "output_ids": piece.tokens}
        answer = piece.answer
        if answer.job.top_logprobs is None:
            return output
        output |= self._logprobs("output", answer, piece.tokens, piece.scores)
        prompt = answer.job.prompt[self._starts.pop(answer.index, MAX_COUNT) :]
        scored = self._logprobs("input", answer, prompt[1:], answer.prompt_scores)
        if prompt:  # As in SGLang, the first has none, wherever it is.
            for name, entries in scored.items():
                first = self._entry(prompt[0], None) if name == "input_token_logprobs" else None
                entries.items = chain([first], entries.items)
        return output | scored

    def _logprobs(self, side: str, answer: Answer, tokens: list[int], scores: Scores) -> dict[str, LazyList]:
        def format_rows(rows: Iterable[list[tuple[int, float]]], row_length: int) -> LazyList:
            return LazyList(([self._entry(*pair) for pair in row] for row in islice(rows, len(tokens))), row_length)

        fields = {f"{side}_token_logprobs": LazyList(map(self._entry, tokens, scores.own))}
        if answer.job.top_logprobs:
            fields[f"{side}_top_logprobs"] = format_rows(scores.top, answer.job.top_logprobs)
        if watched := answer.job.watched_tokens:
            fields[f"{side}_token_ids_logprobs"] = format_rows(scores.iter_watched(watched), len(watched))
        return fields

    def _entry(self, token: int, logprob: float | None) -> list[Any]:
        tokenizer = self._frontend.tokenizer
        return [logprob, token, tokenizer.token_text(token) if tokenizer and self._token_text else None]

    def _reply(self, piece: Piece, output: Reply) -> Reply:
        logprobs = dict(output)
        text, tokens = logprobs.pop("text"), logprobs.pop("output_ids")
        if logprobs:
            logprobs["output_token_logprobs_length"] = piece.completion_tokens
        return {"text": text, "output_ids": tokens, "meta_info": meta_info(self._frontend, piece) | logprobs}


def meta_info(frontend: Frontend, piece: Piece) -> dict[str, Any]:
    answer = piece.answer
    info: dict[str, Any] = {
        "id": answer.name,
        "finish_reason": piece.finish,
        "prompt_tokens": len(answer.job.prompt),
        "completion_tokens": piece.completion_tokens,
        "cached_tokens": answer.cached_tokens,
        "num_retractions": answer.preemptions,
        "weight_version": answer.weight_version,
        **frontend.notice,
    }
    if piece.finish is not None:
        info |= {"e2e_latency": answer.seconds, "sampling_seed": answer.job.sampling.seed}
        info |= speculation_info(frontend, answer)
    return info


def speculation_info(frontend: Frontend, answer: Answer) -> dict[str, Any]:
    """For a finished answer. Empty if nothing could have guessed for it."""
    speculated = answer.job.speculate and frontend.settings["speculative_drafters"]
    return answer.acceptance.report(answer.completion_tokens) if speculated else {}


def check_answer_count(count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"One request may ask for at most {most} answers, counting n for each prompt")


def _switch(given: Mapping[str, Any], name: str) -> bool:
    return given.get(name) is not None and checks.switch(name, given[name])


def _prompts(text: Any, input_ids: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    given = input_ids if text is None else text
    if not isinstance(given, list | tuple):
        return [given], False
    if not given:
        raise RequestError("The prompt is empty")
    batched = text is not None or isinstance(given[0], list | tuple)
    return (list(given) if batched else [given]), batched


def _spread(given: Mapping[str, Any], count: int, batched: bool) -> list[dict[str, Any]]:
    columns = []
    for name in PER_PROMPT:
        value = given.get(name)
        if name == "token_ids_logprob" and not (value and isinstance(value, list) and _each_its_own(value)):
            columns.append([value] * count)
        elif isinstance(value, list):
            if len(value) != count:
                raise RequestError(f"{name} has {len(value)} entries, but the number of prompts is {count}")
            columns.append(value)
        else:
            columns.append([value] * count)
    rows = [dict(zip(PER_PROMPT, row, strict=True)) for row in zip(*columns, strict=True)]
    for at, row in enumerate(rows):
        row["rid"] = uuid.uuid4().hex if row["rid"] is None else checks.text("rid", row["rid"], MAX_LABEL_LENGTH)
        if batched and isinstance(given.get("rid"), str):
            row["rid"] += f"_{at}"
    return rows


def _each_its_own(value: list[Any]) -> bool:
    return value[0] is None or isinstance(value[0], list)


def _scoring(own: dict[str, Any], prompt_length: int, vocab_size: int) -> Scoring | None:
    values = {"top_logprobs_num": 0, "token_ids_logprob": (), "logprob_start_len": -1} | checks.fields("", own)
    count = checks.integer("top_logprobs_num", values["top_logprobs_num"], 0, MAX_ALTERNATIVES)
    watched = checks.items("token_ids_logprob", values["token_ids_logprob"], MAX_ALTERNATIVES)
    if not _switch(own, "return_logprob"):
        if count or watched:
            raise RequestError(f"{'top_logprobs_num' if count else 'token_ids_logprob'} needs return_logprob")
        return None
    start = checks.integer("logprob_start_len", values["logprob_start_len"], -1, prompt_length)
    token_ids = checks.token_ids("token_ids_logprob", watched, vocab_size)
    return Scoring(count, None if start < 0 else start, token_ids, original=False)
