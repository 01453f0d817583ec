"""What Engine and the server share: a running core, its tokenizer, and the way from a request to its jobs."""

import itertools
import random
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forerun import __version__
from forerun.api import checks
from forerun.api.answer import Answer
from forerun.api.chat import ChatTemplate
from forerun.api.chunked_encoding import TokenLimit
from forerun.api.dispatcher import Dispatcher
from forerun.api.grammars import GrammarContext
from forerun.api.hosts import Host
from forerun.api.params import MAX_COUNT, SEEDS, Params, choice_seed, read_params
from forerun.api.pump import Weights
from forerun.api.reasoning import Thinking
from forerun.api.tokenizer import Tokenizer
from forerun.api.tools import Offer
from forerun.api.truncation import encode_recent_turns
from forerun.engine.messages import Job
from forerun.errors import LaunchError, RequestError
from forerun.grammar.sandbox import Sandbox

MAX_LABEL_LENGTH = 1024  # of a request's id or cache salt

# Text longer than both of these is refused without being tokenised.
MAX_CHARACTERS = 2**20
MAX_CHARACTERS_PER_TOKEN = 16


_TAIL_TOKENS = 16  # enough to spell a reasoning marker and the whitespace after it


@dataclass(frozen=True)
class Scoring:
    """Which logprobs a request wants, beyond that of each token of its answer."""

    alternatives: int = 0
    after: int | None = None  # the prompt's tokens after this position get them too
    watched: list[int] = field(default_factory=list)
    original: bool = True  # see `Job.original_logprobs`


class Frontend:
    def __init__(self, host: Host) -> None:
        """Blocks until the core is ready."""
        self.dispatcher = Dispatcher(host)
        self.ready = self.dispatcher.ready
        self.settings = settings = self.ready.settings
        self._longest = max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * self.ready.context_length)
        self._prompt_limit = TokenLimit(self.ready.context_length - 1)
        self._counting_limit = replace(self._prompt_limit, stop_early=False)
        self._job_ids = itertools.count()
        self._seeds = random.Random(settings["random_seed"])
        self._model_path: str = settings["model_path"]
        self.tokenizer: Tokenizer | None = None
        self._sandbox = Sandbox()
        try:
            if self.ready.tokenizer_folder is not None:
                self.tokenizer = Tokenizer.load(self.ready.tokenizer_folder, settings["trust_remote_code"])
                self.template = ChatTemplate(self.tokenizer, settings, self._longest)
            self._preferred: dict[str, Any] = {"stream_interval": settings["stream_interval"]}
            self._prefer(settings["preferred_sampling_params"])
        except BaseException:
            self.close()
            raise

        self.chat_defaults: dict[str, Any] = {"max_new_tokens": MAX_COUNT}
        if settings["sampling_defaults"] == "model":
            self.chat_defaults |= self.ready.sampling_defaults
            self.chat_defaults["top_k"] = int(self.chat_defaults.get("top_k", -1))
        self.notice: dict[str, str] = {}  # goes into every reply
        if (length := settings["speculative_simulate_acc_len"]) is not None:
            self.notice["simulated"] = f"Acceptance is simulated at {length:g} tokens a step, so the output is false"

    def close(self) -> None:
        self.dispatcher.close()
        self._sandbox.close()

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{what} needs a tokenizer, and this engine takes and returns only token ids")
        return self.tokenizer

    def encode(self, name: str, text: Any) -> list[int]:
        """Encode a prompt for `fit`. Text far beyond the context is encoded only in part."""
        tokenizer = self.need_tokenizer("A text prompt")
        token_ids = tokenizer.encode(checks.text(name, text, self._longest), limit=self._prompt_limit)
        self._check_prompt_length(len(token_ids), is_lower_bound=True)
        return token_ids

    def encode_chat(
        self,
        messages: Any,
        variables: Any = None,
        continuing: bool = False,
        offer: Offer | None = None,
        max_new_tokens: int = MAX_COUNT,
    ) -> list[int]:
        """Encode a chat that fits the context. Truncation leaves room for `max_new_tokens`."""
        self.need_tokenizer("Chat")
        conversation = self.template.parse_messages(messages)
        encode = partial(
            self.template.encode_conversation,
            variables=variables,
            continuing=continuing,
            offered=_list_visible_tools(offer),
            limit=self._prompt_limit,
        )
        token_ids = encode(conversation)
        self._check_prompt_length(len(token_ids), is_lower_bound=True)
        if len(token_ids) < self.ready.context_length:
            return token_ids
        return encode_recent_turns(conversation, encode, self.ready.context_length, max_new_tokens)

    def tokenize_text(self, name: str, text: Any, add_special_tokens: bool) -> list[int]:
        """Encode all of `text`, even beyond the context."""
        tokenizer = self.need_tokenizer("A text prompt")
        return tokenizer.encode(checks.text(name, text, self._longest), add_special_tokens, self._counting_limit)

    def tokenize_chat(
        self, messages: Any, variables: Any = None, continuing: bool = False, offer: Offer | None = None
    ) -> list[int]:
        """Encode all of `messages`, even beyond the context."""
        self.need_tokenizer("Chat")
        return self.template.encode(messages, variables, continuing, _list_visible_tools(offer), self._counting_limit)

    def fit(self, prompt: Any) -> list[int]:
        """Check a prompt's token ids."""
        if not isinstance(prompt, list | tuple):
            raise RequestError(f"input_ids must be a list of token ids, not {checks.shown(prompt)}")
        if not prompt:
            raise RequestError("The prompt is empty")
        self._check_prompt_length(len(prompt))
        token_ids = list(prompt[: self.ready.context_length - 1])
        return checks.token_ids("the prompt's token ids", token_ids, self.ready.vocab_size)

    def params(self, given: Any, defaults: dict[str, Any]) -> Params:
        params = read_params(given, defaults | self._preferred, self.ready.vocab_size, self.get_grammar_context)
        if params.stops or params.stop_patterns:
            self.need_tokenizer("A stop string")
        return params

    def thinking(self, prompt: list[int], new_turn: bool) -> Thinking:
        """Where a checked prompt leaves the model."""
        if self.tokenizer is None or self.template.reasoning is None:
            return Thinking.OVER
        return self.template.reasoning.after(self.tokenizer.decode(prompt[-_TAIL_TOKENS:]), new_turn)

    def answers(
        self,
        prompt: list[int],
        params: Params,
        *,
        name: str,
        scoring: Scoring | None,
        cache_salt: Any,
        priority: Any,
        thinking: Thinking,
        first_index: int = 0,
    ) -> list[Answer]:
        """One for each choice, ready to submit. `prompt` has been through `fit`."""
        most = min(params.max_new_tokens, self.ready.context_length - len(prompt))
        scored_from = None
        if scoring and scoring.after is not None and scoring.after + 1 < len(prompt):
            scored_from = scoring.after + 1
        salt = None if cache_salt is None else checks.text("cache_salt", cache_salt, MAX_LABEL_LENGTH) or None
        create_job = partial(
            Job,
            prompt=prompt,
            max_new_tokens=most or int(scored_from is not None),
            end_tokens=self._end_tokens(params),
            top_logprobs=scoring.alternatives if scoring else None,
            cache_salt=salt,
            speculate=params.speculate,
            grammar=self._grammar(params, thinking),
            scored_from=scored_from,
            watched_tokens=scoring.watched if scoring else [],
            original_logprobs=scoring is None or scoring.original or self.settings["return_original_logprob"],
            priority=self._parse_priority(priority),
        )
        seed, min_new_tokens = self._seed(params), min(params.sampling.min_new_tokens, most)
        answers = []
        for choice in range(params.choices):
            sampling = replace(params.sampling, seed=choice_seed(seed, choice), min_new_tokens=min_new_tokens)
            job = create_job(id=next(self._job_ids), sampling=sampling)
            label = name if params.choices == 1 else f"{name}_{choice}"
            answers.append(Answer(job, first_index + choice, label, params, self.tokenizer))
        return answers

    def trial(self) -> list[Answer]:
        """The least work that runs the model. It draws no seed, so it changes no other answer."""
        params = read_params({"max_new_tokens": 1}, {}, self.ready.vocab_size, self.get_grammar_context)
        return [Answer(Job(next(self._job_ids), [0], 1, params.sampling), 0, "health", params, None)]

    def update_weights(self, source: Weights, weight_version: Any) -> Future[None]:
        if weight_version is not None:
            checks.text("weight_version", weight_version, MAX_LABEL_LENGTH)
        done = self.dispatcher.update_weights(source, weight_version)

        def note_path(done: Future[None]) -> None:
            if isinstance(source, str) and not done.exception():
                self._model_path = source

        done.add_done_callback(note_path)
        return done

    def server_info(self, stats: dict[str, Any]) -> dict[str, Any]:
        running = {"effective_max_running_requests_per_dp": self.settings["max_running_requests"]}
        return {"tp_size": 1, "dp_size": 1, **self.settings, **self._current()} | {
            "status": "ready",
            "version": __version__,
            "max_total_num_tokens": self.ready.pool_tokens,
            "max_req_input_len": self.ready.context_length - 1,
            "weight_bytes": self.ready.weight_bytes,
            "internal_states": [stats | running],
            **self.notice,
        }

    def model_info(self) -> dict[str, Any]:
        names = ("served_model_name", "tokenizer_path", "load_format", "preferred_sampling_params")
        return {name: self.settings[name] for name in names} | {
            **self._current(),
            "is_generation": True,
            "has_image_understanding": False,
            "has_audio_understanding": False,
            "model_type": self.ready.model_type,
            "architectures": self.ready.architectures,
        }

    def _current(self) -> dict[str, Any]:
        """Settings that are decided here, or that change after the launch."""
        return {
            "model_path": self._model_path,
            "weight_version": self.dispatcher.weight_version,
            "tool_call_parser": self.tokenizer and self.template.tool_call_parser,
            "reasoning_parser": self.tokenizer and self.template.reasoning_parser,
        }

    def _check_prompt_length(self, token_count: int, is_lower_bound: bool = False) -> None:
        context_length = self.ready.context_length
        if token_count >= context_length and not self.settings["allow_auto_truncate"]:
            raise RequestError(
                f"The prompt has {'at least ' if is_lower_bound else ''}{token_count} tokens, but the context length "
                f"is {context_length} tokens, for the prompt and its answer together"
            )

    def _prefer(self, preferred: dict[str, Any]) -> None:
        try:
            self.params(preferred, {})
        except RequestError as error:
            raise LaunchError(f"--preferred-sampling-params: {error}") from None
        self._preferred |= checks.fields("sampling_params", preferred)

    def get_grammar_context(self) -> GrammarContext:
        return GrammarContext(self.need_tokenizer("A grammar").speller, self._sandbox)

    def _grammar(self, params: Params, thinking: Thinking) -> str | None:
        if params.grammar is None:
            return None
        if params.sampling.min_new_tokens:
            raise RequestError(f"min_new_tokens cannot go with {params.grammar.field}, which decides where to end")
        context, reasoning = self.get_grammar_context(), self.template.reasoning
        return params.grammar.serialised(reasoning.preamble(thinking, context.speller) if reasoning else "", context)

    def _end_tokens(self, params: Params) -> list[int]:
        ends = set(params.stop_tokens)
        if not params.ignore_eos:
            ends.update(self.ready.end_tokens)
            if self.tokenizer and self.tokenizer.end_token is not None:
                ends.add(self.tokenizer.end_token)
        if self.tokenizer and params.skip_special_tokens:
            # A skipped token never reaches the text, so a stop string that spells one is matched by id.
            special = self.tokenizer.special_tokens
            ends.update(special[stop] for stop in params.stops if stop in special)
        known = sorted(token for token in ends if token < self.ready.vocab_size)
        if params.sampling.min_new_tokens and len(known) == self.ready.vocab_size:
            raise RequestError("min_new_tokens cannot be met, since every token is a stop token")
        return known

    def _parse_priority(self, priority: Any) -> int:
        """Convert a request's `priority` to the scheduler's convention, in which higher values run first."""
        value = 0 if priority is None else checks.integer("priority", priority, -MAX_COUNT, MAX_COUNT)
        return -value if self.settings["schedule_low_priority_values_first"] else value

    def _seed(self, params: Params) -> int:
        if params.seed is not None:
            return params.seed
        fixed = self.settings["default_sampling_seed"]
        return self._seeds.randrange(SEEDS) if fixed is None else fixed % SEEDS


def _list_visible_tools(offer: Offer | None) -> list[Any] | None:
    # A model that is shown tools will call them, whatever the request says.
    return [tool.given for tool in offer.tools.values()] if offer and offer.choice != "none" else None
