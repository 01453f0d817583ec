from dataclasses import replace

import pytest
import torch
import transformers

from tests.engine.driving import PINNED_TREE, job, together

PROMPT = [token * 5 % 251 for token in range(300)]
WATCHED = [17, 3]


def scores(answer):
    first = answer.updates[0]
    assert all(update.prompt_logprobs is None for update in answer.updates[1:])
    watched = first.prompt_watched_logprobs + [row for update in answer.updates for row in update.watched_logprobs]
    return first.prompt_logprobs + answer.logprobs, first.prompt_top_logprobs + answer.top_logprobs, watched


@pytest.mark.parametrize("start", [1, 40, 299, 300])
def test_against_transformers(launch, target, start):
    core = launch(dtype="float32", chunked_prefill_size=290, disable_overlap_schedule=False, **PINNED_TREE)
    together(core, [job(0, PROMPT, 1)])
    request = replace(job(1, PROMPT, 6), scored_from=start, watched_tokens=WATCHED)
    _, answer = together(core, [job(0, [1, 2], 30), request])
    assert answer.updates[0].cached_tokens == (start - 1) // 16 * 16

    tokens = torch.tensor(PROMPT + answer.tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    expected = model(tokens[None]).logits[0, start - 1 : -1].log_softmax(1)
    own, top, watched = map(torch.tensor, scores(answer))
    assert torch.allclose(own, expected.gather(1, tokens[start:, None])[:, 0], atol=1e-3)
    assert torch.allclose(top[..., 1], expected.topk(2).values, atol=1e-3)
    assert torch.allclose(watched, expected[:, WATCHED], atol=1e-3)


def test_scoring_an_answer_as_a_prompt_gives_the_bits_that_generating_it_gave(launch):
    core = launch(chunked_prefill_size=7, **PINNED_TREE)
    (answer,) = together(core, [job(0, PROMPT[:20], 50, temperature=1.0)])
    (scored,) = together(core, [replace(job(1, PROMPT[:20] + answer.tokens, 1), scored_from=20)])
    assert scored.updates[0].prompt_logprobs == answer.logprobs
    assert scored.updates[0].prompt_top_logprobs == answer.top_logprobs
