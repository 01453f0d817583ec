"""Request bodies. These check types, as leniently as SGLang does; `forerun.api` checks the values."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from forerun.api import grammars
from forerun.api.params import HIGHEST_SEED, LOWEST_SEED, MAX_ALTERNATIVES, MAX_CHOICES, MAX_COUNT

MAX_ANSWERS = 1024
MAX_FIELDS = 1024  # of one validated object, for each of which pydantic may build an error

# Fields that the engine knows by another name have their range here, so that an error names what the client sent.
Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Seed = Annotated[int, Field(ge=LOWEST_SEED, le=HIGHEST_SEED)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]

# However short, what is in these may take long to compile.
_COMPILED = (*grammars.FIELDS, "stop_regex", "response_format", "tools", "output_config", "output_format")


class Body(BaseModel):
    # Extra fields are kept so that those which ask for a missing feature can be refused.
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _check_field_count(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
            raise ValueError(f"the object has {len(fields)} fields, and the limit is {MAX_FIELDS}")
        return fields

    def unknown(self) -> dict[str, Any]:
        return self.model_extra or {}

    def count_grammars(self) -> int:
        return 0

    def count_sequences(self) -> int:
        """An estimate from unchecked values, for scheduling the request's preparation."""
        return 1


class GenerateBody(Body):
    text: str | list[Any] | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] | list[Any] | None = None
    stream: bool | None = None
    rid: str | list[Any] | None = None
    cache_salt: str | list[Any] | None = None
    priority: int | list[Any] | None = None
    return_logprob: bool | list[Any] | None = None
    top_logprobs_num: int | list[Any] | None = None
    logprob_start_len: int | list[Any] | None = None
    token_ids_logprob: list[Any] | None = None
    return_text_in_logprobs: bool | None = None
    require_reasoning: bool | None = None

    def count_grammars(self) -> int:
        return sum(map(_has_grammar, self._list_sampling_params()))

    def count_sequences(self) -> int:
        counts = [_count_choices(params.get("n")) for params in self._list_sampling_params()]
        return _count_prompts(self.text or self.input_ids) * max(counts, default=1)

    def _list_sampling_params(self) -> list[dict[str, Any]]:
        each = self.sampling_params if isinstance(self.sampling_params, list) else [self.sampling_params]
        return [params for params in each[:MAX_ANSWERS] if isinstance(params, dict)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(Body):
    """Those that OpenAI's routes and the engine call by the same name."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | None = None
    stop_regex: str | list[Any] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    speculative: bool | None = None


class OpenAIBody(SamplingFields):
    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    seed: Seed | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    rid: str | None = None
    cache_salt: str | None = None
    priority: int | None = None
    return_token_ids: bool | None = None
    return_token_sources: bool | None = None
    return_spec_tokens_details: bool | None = None

    def count_grammars(self) -> int:
        return _has_grammar(vars(self))

    def count_sequences(self) -> int:
        return _count_prompts(vars(self).get("prompt")) * _count_choices(self.n)


class CompletionBody(OpenAIBody):
    prompt: str | list[Any]
    logprobs: Alternatives | None = None
    best_of: int | None = None
    echo: bool | None = None


class ChatBody(OpenAIBody):
    messages: list[Any]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    input_ids: list[Any] | None = None
    return_prompt_token_ids: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    return_meta_info: bool | None = None


class CountTokensBody(Body):
    """Anthropic's."""

    model: str | None = None
    messages: list[Any]
    system: str | list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None


class MessagesBody(CountTokensBody):
    max_tokens: Count | None = None
    stop_sequences: list[Any] | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_format: dict[str, Any] | None = None
    seed: Seed | None = None
    cache_salt: str | None = None
    priority: int | None = None

    def count_grammars(self) -> int:
        return _has_grammar(vars(self))


class TokenizeBody(Body):
    prompt: str | list[Any] | None = None
    add_special_tokens: bool | None = None
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def count_sequences(self) -> int:
        return _count_prompts(self.prompt)


class DetokenizeBody(Body):
    tokens: list[Any]
    skip_special_tokens: bool | None = None

    def count_sequences(self) -> int:
        return _count_prompts(self.tokens)


class AbortBody(Body):
    rid: str | None = None
    abort_all: bool | None = None


class WeightsBody(Body):
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool | None = None


def _has_grammar(fields: dict[str, Any]) -> bool:
    return any(value not in ("", []) for value in map(fields.get, _COMPILED) if value is not None)


def _count_prompts(prompt: Any) -> int:
    return len(prompt) if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else 1


def _count_choices(n: Any) -> int:
    return n if isinstance(n, int) and 1 <= n <= MAX_CHOICES else 1
