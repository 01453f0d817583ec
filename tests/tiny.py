"""Tiny random checkpoints, written by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 264  # 256 bytes, 3 special tokens, and padding
END = 258

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": END,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 12,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "tie_word_embeddings": False,  # tied and scaled, a random model only repeats its last token
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
FAMILIES = {
    "llama": (transformers.LlamaConfig, {"rope_parameters": LLAMA3_ROPE}),
    "mistral": (transformers.MistralConfig, {"sliding_window": 24}),
    "qwen2": (transformers.Qwen2Config, {"tie_word_embeddings": True}),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 32}),
    "qwen3_moe": (transformers.Qwen3MoeConfig, EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_5": (transformers.Qwen3_5TextConfig, HYBRID),
    "qwen3_5_moe": (transformers.Qwen3_5MoeTextConfig, HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma3": (transformers.Gemma3TextConfig, GEMMA),
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def randomise(module, seed):
    """Norm weights too: left at one, they would let swapped norms pass."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # slow decay, so that a wrong recurrent state shows
            parameter.data = noise - 3
        elif parameter.dim() > 1:
            parameter.data = noise * 1.5 * parameter.shape[-1] ** -0.5
        else:
            parameter.data = noise * 0.2 + ("bias" not in name)
    return module.eval()


def save_model(folder, family="llama", tokenizer=False, seed=0, dtype=torch.bfloat16, **config):
    """Returns the transformers model, in fp32 but with the saved values."""
    config_class, particulars = FAMILIES[family]
    model = transformers.AutoModelForCausalLM.from_config(config_class(**{**SIZES, **particulars, **config}))
    randomise(model, seed).to(dtype).save_pretrained(folder)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|begin|>", "<|start|>", "<|end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|begin|>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def save_disturbed(source, folder, strength=0.12):
    """A copy of a model with noise on its weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data *= 1 + strength * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
