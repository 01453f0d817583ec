"""Reading each family's config as an `Architecture`."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from forerun.errors import LaunchError
from forerun.models.architecture import Architecture, Delta, Mixture, Rope
from forerun.models.config_limits import MAX_HEAD_SIZE, check_config_limits

# The other kinds change their frequencies with the sequence's length, which would make cached keys wrong.
_SCALED_ROPES = ("llama3", "linear", "yarn")
_MULTIMODAL = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
_SIZES = ("_size", "_heads", "_dim", "num_hidden_layers", "experts", "experts_per_tok", "sliding_window", "_embeddings")
_UNUSED_KEYS = ("num_labels", "id2label", "label2id")  # for classifiers; transformers allocates a name for each label


class _Unsupported(Exception):
    """Its text follows the checkpoint's name."""


def _llama(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias, "mlp_bias": config.mlp_bias}


def _mistral(config: Any) -> dict[str, Any]:
    """Without `layer_types`, the window is every layer's."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {"windows": tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds)}


def _qwen2(config: Any) -> dict[str, Any]:
    return _mistral(config) | {"qkv_bias": True}


def _normed_heads(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias, "qk_norm": True}


def _qwen3(config: Any) -> dict[str, Any]:
    return _mistral(config) | _normed_heads(config)


def _qwen3_moe(config: Any) -> dict[str, Any]:
    step, layers = config.decoder_sparse_step, range(config.num_hidden_layers)
    dense = tuple(layer for layer in layers if layer in config.mlp_only_layers or (layer + 1) % step)
    return _qwen3(config) | {"mixture": _mixture(config, config.norm_topk_prob, 0, dense)}


def _qwen3_5(config: Any) -> dict[str, Any]:
    """With text alone, its three kinds of position are equal, so its RoPE is the plain one."""
    delta = Delta(
        _layers_of(config, "linear_attention"),
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    if delta.value_heads % delta.key_heads:
        raise _Unsupported("has a linear_num_value_heads that is not a multiple of linear_num_key_heads")
    if len(delta.layers) == config.num_hidden_layers:
        raise _Unsupported("has no attention layer, which is not supported")
    return _normed_heads(config) | {
        "rope": _rope(config, partial=True),
        "output_gate": True,
        "centred_norms": True,
        "delta": delta if delta.layers else None,
    }


def _qwen3_5_moe(config: Any) -> dict[str, Any]:
    mixture = _mixture(config, True, config.shared_expert_intermediate_size, ())
    return _qwen3_5(config) | {"intermediate": mixture.shared, "mixture": mixture}


def _gemma3(config: Any) -> dict[str, Any]:
    for key in "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention":
        if getattr(config, key):
            raise _Unsupported(f"sets {key}, which is not supported")
    return _qwen3(config) | {
        "rope": _rope(config, "full_attention"),
        "local_rope": _rope(config, "sliding_attention"),
        "local_layers": _layers_of(config, "sliding_attention"),
        "query_scale": (config.head_dim / config.query_pre_attn_scalar) ** 0.5,
        "centred_norms": True,
        "output_norms": True,
        "scaled_embedding": True,
    }


# By `model_type`: the transformers config class that reads it, and how it differs from the plainest decoder.
FAMILIES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "llama": ("llama", _llama),
    "mistral": ("mistral", _mistral),
    "qwen2": ("qwen2", _qwen2),
    "qwen3": ("qwen3", _qwen3),
    "qwen3_moe": ("qwen3_moe", _qwen3_moe),
    "qwen3_5_text": ("qwen3_5_text", _qwen3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _qwen3_5_moe),
    "gemma3_text": ("gemma3_text", _gemma3),
    "mimo": ("qwen2", _qwen2),
}


def overridden(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's config, with values laid over it that may be nested as in the checkpoint."""
    config, given = text_config(stored), dict(overrides)
    if isinstance(given.get("text_config"), dict):
        given = given.pop("text_config") | given
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and given.keys() & {"rope_scaling", "rope_parameters"}:
        # New scaling replaces the whole section, and transformers would then fall back to the default base.
        config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return config | given


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal config as its text model's. What is said at the top, such as the end tokens, wins."""
    model_type, text = raw.get("model_type"), raw.get("text_config")
    if not isinstance(model_type, str) or model_type not in _MULTIMODAL or not isinstance(text, dict):
        return dict(raw)
    outer = {key: value for key, value in raw.items() if key not in ("text_config", "vision_config")}
    return (
        text
        | {key: value for key, value in outer.items() if value is not None}
        | {"model_type": _MULTIMODAL[model_type]}
    )


def read_architecture(raw: Mapping[str, Any], owner: str) -> Architecture:
    """transformers fills in defaults and reads both layouts of the RoPE settings."""
    fields = {key: value for key, value in text_config(raw).items() if key not in _UNUSED_KEYS}
    model_type = fields.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join([*FAMILIES, *_MULTIMODAL])
        raise LaunchError(f"{owner} has the model type {model_type!r:.80}. Supported: {supported}.")
    config_type, particulars = FAMILIES[model_type]
    check_config_limits(fields, owner)
    try:
        config = AutoConfig.for_model(config_type, **copy.deepcopy(fields))
        _check_sizes(config, owner)
        own = particulars(config)
        own["rope"] = own.get("rope") or _rope(config)
        return Architecture(**_common(config) | own)
    except LaunchError:
        raise
    except _Unsupported as error:
        raise LaunchError(f"{owner} {error}.") from error.__cause__
    except Exception as error:  # transformers raises the hub's own error types, and leaves some values unvalidated
        raise LaunchError(f"The config of {owner} is invalid: {' '.join(str(error).split()):.500}") from error


def _check_sizes(config: Any, owner: str) -> None:
    for key in type(config).__annotations__:
        if key.endswith(_SIZES) and type(size := getattr(config, key, None)) is int and size < 1:
            raise LaunchError(f"In the config of {owner}, {key} must be positive.")
    if (head_size := _head_size(config)) % 2 or not 2 <= head_size <= MAX_HEAD_SIZE:
        raise LaunchError(
            f"In the config of {owner}, the head size (head_dim, or hidden_size / num_attention_heads) is {head_size}. "
            f"It must be even, and from 2 to {MAX_HEAD_SIZE}."
        )
    if not 0 <= config.rms_norm_eps < math.inf:
        raise LaunchError(f"In the config of {owner}, rms_norm_eps must be finite and not negative.")


def _common(config: Any) -> dict[str, Any]:
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise _Unsupported(f"uses the activation {activation!r}; only silu and gelu_pytorch_tanh are supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise _Unsupported("has a num_attention_heads that is not a multiple of num_key_value_heads")
    return {
        "vocabulary": config.vocab_size,
        "hidden": config.hidden_size,
        "intermediate": getattr(config, "intermediate_size", None),
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": _head_size(config),
        "eps": config.rms_norm_eps,
        "positions": config.max_position_embeddings,
        "tied": config.tie_word_embeddings,
        "windows": (None,) * config.num_hidden_layers,
        "gelu": activation != "silu",
    }


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _layers_of(config: Any, kind: str) -> tuple[int, ...]:
    return tuple(layer for layer, own in enumerate(config.layer_types) if own == kind)


def _mixture(config: Any, renormalise: bool, shared: int, dense_layers: tuple[int, ...]) -> Mixture:
    if config.hidden_act != "silu":
        raise _Unsupported(f"has experts with the activation {config.hidden_act!r}; only silu is supported")
    experts, chosen = config.num_experts, config.num_experts_per_tok
    if chosen > experts:
        raise _Unsupported(f"chooses {chosen} experts of {experts}")
    return Mixture(experts, chosen, config.moe_intermediate_size, renormalise, shared, dense_layers)


def _rope(config: Any, layer_type: str | None = None, partial: bool = False) -> Rope:
    """transformers honours `partial_rotary_factor` only in some families."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    share = rope.get("partial_rotary_factor", 1)
    if share != 1 and not (partial and 0 < share < 1):
        raise _Unsupported("rotates only part of each head, which is not supported")
    settings = {key: value for key, value in rope.items() if not key.startswith(("type", "partial_", "mrope_"))}
    if rope["rope_type"] == "default":
        size = int(_head_size(config) * share)
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    elif rope["rope_type"] in _SCALED_ROPES:
        try:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise _Unsupported(f"has invalid RoPE scaling: {rope}") from error
    else:
        raise _Unsupported(f"uses {rope['rope_type']!r} RoPE scaling. Supported: {', '.join(_SCALED_ROPES)}")
    if not (frequencies.isfinite().all() and math.isfinite(scale)):
        raise _Unsupported(f"has RoPE parameters that give non-finite values: {rope}")
    return Rope(frequencies, float(scale), settings)
