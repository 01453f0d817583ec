"""Request fields that would change the output, but that a route does not implement. They are refused, not ignored.

The names come from the APIs of OpenAI, Anthropic, vLLM, SGLang, llama.cpp and TGI. A field that only tunes one of
these (`mirostat_tau`), or that leaves the output unchanged (`user`, `cache_prompt`), is not listed.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.api import checks, native
from forerun.api import params as sampling
from forerun.errors import RequestError
from forerun.server.bodies import Body, ChatBody, CompletionBody, GenerateBody, MessagesBody

_EMPTY: tuple[Any, ...] = (False, "", [], {})  # False also equals 0


@dataclass(frozen=True)
class _Rule:
    reason: str
    neutral_values: tuple[Any, ...]  # These, and null, request nothing.


def _define_rules(names: str, feature: str, neutral_values: tuple[Any, ...] = _EMPTY) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), _Rule(f"Forerun does not support {feature}", neutral_values))


# These change the prompt, so the routes that only tokenise refuse them too.
_PROMPT_RULES = {
    **_define_rules("chat_template", "a template in a request; start the server with --chat-template"),
    **_define_rules("documents", "documents; put their text in a message"),
    **_define_rules("tool_prompt guideline task", "it; put instructions in a message"),
    **_define_rules("truncate_prompt_tokens truncate", "it; see --allow-auto-truncate"),
    **_define_rules("functions", "it; send tools"),
    **_define_rules("function_call", "it; send tool_choice", ("none", "auto")),
    **_define_rules("mcp_servers container", "tools that run on the server"),
    **_define_rules("session_params thread previous_response_id", "conversations stored on the server"),
    **_define_rules("add_generation_prompt", "it; continue_final_message continues the last message", (True,)),
    **_define_rules("continue_final_message", "it on this route"),
    **_define_rules("chat_template_kwargs reasoning_effort", "it on this route"),
    **_define_rules("enable_thinking", "it; on the chat route, send it in chat_template_kwargs", ()),
    **_define_rules("reasoning thinking", "it; on the chat route, send reasoning_effort", ({},)),
    **_define_rules("system system_prompt", "it on this route; send a system message"),
    **_define_rules("context_management", "editing the conversation on the server"),
}

_SAMPLER = "this sampler; it has top_k, top_p and min_p"
_RULES = {
    **_PROMPT_RULES,
    **{
        name: _Rule(f"Forerun does not support {feature}", _EMPTY)
        for name, feature in (native.UNSUPPORTED | sampling.UNSUPPORTED).items()
    },
    # Constraints
    **_define_rules("bad_words bad_words_ids allowed_token_ids", "it; logit_bias bans or favours single tokens"),
    **_define_rules(
        "guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern structured_outputs grammar",
        "it; send response_format, regex or ebnf",
        ("", [], {}),
    ),
    **_define_rules("logits_processors vllm_xargs", "custom logit processors"),
    **_define_rules("no_repeat_ngram_size repetition_detection dry_multiplier", "it; send repetition_penalty"),
    **_define_rules("n_indent t_max_predict_ms", "this stop condition", (0, -1)),
    **_define_rules(
        "thinking_token_budget max_thinking_tokens thinking_budget thinking_budget_tokens reasoning_budget "
        "reasoning_budget_tokens",
        "a budget for reasoning",
        (-1,),
    ),
    # Sampling
    **_define_rules("use_beam_search early_stopping", "beam search"),
    **_define_rules("length_penalty num_beams beam_width", "beam search", (1,)),
    **_define_rules("best_of", "ranking choices", (1,)),
    **_define_rules("typical_p typ_p tfs_z", _SAMPLER, (1,)),
    **_define_rules("top_n_sigma adaptive_target", _SAMPLER, (0, -1)),
    **_define_rules("mirostat mirostat_mode xtc_probability dynatemp_range top_a", _SAMPLER),
    **_define_rules("min_keep", _SAMPLER, (0, 1)),
    **_define_rules("samplers", "choosing the order of samplers"),
    **_define_rules("do_sample", "it; for greedy decoding, set temperature to 0", (True,)),
    **_define_rules("repeat_penalty", "it; send repetition_penalty", (1,)),
    **_define_rules("repeat_last_n", "a window for penalties", (-1,)),
    **_define_rules("watermark watermarking", "watermarks"),
    # Other names for fields that Forerun has
    **_define_rules(
        "max_tokens max_completion_tokens max_output_tokens max_tokens_to_sample n_predict",
        "it on this route; send max_tokens, or on /generate sampling_params.max_new_tokens",
        (-1,),
    ),
    **_define_rules("min_tokens", "it on this route; /generate has sampling_params.min_new_tokens"),
    **_define_rules("seed", "it on this route; send sampling_params.sampling_seed", ()),
    **_define_rules("n_cmpl", "it; send n", (1,)),
    **_define_rules("stop_sequences", "it on this route; send stop"),
    **_define_rules("include_stop_str_in_output", "it; send no_stop_trim"),
    **_define_rules("sampling_params parameters", "it on this route; see its fields in /openapi.json"),
    **_define_rules("input_ids", "it on this route; the prompt may be token ids"),
    **_define_rules("tools output_config output_format", "it on this route"),
    **_define_rules("tool_choice", "it on this route", ("none", "auto")),
    **_define_rules("response_format", "it on this route", ({}, {"type": "text"})),
    # Models and inputs
    **_define_rules("lora lora_id lora_request adapter_id", "LoRA adapters"),
    **_define_rules("prompt_embeds positional_embed_overrides", "embeddings as input"),
    **_define_rules("suffix input_prefix input_suffix", "filling in the middle"),
    **_define_rules("audio", "audio"),
    **_define_rules("modalities", "output other than text", ([], ["text"])),
    **_define_rules("moderation", "moderation"),
    **_define_rules("web_search_options", "searching the web", ()),
    **_define_rules("verbosity", "it; put instructions in a message", ("medium",)),
    **_define_rules("compaction", "summarising the conversation on the server"),
    **_define_rules("resumption", "resumption tokens", ({"type": "disabled"},)),
    # The form of the response
    **_define_rules("prompt_logprobs", "it; echo on /v1/completions gives the prompt's logprobs", ()),
    **_define_rules(
        "logprobs top_logprobs return_logprob top_logprobs_num token_ids_logprob logprob_token_ids n_probs "
        "top_n_tokens post_sampling_probs return_tokens_as_token_ids",
        "it on this route; send logprobs on the OpenAI routes, or return_logprob on /generate",
    ),
    **_define_rules("echo return_full_text", "it on this route; /v1/completions has echo"),
    **_define_rules("include_reasoning", "omitting the reasoning", (True,)),
    **_define_rules("reasoning_format", "it; send separate_reasoning", ("auto", "deepseek")),
    **_define_rules("return_routed_experts return_sampling_mask return_entropy", "returning this data"),
}

# Sampling parameters outside their proper place. Each route and server has its own default for the last two.
_SAMPLING_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **{name: (default, "", []) for name, default in sampling.DEFAULTS.items()},
    "top_k": (-1, 0),
    "logit_bias": ({}, []),
    "max_new_tokens": (),
    "temperature": (),
}
_WITHOUT_EFFECT = ("spaces_between_special_tokens", "stream_interval")  # on the output
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
# Clients that target several servers send one value under each server's name for it.
_ALIASES = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict"), "max_tokens"),
    "best_of": "n",
    "include_stop_str_in_output": "no_stop_trim",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}

# After a colon, these name a version, size or quantisation, as in Ollama's `llama3:8b`, and no adapter.
_MODEL_TAG = re.compile(
    r"latest|instruct|chat|text|mini|small|medium|large|cloud|free|v?\d+(\.\d+)*"
    r"|((\d+x|e)?\d+(\.\d+)?[bm]|(ud-)?i?q\d|b?fp?(8|16|32))([-_].*)?",
    re.IGNORECASE,
)
_MAX_TAG_LENGTH = 128


def reject_ignored_fields(body: Body, settings: Mapping[str, Any]) -> None:
    """Raise `RequestError` if a field of `body` would change the output and its route does not implement it."""
    _check_model_name(body, settings)
    for name, value in body.unknown().items():
        if rule := _find_rule(body, name):
            _apply_rule(body, name, value, rule)
    if isinstance(body, MessagesBody) and (body.output_config or {}).get("task_budget") is not None:
        raise RequestError("output_config.task_budget cannot be honoured: Forerun does not support it; send max_tokens")


def reject_prompt_fields(body: Body) -> None:
    """As `reject_ignored_fields`, for a route that only tokenises, on which sampling fields have no effect."""
    for name, value in body.unknown().items():
        if rule := _PROMPT_RULES.get(name):
            _apply_rule(body, name, value, rule)


def _find_rule(body: Body, name: str) -> _Rule | None:
    if name == "add_special_tokens":
        default = isinstance(body, CompletionBody | GenerateBody)
        return _Rule("Forerun does not support changing it; send the prompt as token ids", (default,))
    if name not in _SAMPLING_NEUTRAL_VALUES or name in _WITHOUT_EFFECT:
        return _RULES.get(name)
    if isinstance(body, GenerateBody):
        reason = "on /generate, sampling parameters belong in sampling_params"
    else:
        reason = "this route does not have this sampling parameter; see its fields in /openapi.json"
    return _Rule(reason, _SAMPLING_NEUTRAL_VALUES[name])


def _apply_rule(body: Body, name: str, value: Any, rule: _Rule) -> None:
    is_null = value is None or (isinstance(value, list) and bool(value) and value.count(None) == len(value))
    if not (is_null or value in rule.neutral_values or _is_redundant(body, name, value)):
        raise RequestError(f"{name} cannot be honoured: {rule.reason}")


def _is_redundant(body: Body, name: str, value: Any) -> bool:
    """Whether `value` requests what happens anyway, given the other fields of `body`."""
    fields = vars(body)
    if isinstance(body, GenerateBody) and isinstance(params := body.sampling_params, dict) and name in params:
        return value == params[name]
    if name in _ALIASES:
        return value == fields.get(_ALIASES[name])
    match name, value:
        case "add_generation_prompt", False:
            return isinstance(body, ChatBody) and bool(body.continue_final_message)
        case "do_sample", False:
            return fields.get("temperature") == 0
        case "repeat_last_n", _:
            return all(fields.get(penalty) in (None, sampling.DEFAULTS[penalty]) for penalty in _PENALTIES)
        case "enable_thinking", _:
            return value == (fields.get("chat_template_kwargs") or {}).get(name)
        case "watermark", {"enabled": False}:
            return True
        case "context_management", {"edits": list(edits)}:
            return all(isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits)
    return False


def _check_model_name(body: Body, settings: Mapping[str, Any]) -> None:
    """In SGLang, `BASE:NAME` selects a LoRA adapter whatever BASE is. Every other model name is ignored."""
    model, served_name = vars(body).get("model") or body.unknown().get("model"), settings["served_model_name"]
    if not isinstance(model, str) or model in (served_name, settings["model_path"]):
        return
    base, colon, suffix = model.rpartition(":")
    if not (colon and suffix):
        return
    if base in (served_name, settings["model_path"]):
        is_tag = suffix == "latest"
    else:
        is_tag = len(suffix) <= _MAX_TAG_LENGTH and _MODEL_TAG.fullmatch(suffix) is not None
    if not is_tag:
        raise RequestError(
            f"model cannot be honoured: BASE:NAME selects the LoRA adapter {checks.shown(suffix)}, and Forerun does "
            f"not support LoRA adapters. For the base model, send {served_name}"
        )
