"""Bounds on the values of a model's config. They are checked first, because transformers allocates by these sizes."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import LaunchError
from forerun.models.fused_experts import MAX_EXPERTS

MAX_HEAD_SIZE = 1024
_MAX_LAYERS, _MAX_HEADS, _MAX_WIDTH, _MAX_VOCABULARY, _MAX_INT32 = 1024, 1024, 1 << 20, 1 << 22, (1 << 31) - 1
_MAXIMUMS = {
    key: maximum
    for maximum, keys in (
        (_MAX_LAYERS, "num_hidden_layers draft_num_hidden_layers num_nextn_predict_layers mtp_num_hidden_layers"),
        (_MAX_HEADS, "num_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads"),
        (MAX_HEAD_SIZE, "head_dim linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim"),
        (_MAX_WIDTH, "hidden_size intermediate_size moe_intermediate_size shared_expert_intermediate_size"),
        (_MAX_VOCABULARY, "vocab_size draft_vocab_size"),
        (MAX_EXPERTS, "num_experts num_local_experts num_experts_per_tok"),
        (_MAX_INT32, "max_position_embeddings sliding_window query_pre_attn_scalar decoder_sparse_step"),
    )
    for key in keys.split()
}


def check_config_limits(config: Mapping[str, Any], owner: str) -> None:
    """Null stands for absent."""
    for key, maximum in _MAXIMUMS.items():
        value = config.get(key)
        if value is not None and not (type(value) is int and 0 <= value <= maximum):
            raise LaunchError(
                f"The config of {owner} is invalid: {key} must be an integer from 0 to {maximum}, not {value!r:.80}."
            )
    names = config.get("architectures")
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise LaunchError(f"The config of {owner} is invalid: architectures must be a list of strings.")
