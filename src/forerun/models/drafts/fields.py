"""What the values in a draft's config must look like."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from forerun.errors import LaunchError

_Test = Callable[[Any], bool]
_MAX_INT32, _MAX_FLOAT32 = (1 << 31) - 1, 3.4e38


def _whole(least: int) -> _Test:
    return lambda value: type(value) is int and least <= value <= _MAX_INT32


def _number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= _MAX_FLOAT32


def _list_of(test: _Test) -> _Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _text(value: Any) -> bool:
    return isinstance(value, str)


# What is wanted, its test, and the keys that it applies to.
_RULES: list[tuple[str, _Test, str]] = [
    (
        "a positive 32-bit whole number",
        _whole(1),
        "vocab_size draft_vocab_size hidden_size target_hidden_size intermediate_size head_dim num_attention_heads "
        "num_key_value_heads num_hidden_layers draft_num_hidden_layers num_target_layers block_size conv_group_size "
        "selector_top_k",
    ),
    (
        "a 32-bit whole number from 0 up",
        _whole(0),
        "mask_token_id markov_rank conv_kernel_size selector_rank sliding_window",
    ),
    (
        "a positive number in the range of float32",
        lambda value: _number(value) and value > 0,
        "rope_theta factor low_freq_factor high_freq_factor original_max_position_embeddings attention_factor "
        "beta_fast beta_slow input_embedding_scale output_multiplier",
    ),
    (
        "a number from 0 up, in the range of float32",
        _number,
        "rms_norm_eps final_logit_softcapping confidence_head_alpha",
    ),
    (
        "true or false",
        lambda value: isinstance(value, bool),
        "norm_before_residual norm_before_fc norm_output fc_norm use_aux_norm use_aux_hidden_state sample_from_anchor "
        "is_causal sliding_window_non_causal enable_confidence_head confidence_head_with_markov",
    ),
    ("a name", _text, "speculators_model_type markov_head_type projector_type mask_token"),
    ("a list of names", _list_of(_text), "architectures layer_types"),
    (
        "a list of layer numbers",
        _list_of(_whole(-1)),
        "taps target_layer_ids aux_hidden_state_layer_ids eagle_aux_hidden_state_layer_ids",
    ),
    (
        "a JSON object",
        lambda value: isinstance(value, dict),
        "transformer_layer_config eagle_config dflash_config dspark_config rope_parameters rope_scaling",
    ),
]
_BY_KEY = {key: (wanted, test) for wanted, test, keys in _RULES for key in keys.split()}


def check_fields(fields: Mapping[str, Any], where: str) -> None:
    """Null stands for absent. Sections are checked too."""
    for key, value in fields.items():
        if key in _BY_KEY and value is not None:
            wanted, test = _BY_KEY[key]
            if not test(value):
                raise LaunchError(f"{key} in {where} must be {wanted}, not {json.dumps(value)[:80]}.")
            if isinstance(value, dict):
                check_fields(value, where)


def check_format(version: Any, newest: int, what: str) -> None:
    if not _whole(1)(version):
        raise LaunchError(f"{what} was not written by forerun train: it has no valid format version.")
    if version > newest:
        raise LaunchError(
            f"{what} has format version {version}, and this release reads up to {newest}. Upgrade Forerun."
        )
