"""A request's sampling parameters, under SGLang's names: their defaults, ranges and limits."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forerun.api import checks, grammars
from forerun.api.stop_patterns import StopPatterns, read_patterns
from forerun.config.given import suggest
from forerun.engine.messages import Sampling
from forerun.errors import RequestError

MAX_CHOICES = 128
MAX_ALTERNATIVES = 32  # of logprobs at a position: as many as the sampler reports
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_COUNT = 2**63 - 1
SEEDS = 2**63
LOWEST_SEED = -(2**63)
HIGHEST_SEED = 2**64 - 1

# Below these, only the best token has a chance.
GREEDY_TEMPERATURE = 1e-6
GREEDY_TOP_P = 1e-9

DEFAULTS: dict[str, Any] = {
    "max_new_tokens": 128,
    "min_new_tokens": 0,
    "n": 1,
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "sampling_seed": None,
    "stop": (),
    "stop_token_ids": (),
    "stop_regex": (),
    **dict.fromkeys(grammars.FIELDS),
    "ignore_eos": False,
    "no_stop_trim": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,  # Only slow tokenizers ever read it.
    "stream_interval": 1,
    "speculative": True,
}

UNSUPPORTED = {"custom_params": "custom logit processors"}


@dataclass(frozen=True)
class Params:
    sampling: Sampling  # with a seed of 0: each choice gets its own
    seed: int | None
    choices: int
    max_new_tokens: int
    stops: list[str]
    stop_tokens: list[int]
    stop_patterns: StopPatterns | None
    grammar: grammars.Grammar | None
    ignore_eos: bool
    keep_stop: bool
    skip_special_tokens: bool
    stream_interval: int
    speculate: bool
    markers: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find


def read_params(
    given: Any, defaults: dict[str, Any], vocab_size: int, get_grammar_context: Callable[[], grammars.GrammarContext]
) -> Params:
    """Check what a request gave. What it left out comes from `defaults`, and then from DEFAULTS."""
    values = checks.fields("sampling_params", given)
    checks.refuse_unsupported(values, UNSUPPORTED)
    for name in values:
        if name not in DEFAULTS and name not in UNSUPPORTED:
            raise RequestError(f"{checks.shown(name)} is not a sampling parameter{_suggestion(name)}")
    if given and given.get("max_new_tokens", 0) is None:
        values["max_new_tokens"] = MAX_COUNT  # Here null means as many as fit.
    values = DEFAULTS | defaults | values

    most = checks.integer("max_new_tokens", values["max_new_tokens"], 0, MAX_COUNT)
    seed = values["sampling_seed"]
    stops = [values["stop"]] if isinstance(values["stop"], str) else checks.items("stop", values["stop"], MAX_STOPS)
    stop_tokens = checks.items("stop_token_ids", values["stop_token_ids"], MAX_STOP_TOKENS)
    checks.switch("spaces_between_special_tokens", values["spaces_between_special_tokens"])
    return Params(
        sampling=_sampling(values, most, vocab_size),
        seed=None if seed is None else checks.integer("sampling_seed", seed, LOWEST_SEED, HIGHEST_SEED) % SEEDS,
        choices=checks.integer("n", values["n"], 1, MAX_CHOICES),
        max_new_tokens=most,
        stops=[stop for stop in stops if checks.text("stop", stop, MAX_STOP_LENGTH)],
        stop_tokens=checks.token_ids("stop_token_ids", stop_tokens, vocab_size),
        stop_patterns=read_patterns(values["stop_regex"]),
        grammar=grammars.read_grammar(values, get_grammar_context),
        ignore_eos=checks.switch("ignore_eos", values["ignore_eos"]),
        keep_stop=checks.switch("no_stop_trim", values["no_stop_trim"]),
        skip_special_tokens=checks.switch("skip_special_tokens", values["skip_special_tokens"]),
        stream_interval=checks.integer("stream_interval", values["stream_interval"], 1, MAX_COUNT),
        speculate=checks.switch("speculative", values["speculative"]),
    )


def choice_seed(seed: int, choice: int) -> int:
    """Hashed, so that requests with neighbouring seeds share no choices."""
    if choice == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}/{choice}".encode()).digest()) % SEEDS


def _suggestion(name: Any) -> str:
    renamed = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
    return suggest(renamed.get(name) or str(name), DEFAULTS)


def _sampling(values: dict[str, Any], max_new_tokens: int, vocab_size: int) -> Sampling:
    temperature = checks.number("temperature", values["temperature"], 0, 1e6)
    top_k = checks.integer("top_k", values["top_k"], -1, MAX_COUNT)
    top_p = checks.number("top_p", values["top_p"], 0, 1)
    min_p = checks.number("min_p", values["min_p"], 0, 1)
    if top_p == 0:
        raise RequestError("top_p must be above 0; for greedy decoding, set temperature to 0")
    if temperature < GREEDY_TEMPERATURE or top_k == 1:
        temperature, top_k, top_p, min_p = 0.0, 0, 1.0, 0.0
    elif top_p < GREEDY_TOP_P:  # The temperature still applies to the output logprobs.
        top_k, top_p, min_p = 1, 1.0, 0.0
    return Sampling(
        seed=0,
        temperature=temperature,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=top_p,
        min_p=min_p,
        frequency_penalty=checks.number("frequency_penalty", values["frequency_penalty"], -2, 2),
        presence_penalty=checks.number("presence_penalty", values["presence_penalty"], -2, 2),
        repetition_penalty=checks.number("repetition_penalty", values["repetition_penalty"], 0.001, 2),
        logit_bias=_logit_bias(values["logit_bias"], vocab_size),
        min_new_tokens=checks.integer("min_new_tokens", values["min_new_tokens"], 0, max_new_tokens),
    )


def _logit_bias(given: Any, vocab_size: int) -> list[tuple[int, float]]:
    biases: dict[int, float] = {}
    for key, bias in checks.fields("logit_bias", given).items():
        # JSON's keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = checks.integer("each key of logit_bias", token, 0, vocab_size - 1)
        if token in biases:
            raise RequestError(f"logit_bias names token {token} twice")
        biases[token] = checks.number("each value of logit_bias", bias, -100, 100)
    return list(biases.items())
