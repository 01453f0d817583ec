"""A draft's config.json, in the layouts of SpecForge and z-lab, which SGLang loads."""

from typing import Any

from forerun.models.architecture import Architecture
from forerun.models.drafts.config import FORMAT, FORMAT_KEY
from forerun.training.recipe import Recipe

_MOST_MARKOV_RANK = 256


def draft_config(recipe: Recipe, target: Architecture, mask_token: int) -> dict[str, Any]:
    """Whatever the target is made of, its draft is a plain dense network of the same width."""
    left = [tap - 1 for tap in recipe.taps]  # these layouts name the layer that a state leaves
    frequencies = target.rope.frequencies.double()
    common = {
        FORMAT_KEY: FORMAT,
        "vocab_size": target.vocabulary,
        "hidden_size": target.hidden,
        "intermediate_size": recipe.intermediate,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": recipe.heads,
        "num_key_value_heads": recipe.kv_heads,
        "head_dim": target.head_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": target.eps,
        "rope_theta": float(f"{(frequencies[0] / frequencies[1]) ** len(frequencies):.3g}"),
        "max_position_embeddings": target.positions,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }
    if recipe.chained:
        return {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", **common} | {
            "draft_vocab_size": recipe.draft_vocab_size,
            "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": left},
        }
    name, section = "DFlashDraftModel", dict[str, Any](mask_token_id=mask_token, target_layer_ids=left)
    if recipe.algorithm == "DSPARK":
        name = "DSparkDraftModel"
        section |= {
            "projector_type": "dspark",
            "attention_mode": "gqa" if recipe.kv_heads < recipe.heads else "mha",
            "markov_head_type": "vanilla",
            "markov_rank": markov_rank(target),
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
    return {"architectures": [name], "model_type": "qwen3", **common} | {
        "block_size": recipe.block_rows,
        "num_target_layers": target.layers,
        "layer_types": ["full_attention"] * recipe.layers,
        "dflash_config": section,
    }


def markov_rank(target: Architecture) -> int:
    return min(max(target.hidden // 256, 1) * 32, _MOST_MARKOV_RANK)
