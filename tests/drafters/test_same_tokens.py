"""At the default precisions, every drafter leaves plain decoding's tokens and logprobs as they are."""

from dataclasses import replace

import pytest
import torch

from tests.drafters import layouts
from tests.drafters.watching import alone, pinned
from tests.engine.driving import one_by_one, together, varied_jobs

# A random draft is often right when both it and the target are held to a few tokens.
FEW = [3, 4, 5, 7]
VARIED = varied_jobs(6, longest_prompt=50, cap=20)
JOBS = VARIED + [
    replace(job, id=job.id + 6, sampling=replace(job.sampling, logit_bias=[(token, 40.0) for token in FEW]))
    for job in VARIED
]


@pytest.fixture(scope="module")
def expected(plain):
    return one_by_one(plain, JOBS)


@pytest.mark.parametrize("layout", layouts.METHODS)
def test_alone_with_guesses_that_are_accepted(launch, pair, expected, tmp_path, layout):
    torch.save(FEW, tmp_path / "few.pt")
    shape = {"speculative_num_draft_tokens": 16, "speculative_token_map": str(tmp_path / "few.pt")}
    core = launch(**alone(pair(layout), 3, disable_overlap_schedule=False, **shape))
    answers = together(core, JOBS)
    assert answers == expected
    assert max(run for answer in answers for run in answer.runs) > 2
    assert together(core, JOBS[::-1]) == expected[::-1]


@pytest.mark.parametrize("layout", layouts.METHODS[:-1])
@pytest.mark.parametrize("adaptive", [False, True], ids=["pinned", "adaptive"])
def test_recognised_and_beside_lookup(launch, pair, expected, layout, adaptive):
    core = launch(**pair(layout).settings, speculative_adaptive=adaptive)
    assert core.settings.speculative_drafters == ("NGRAM", pair(layout).algorithm)
    assert together(core, JOBS) == expected


@pytest.mark.parametrize(
    ("layout", "tensor"),
    [
        (layouts.eagle, "fc.bias"),
        (layouts.eagle3, "norm.weight"),
        (layouts.dflash, "hidden_norm.weight"),
        (layouts.dflash2, "candidate_selector.hidden_projection.weight"),
        (layouts.dspark, "markov_head.joint_proj.bias"),
        (layouts.dspark, "confidence_head.proj.weight"),
        (layouts.standalone, "model.norm.weight"),
    ],
)
@pytest.mark.parametrize(("precision", "branches"), [("unquant", 1), ("int8", 2)])
def test_guesses_of_nan_are_dropped_and_counted(launch, model, expected, tmp_path, layout, tensor, precision, branches):
    pairing = layout(model)
    pairing.draft.tensors[tensor].fill_(torch.nan)
    core = launch(**pinned(pairing.save(tmp_path), branches, speculative_draft_model_quantization=precision))
    answers = together(core, JOBS[5:8])
    assert answers == expected[5:8]
    assert core.stats()["spec_nan_guesses"] > 0
    sources = {source for answer in answers for update in answer.updates for source in update.sources}
    assert sources == {"NGRAM", None}
