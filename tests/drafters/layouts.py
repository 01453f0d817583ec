"""Tiny random drafts in each published layout, each with the reference that it must match."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.drafters import reference
from tests.tiny import VOCABULARY

HIDDEN, LAYERS, MODULES, RANK, MASK = 64, 8, 3, 24, 260
TARGET_THETA = 500000.0
REDUCED = torch.tensor([*range(8), *range(9, VOCABULARY, 3)])
SIZES = {key: tiny.SIZES[key] for key in tiny.SIZES.keys() - {"max_position_embeddings"}} | {
    "num_hidden_layers": 1,
    "rms_norm_eps": reference.EPS,
}
LLAMA = SIZES | {"model_type": "llama", "max_position_embeddings": 16}  # as in published drafts, that is no limit
QWEN3 = SIZES | {"model_type": "qwen3", "head_dim": 32}
BLOCK = QWEN3 | {"num_hidden_layers": 2, "num_target_layers": LAYERS, "rope_theta": 1e6}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "use_sliding_window": True}


@dataclass
class Pairing:
    algorithm: str
    draft: reference.Draft
    config: dict | None = None  # None if the draft has no files of its own
    settings: dict = field(default_factory=dict)
    depth: int = 3
    pickled: bool = False

    def save(self, folder):
        if self.config is not None:
            folder.mkdir(exist_ok=True)
            (folder / "config.json").write_text(json.dumps(self.config))
            if self.pickled:
                torch.save(self.draft.tensors, folder / "pytorch_model.bin")
            else:
                save_file(self.draft.tensors, folder / "model.safetensors")
            self.settings["speculative_draft_model_path"] = str(folder)
        return self


def random_tensors(shapes):
    """A name without a suffix is a weight. Heads are sharp, so that trees grow deep."""
    generator, tensors = torch.Generator().manual_seed(len(shapes)), {}
    for name, shape in sorted(shapes.items()):
        noise = torch.randn(shape, generator=generator)
        if noise.dim() == 1:
            noise = noise * 0.2 + ("bias" not in name)
        elif "embed" not in name and "w1" not in name:
            noise *= (4 if name == "lm_head" else 1.5) / shape[-1] ** 0.5
        tensors[name if name.endswith(("bias", "kernel", "codebook")) else f"{name}.weight"] = noise
    return tensors


def layer(prefix, *norms, inputs=HIDDEN, hidden=HIDDEN, head=16, qk_norm=False, bias=False):
    shapes = {"self_attn.o_proj": (hidden, 4 * head), "mlp.down_proj": (hidden, 96)}
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (96, hidden))
    shapes |= dict.fromkeys(("post_attention_layernorm", *norms), hidden)
    for name, heads in ("q", 4), ("k", 2), ("v", 2):
        shapes[f"self_attn.{name}_proj"] = heads * head, inputs
        shapes |= {f"self_attn.{name}_proj.bias": heads * head} if bias else {}
    shapes |= {"self_attn.q_norm": head, "self_attn.k_norm": head} if qk_norm else {}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def reduced_vocabulary():
    return {"d2t": REDUCED - torch.arange(len(REDUCED)), "t2d": torch.isin(torch.arange(VOCABULARY), REDUCED)}


def mtp_tensors():
    shapes = {}
    for prefix in (f"model.mtp_layers.{index}" for index in range(MODULES)):
        shapes |= layer(prefix, *(f"{name}_layernorm" for name in ("token", "hidden", "input", "final")), bias=True)
        shapes[f"{prefix}.input_proj"] = HIDDEN, 2 * HIDDEN
    return random_tensors(shapes)


def save_target(folder: Path):
    """In MiMo-7B's layout: Qwen2 with MTP modules."""
    rope = {"rope_type": "default", "rope_theta": TARGET_THETA}
    model = tiny.save_model(
        folder, "qwen2", True, num_hidden_layers=LAYERS, tie_word_embeddings=False, rope_parameters=rope
    )
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.unlink()
    save_file(tensors | mtp_tensors(), weights)
    mimo = {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": MODULES}
    config.write_text(json.dumps(json.loads(config.read_text()) | mimo))
    return reference.Target(model)


def eagle(target):
    shapes = layer("layers.0") | {"fc": (HIDDEN, 2 * HIDDEN), "fc.bias": HIDDEN}
    tensors = random_tensors(shapes) | {"embed_tokens.weight": target.embedding.clone()}
    return Pairing(
        "EAGLE", reference.Eagle(target, tensors), LLAMA | {"architectures": ["LlamaForCausalLM"]}, pickled=True
    )


def eagle_qwen2_two_layers(target):
    shapes = layer("layers.0", bias=True) | layer("layers.1", "input_layernorm", bias=True)
    config = SIZES | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLMEagle"], "num_hidden_layers": 2}
    tensors = random_tensors(shapes | {"fc": (HIDDEN, 2 * HIDDEN)})
    draft = reference.Eagle(target, tensors, theta=300.0, windows=(9, 9))
    return Pairing("EAGLE", draft, config | {"rope_theta": 300.0}, {"speculative_draft_window_size": 9})


def eagle3_tensors(first, taps, outputs, more=None, hidden=HIDDEN, **how):
    shapes = layer(first, "input_layernorm", "hidden_norm", inputs=2 * hidden, hidden=hidden, **how) | {"norm": hidden}
    shapes |= {"fc": (hidden, taps * HIDDEN)} if taps else {}
    shapes |= {"lm_head": (outputs, hidden)} if outputs else {}
    return random_tensors(shapes | (more or {}))


def eagle3(target):
    tensors = eagle3_tensors("midlayer", 3, len(REDUCED)) | reduced_vocabulary()
    config = LLAMA | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(REDUCED)}
    return Pairing("EAGLE3", reference.Eagle3(target, tensors, taps=(2, 4, 5)), config, pickled=True)


def eagle3_specforge_normed(target):
    tensors = eagle3_tensors("midlayer", 3, len(REDUCED), {f"fc_norm.{index}": HIDDEN for index in range(3)})
    config = LLAMA | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": len(REDUCED),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [4, 0, 6]},
        "fc_norm": True,
        "norm_output": True,
        "rope_theta": 900.0,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    }
    draft = reference.Eagle3(target, tensors | reduced_vocabulary(), 900.0, 4, (5, 1, 7), norm_output=True)
    return Pairing("EAGLE3", draft, config)


def eagle3_narrow_and_padded(target):
    padded = VOCABULARY + 8
    tensors = eagle3_tensors("midlayer", 3, padded, {"embed_tokens": (padded, 32)}, hidden=32)
    config = LLAMA | {"hidden_size": 32, "head_dim": 16, "target_hidden_size": HIDDEN, "vocab_size": padded}
    config["rope_parameters"] = {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}
    return Pairing("EAGLE3", reference.Eagle3(target, tensors, 900.0, 4, (2, 4, 5)), config)


def eagle3_on_the_final_state(target):
    config = LLAMA | {"draft_vocab_size": None, "eagle_config": {"use_aux_hidden_state": False}}
    return Pairing("EAGLE3", reference.Eagle3(target, eagle3_tensors("midlayer", 0, 0)), config)


def eagle3_speculators(target):
    more = layer("layers.1", "input_layernorm", head=32, qk_norm=True) | {"input_norm": 2 * HIDDEN}
    tensors = eagle3_tensors("layers.0", 2, 0, more, head=32, qk_norm=True) | reduced_vocabulary()
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": QWEN3 | SLIDING | {"num_hidden_layers": 2},
        "draft_vocab_size": len(REDUCED),
        "eagle_aux_hidden_state_layer_ids": [1, 6],
        "norm_before_fc": True,
        "norm_before_residual": True,
    }
    draft = reference.Eagle3(target, tensors, taps=(1, 6), windows=(4, None), norm_before_residual=True)
    return Pairing("EAGLE3", draft, config)


def eagle3_deepspec(target):
    tensors = eagle3_tensors("layers.0", 5, VOCABULARY, {"embed_tokens": (VOCABULARY, HIDDEN)}, head=32, qk_norm=True)
    config = QWEN3 | {"architectures": ["Qwen3Eagle3Model"], "num_hidden_layers": LAYERS, "ttt_length": 7}
    config |= {"target_layer_ids": [-1, 1, 3, 4, 6], "layer_types": ["full_attention"] * LAYERS}
    return Pairing("EAGLE3", reference.Eagle3(target, tensors, taps=(0, 2, 4, 5, 7)), config)


def nextn(target):
    return Pairing("NEXTN", reference.Mtp(target, mtp_tensors(), TARGET_THETA))


def multi_layer(target, chained=False):
    draft = reference.MultiLayer(target, mtp_tensors(), TARGET_THETA, chained=chained)
    return Pairing("NEXTN", draft, None, {"enable_multi_layer_eagle": True, "speculative_chain_modules": chained})


def multi_layer_chained(target):
    return multi_layer(target, chained=True)


def block_tensors(taps, more=None):
    shapes = {"fc": (HIDDEN, taps * HIDDEN), "hidden_norm": HIDDEN, "norm": HIDDEN}
    for index in range(2):
        shapes |= layer(f"layers.{index}", "input_layernorm", head=32, qk_norm=True)
    return random_tensors(shapes | (more or {}))


def dflash(target, more=None, config=None, **how):
    own = {"architectures": ["DFlashDraftModel"], "block_size": 5, "dflash_config": {"mask_token_id": MASK}}
    draft = reference.Block(target, block_tensors(2, more), 1e6, taps=(2, 6), **how)
    return Pairing("DFLASH", draft, BLOCK | own | (config or {}), depth=4)


def dflash_sliding(target):
    scales = {"input_embedding_scale": 3, "output_multiplier": 2.5, "final_logit_softcapping": 20}
    how = {"embedding_scale": 3, "logit_scale": 2.5, "logit_cap": 20}
    return dflash(target, None, SLIDING | scales, windows=(4, None), causal=(True, False), **how)


def dflash_sliding_both_ways(target):
    return dflash(target, None, SLIDING | {"is_causal": False}, windows=(4, None))


def dflash_compact_window(target):
    pairing = dflash(target, None, SLIDING, windows=(4, None), causal=(True, False), context_window=6)
    pairing.settings["speculative_draft_window_size"] = 6
    return pairing


def dflash2(target):
    more = {f"candidate_selector.{name}_codebook": (VOCABULARY, RANK) for name in ("predecessor", "successor")}
    more["candidate_selector.hidden_projection"] = RANK, HIDDEN
    for prefix in (f"layers.{index}.{name}_conv" for index in range(2) for name in ("attention", "mlp")):
        more |= {f"{prefix}.base_kernel": (2, 3, HIDDEN), f"{prefix}.kernel_projection": (2 * 3 * 4, HIDDEN)}
    section = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 8}
    return dflash(
        target, more, {"architectures": ["DFlash2DraftModel"], "dflash_config": section | {"mask_token_id": MASK}}
    )


def markov_shapes(kind, outputs=VOCABULARY, confidence=HIDDEN + RANK):
    shapes = {"markov_head.markov_w1": (VOCABULARY, RANK), "markov_head.markov_w2": (outputs, RANK)}
    if kind == "gated":
        shapes |= {"markov_head.gate_proj": (RANK, HIDDEN + RANK), "markov_head.gate_proj.bias": RANK}
    if kind == "rnn":
        shapes |= {"markov_head.joint_proj": (3 * RANK, HIDDEN + 2 * RANK), "markov_head.joint_proj.bias": 3 * RANK}
    return shapes | {"confidence_head.proj": (1, confidence), "confidence_head.proj.bias": 1}


def dspark(target, kind="rnn", with_markov=True):
    section = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 6], "markov_rank": RANK, "markov_head_type": kind}
    section |= {"confidence_head_alpha": 1.0} | ({"confidence_head_with_markov": True} if with_markov else {})
    tensors = block_tensors(3, markov_shapes(kind, confidence=HIDDEN + RANK * with_markov))
    draft = reference.Block(target, tensors, 1e6, taps=(1, 4, 7), rows=4, predicts_next=True)
    config = BLOCK | {"architectures": ["DSparkDraftModel"], "block_size": 4, "dflash_config": section}
    return Pairing("DSPARK", draft, config, depth=4)


def dspark_gated(target):
    return dspark(target, "gated", with_markov=False)


def dspark_deepspec(target, rank=RANK):
    copies = {"embed_tokens.weight": target.embedding.clone(), "lm_head.weight": target.head.clone()}
    tensors = block_tensors(2, markov_shapes("vanilla") if rank else None) | copies
    config = BLOCK | {"architectures": ["Qwen3DSparkModel"], "block_size": 4, "mask_token_id": MASK}
    config |= {"target_layer_ids": [1, 5], "markov_rank": rank}
    config |= dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), bool(rank))
    draft = reference.Block(target, tensors, 1e6, taps=(2, 6), rows=4, predicts_next=True)
    return Pairing("DSPARK", draft, config, depth=4)


def dspark_of_rank_zero(target):
    return dspark_deepspec(target, 0)


def dspark_speculators(target):
    more = markov_shapes("vanilla", len(REDUCED)) | {"lm_head": (len(REDUCED), HIDDEN)}
    config = {"speculators_model_type": "dspark", "transformer_layer_config": BLOCK | SLIDING, "block_size": 4}
    config |= {"aux_hidden_state_layer_ids": [1, 5], "mask_token_id": MASK, "markov_rank": RANK}
    config |= {"draft_vocab_size": len(REDUCED), "sample_from_anchor": False}
    how = {"taps": (1, 5), "rows": 4, "windows": (4, None), "causal": (True, False), "window_from_anchor": True}
    return Pairing("DSPARK", reference.Block(target, block_tensors(2, more) | reduced_vocabulary(), 1e6, **how), config)


def standalone(target):
    config = tiny.FAMILIES["llama"][0](**LLAMA | {"num_hidden_layers": 2, "vocab_size": VOCABULARY + 8})
    model = tiny.randomise(tiny.transformers.LlamaForCausalLM(config), 3)
    return Pairing("STANDALONE", reference.Whole(target, model.state_dict(), model=model), config.to_diff_dict())


def self_draft(target):
    return Pairing("SELF", reference.Whole(target, {}, model=target.model))


# One of each kind of drafter, and then the other layouts.
METHODS = [eagle, eagle3, nextn, multi_layer, multi_layer_chained, dflash, dflash2, dspark, standalone, self_draft]
LAYOUTS = [
    *METHODS,
    eagle_qwen2_two_layers,
    eagle3_specforge_normed,
    eagle3_narrow_and_padded,
    eagle3_on_the_final_state,
    eagle3_speculators,
    eagle3_deepspec,
    dflash_sliding,
    dflash_sliding_both_ways,
    dflash_compact_window,
    dspark_gated,
    dspark_deepspec,
    dspark_of_rank_zero,
    dspark_speculators,
]
