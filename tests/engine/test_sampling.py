"""Sampling rules through whole steps, against transformers' logits."""

import pytest
import torch
import transformers
from scipy import stats

from tests.engine import scripted
from tests.engine.driving import PINNED_TREE, job, together
from tests.ops.test_sampler import filtered_distribution

PROMPT = [3, 1, 4, 1, 5]


@pytest.fixture(scope="module")
def logits_after(target):
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0, -1])


def test_frequencies_match_the_models_distribution_at_every_position(launch, draft, logits_after):
    count, settings = 3000, {"temperature": 0.7, "top_k": 3, "top_p": 0.95, "min_p": 0.05}
    core = launch(dtype="float32", max_running_requests=32, speculative_draft_model_path=str(draft), **PINNED_TREE)
    answers = together(core, [job(seed, PROMPT, 4, top_logprobs=None, **settings) for seed in range(count)])
    assert sum(max(answer.runs) > 1 for answer in answers) > count / 4  # guesses really decided many of them

    expected = {(): float(count)}
    for _ in range(4):
        expected = {
            (*tokens, token): share * chance
            for tokens, share in expected.items()
            for token, chance in enumerate(
                filtered_distribution(logits_after([*PROMPT, *tokens]), *settings.values()).tolist()
            )
            if chance
        }
    seen = dict.fromkeys(expected, 0)
    for answer in answers:
        seen[tuple(answer.tokens)] += 1
    assert stats.chisquare(list(seen.values()), list(expected.values())).pvalue > 1e-3


def test_penalties_bias_and_minimum_length_hold_at_every_accepted_node(launch, logits_after):
    rules = {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.3, "min_new_tokens": 17}
    request = job(0, PROMPT, 30, end_tokens=[9], logit_bias=[(9, 50.0), (20, 8.0), (21, 7.0)], **rules)
    tokens, logprobs = [], []
    while 9 not in tokens:
        logits = logits_after(PROMPT + tokens)
        scores = logits.clone()
        for token in set(tokens):
            scores[token] -= 0.4 * tokens.count(token) + 0.3
            scores[token] *= 1 / 1.3 if scores[token] > 0 else 1.3
        scores[[9, 20, 21]] += torch.tensor([50.0 if len(tokens) >= 17 else -torch.inf, 8.0, 7.0])
        tokens.append(int(scores.argmax()))
        logprobs.append(logits.log_softmax(0))
    assert len(tokens) == 18
    assert len(set(tokens)) < 15

    core = launch(dtype="float32", **scripted.PINNED)
    for right in 0, 2, 6:
        scripted.teach(core, request, tokens, right)
        (answer,) = together(core, [request])
        assert (answer.tokens, answer.finish, answer.runs[0]) == (tokens, "end", right + 1)
        assert answer.logprobs == pytest.approx(
            [float(row[t]) for row, t in zip(logprobs, tokens, strict=True)], abs=1e-3
        )
        for top, row in zip(answer.top_logprobs, logprobs, strict=True):
            assert [token for token, _ in top] == row.topk(2).indices.tolist()


def test_seeds_decide_sampled_requests_only(launch):
    core = launch()
    greedy = together(core, [job(seed, PROMPT, 12) for seed in range(2)])
    mixed = together(core, [job(seed, PROMPT, 12, temperature=float(seed > 1)) for seed in range(6)])
    assert greedy[0] == greedy[1] == mixed[0] == mixed[1]
    assert len({tuple(answer.tokens) for answer in mixed}) == 5
