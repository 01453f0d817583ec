"""The target's distribution, against transformers."""

import pytest
import torch
import transformers

from tests import tiny
from tests.engine.driving import job, together

PROMPT = [token * 7 % 251 for token in range(150)]


def assert_agrees(core, model, prompt, tolerance):
    (answer,) = together(core, [job(0, prompt, 12, top_logprobs=32)])
    with torch.no_grad():
        expected = model(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    tokens, logprobs = torch.tensor(answer.top_logprobs).unbind(2)
    assert (logprobs - expected.gather(1, tokens.long())).abs().max() < tolerance
    assert (logprobs - expected.topk(32).values).abs().max() < tolerance


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in tiny.FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "rope_parameters": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}),
    ],
)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "float32"}, 2e-4),
        ({"dtype": "float16"}, 0.06),
        ({"dtype": "bfloat16"}, 0.4),
        ({"dtype": "float32", "kernel_backend": "torch"}, 2e-4),
    ],
    ids=["fp32", "fp16", "bf16", "reference"],
)
def test_tiny_models(launch, tmp_path, family, config, settings, tolerance):
    model = tiny.save_model(tmp_path, family, **config)
    core = launch(tmp_path, speculative_algorithm="NONE", **settings)
    assert_agrees(core, model, PROMPT, tolerance)


def test_gemma_in_float16_with_outputs_beyond_its_range(launch, tmp_path):
    """Published Gemma 3 models add values of up to 800,000 to the residual stream."""
    model = tiny.save_model(tmp_path, "gemma3", dtype=torch.float32)
    model.model.layers[1].post_feedforward_layernorm.weight.data *= 2e5
    model.save_pretrained(tmp_path)
    assert_agrees(launch(tmp_path, speculative_algorithm="NONE", dtype="float16"), model, PROMPT, 0.1)


@pytest.mark.parametrize(("family", "more"), [("qwen3", {}), ("qwen3_5", {"partial_rotary_factor": 0.5})])
def test_yarn_given_at_launch(launch, tmp_path, family, more):
    """The checkpoint's own base and rotary share still apply."""
    rope, yarn = (
        {"rope_theta": 1e6, **more},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    )
    tiny.save_model(tmp_path, family, max_position_embeddings=64, rope_parameters=rope | {"rope_type": "default"})
    model = tiny.save_model(tmp_path / "oracle", family, max_position_embeddings=256, rope_parameters=rope | yarn)
    longer = {"rope_scaling": yarn, "max_position_embeddings": 256}
    core = launch(tmp_path, speculative_algorithm="NONE", dtype="float32", json_model_override_args=longer)
    assert_agrees(core, model, PROMPT, 2e-4)


@pytest.mark.parametrize(
    ("family", "wrapper", "vision"),
    [
        ("gemma3", transformers.Gemma3Config, {"num_hidden_layers": 1, "image_size": 32, "num_attention_heads": 2}),
        ("qwen3_5", transformers.Qwen3_5Config, {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(launch, tmp_path, family, wrapper, vision):
    text = tiny.SIZES | tiny.FAMILIES[family][1]
    config = wrapper(text_config=text, vision_config={"hidden_size": 16, "intermediate_size": 16, **vision})
    model = tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config), 0)
    model.save_pretrained(tmp_path)
    assert_agrees(launch(tmp_path, speculative_algorithm="NONE"), model, PROMPT, 2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.3)])
def test_a_real_model(launch, device, dtype, tolerance):
    if device != "cpu":
        pytest.skip("GPU tests download nothing")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(
        "A lighthouse keeper's day begins before dawn, when"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_agrees(launch(name, speculative_algorithm="NONE", dtype=dtype), model, prompt, tolerance)
