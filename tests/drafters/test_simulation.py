"""Simulated acceptance commits the forced count, and leaves true state for the text that it makes up."""

from dataclasses import replace

import pytest
import torch

from forerun.errors import LaunchError
from tests.drafters import layouts
from tests.drafters.watching import EXACT, alone, assert_as_the_reference, watch
from tests.engine.driving import job, together

JOBS = [job(0, [1, 2, 3, 1, 2], 25), job(1, [9, 8, 9], 25, temperature=0.8)]
MODES = [("match-expected", "fixed"), ("multinomial", "real-draft-token")]
SIMULATED = [layouts.eagle, layouts.eagle3, layouts.nextn, layouts.multi_layer, layouts.dflash, layouts.dspark]
SIMULATED += [layouts.standalone, layouts.self_draft, "NGRAM", "AUTO"]


def simulating(length, method, tokens):
    named = {"len": length, "method": method, "token_mode": tokens}
    return {f"speculative_simulate_acc_{part}": value for part, value in named.items()} | {"random_seed": 1}


@pytest.fixture
def drafting(pair):
    def drafting(layout, branches):
        if isinstance(layout, str):
            return {"speculative_algorithm": layout, "speculative_num_draft_tokens": 8}
        return alone(pair(layout), branches)

    return drafting


@pytest.mark.parametrize("layout", SIMULATED)
@pytest.mark.parametrize(("method", "tokens"), MODES)
@pytest.mark.parametrize("length", [1, 2.5, 4])
def test_the_mean_length(launch, truth, drafting, layout, length, method, tokens):
    core = launch(**drafting(layout, 2), **simulating(length, method, tokens), **EXACT)
    jobs = [replace(request, max_new_tokens=200) for request in JOBS] if length > 1 else JOBS
    answers = together(core, jobs)
    for request, answer in zip(jobs, answers, strict=True):
        runs = answer.runs[:-1]  # the last is cut by the cap
        assert len(answer.tokens) == request.max_new_tokens
        assert sum(runs) / len(runs) == pytest.approx(length, abs=0.25 if method == "multinomial" else 0.03)
        if tokens == "fixed":
            assert set(answer.tokens[1:]) == {100}
        if length == 2.5:
            assert len(set(runs)) > 2 if method == "multinomial" else set(runs) == {2, 3}
    if length == 1 and tokens == "real-draft-token":
        assert answers == truth(JOBS)


@pytest.mark.parametrize("layout", SIMULATED)
@pytest.mark.parametrize(("method", "tokens"), [("multinomial", "fixed"), ("match-expected", "real-draft-token")])
def test_kv_and_draft_state_are_those_of_the_forced_text(launch, pair, model, drafting, layout, method, tokens):
    core = launch(**drafting(layout, 3), **simulating(2.5, method, tokens), disable_overlap_schedule=False, **EXACT)
    learned = not isinstance(layout, str)
    proposals = watch(core, pair(layout).algorithm) if learned else None
    for request, answer in zip(JOBS, together(core, JOBS), strict=True):
        assert max(answer.runs) > 2
        logits = model.model(torch.tensor([request.prompt + answer.tokens[:-1]])).logits[0, len(request.prompt) - 1 :]
        expected = logits.log_softmax(1).topk(2).values
        torch.testing.assert_close(torch.tensor(answer.top_logprobs)[..., 1], expected, atol=1e-3, rtol=0)
    if learned:
        assert_as_the_reference(proposals, pair(layout), 3)


def test_real_draft_tokens_are_the_drafts_own_chain(launch, pair):
    pairing = pair(layouts.eagle3)
    (answer,) = together(launch(**alone(pairing, 1), **simulating(4, *MODES[1]), **EXACT), JOBS[:1])
    for root in range(1, 21, 4):
        text, run = tuple(JOBS[0].prompt + answer.tokens[:root]), tuple(answer.tokens[root : root + 3])
        assert run == tuple(int(pairing.draft.logits(text, run[:depth]).argmax()) for depth in range(3))


def test_from_the_environment_and_capped_by_the_shape(launch, pair, monkeypatch):
    monkeypatch.setenv("SGLANG_SIMULATE_ACC_LEN", "9")
    (answer,) = together(launch(**alone(pair(layouts.eagle3), 1)), JOBS[:1])
    assert answer.runs == [4] * 6


@pytest.mark.parametrize(("part", "value"), [("LEN", "many"), ("LEN", "nan"), ("METHOD", "x"), ("TOKEN_MODE", "x")])
def test_a_bad_value_fails_at_launch(launch, monkeypatch, part, value):
    monkeypatch.setenv(f"SGLANG_SIMULATE_ACC_{part}", value)
    with pytest.raises(LaunchError, match=f"SGLANG_SIMULATE_ACC_{part}"):
        launch(speculative_algorithm="NGRAM")
