"""Output logprobs after temperature, and requests whose logits are not finite."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.engine import scripted
from tests.engine.driving import PINNED_TREE, job, one_by_one, together

PROMPT = [token * 7 % 200 for token in range(20)]
OVERFLOW_TOKEN = 250
SAMPLINGS = [
    {"temperature": 0.7},
    {"temperature": 0.7, "top_k": 3},
    {"temperature": 1e-4},
    {"temperature": 1.5, "presence_penalty": 0.5, "logit_bias": [(3, 2.0)]},
    {"logit_bias": [(3, 2.0)]},
    {},
]


def compute_expected_logprobs(model, tokens, sampling):
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].double()
    for position, row in enumerate(logits):
        row[list(set(tokens[:position]))] -= sampling.get("presence_penalty", 0)
        for token, bias in sampling.get("logit_bias", ()):
            row[token] += bias
    return (logits / sampling.get("temperature", 1)).log_softmax(1).float()


@torch.no_grad()
def test_processed_logprobs_follow_temperature_penalties_and_bias(launch, target):
    original = [replace(job(i, PROMPT, 12, **it), watched_tokens=[3]) for i, it in enumerate(SAMPLINGS)]
    processed = [replace(it, id=it.id + 10, original_logprobs=False, scored_from=1) for it in original]
    core = launch(dtype="float32", max_running_requests=12, **PINNED_TREE)
    outputs = together(core, processed + original)
    assert outputs == one_by_one(core, processed + original)

    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    prompt_logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    for output, sampling in zip(outputs, SAMPLINGS + [{}] * len(SAMPLINGS), strict=True):
        expected = compute_expected_logprobs(model, output.tokens, sampling)
        watched = [row[0] for update in output.updates for row in update.watched_logprobs]
        torch.testing.assert_close(torch.tensor(output.logprobs), expected[range(12), output.tokens], atol=1e-3, rtol=0)
        torch.testing.assert_close(torch.tensor(watched), expected[:, 3], atol=1e-3, rtol=1e-2)
        top = torch.tensor(output.top_logprobs)[..., 1]
        torch.testing.assert_close(top, expected.topk(2).values, atol=1e-3, rtol=1e-2)
    for output in outputs[: len(SAMPLINGS)]:
        torch.testing.assert_close(torch.tensor(output.updates[0].prompt_logprobs), prompt_logprobs, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def overflowing_target(tmp_path_factory):
    """A float16 model whose first MLP overflows for OVERFLOW_TOKEN, the only token that activates channel 0."""
    directory = tmp_path_factory.mktemp("overflowing")
    tiny.save_model(directory, dtype=torch.float16)
    weights, layer = load_file(directory / "model.safetensors"), "model.layers.0"
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][OVERFLOW_TOKEN, 0] = 10
    weights[f"{layer}.self_attn.o_proj.weight"][0] = 0
    weights[f"{layer}.mlp.gate_proj.weight"][0, 0] = weights[f"{layer}.mlp.up_proj.weight"][0, 0] = 100
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


@pytest.mark.parametrize("quantization", ["unquant", "int8", "int4"])
def test_non_finite_logits_fail_only_their_request(launch, overflowing_target, quantization):
    core = launch(overflowing_target, quantization=quantization, chunked_prefill_size=32, **PINNED_TREE)
    healthy = job(0, PROMPT, 10, logit_bias=[(OVERFLOW_TOKEN, -100.0)])
    failing = [
        job(1, [*PROMPT, OVERFLOW_TOKEN, *PROMPT, *PROMPT], 10),
        job(2, PROMPT, 10, logit_bias=[(OVERFLOW_TOKEN, 100.0)], temperature=1.0, top_p=0.5),
    ]
    (expected,) = together(core, [healthy])
    actual, in_prompt, in_output = together(core, [healthy, *failing])
    assert (actual, actual.finish) == (expected, "length")
    assert (in_prompt.tokens, in_prompt.finish) == ([], "non_finite")
    assert (in_output.tokens, in_output.finish) == ([OVERFLOW_TOKEN], "non_finite")
    assert core.stats()["num_cached_tokens"] == 16  # no page that holds NaN


def test_rejected_draft_token_with_non_finite_logits_is_harmless(launch, overflowing_target):
    core = launch(overflowing_target, **scripted.PINNED)
    request = job(0, PROMPT, 10, logit_bias=[(OVERFLOW_TOKEN, -100.0)])
    (expected,) = together(core, [replace(request, speculate=False)])
    scripted.teach(core, request, [OVERFLOW_TOKEN] * 10, 6)
    (actual,) = together(core, [request])
    assert actual.updates[1].guesses > 0
    assert (actual, actual.finish) == (expected, "length")
