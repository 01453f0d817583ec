"""At every depth and in every round, a drafter proposes what its cache-free reference does."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from forerun.config import speculation
from forerun.config.view import Choice
from tests.drafters import layouts
from tests.drafters.layouts import LAYOUTS, METHODS
from tests.drafters.watching import EXACT, alone, assert_as_the_reference, pinned, served_chain, watch
from tests.engine import scripted
from tests.engine.driving import job, one_by_one, together

OPENING = random.Random(0).choices(range(256), k=24)
JOBS = [job(0, OPENING, 18), job(1, [*OPENING[:18], 7, 7, 9], 18, temperature=0.7), job(2, [5], 14)]
each_method = pytest.mark.parametrize("layout", METHODS)


@pytest.fixture
def helped(launch, truth, monkeypatch):
    """Starts a core in which the scripted drafter has guesses accepted at every depth."""

    def helped(pairing, branches, jobs=JOBS, **settings):
        monkeypatch.setattr(speculation, "_automatic", lambda view: Choice((pairing.algorithm, "SCRIPTED"), "a test"))
        core = launch(**pinned(pairing, branches, speculative_num_draft_tokens=32, **EXACT, **settings))
        for request, answer in zip(jobs, truth(jobs), strict=True):
            rng = random.Random(request.id)
            right = [rng.choice([0, 0, 1, 2, 3, 5]) for _ in request.prompt + answer.tokens]
            scripted.teach(core, request, answer.tokens, right)
        return core

    return helped


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_of_a_chain(launch, pair, layout, monkeypatch):
    pairing = pair(layout)
    text, chain, logits = served_chain(launch, pairing, OPENING, monkeypatch)
    expected = torch.stack([pairing.draft.outputs(text, chain[:depth]) for depth in range(pairing.depth)])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trees_in_a_padded_batch_with_unused_memory_full_of_nan(helped, truth, pair, layout):
    core = helped(pair(layout), 3)
    for kv in core.launcher.verifier.cache.full.kv, *core.launcher.verifier.speculator.kvs:
        kv.fill_(torch.nan)
    proposals, answers = watch(core, pair(layout).algorithm), together(core, JOBS)
    assert answers == truth(JOBS)
    assert len({run for answer in answers for run in answer.runs}) >= 3
    assert_as_the_reference(proposals, pair(layout), 3)
    assert core.stats()["spec_nan_guesses"] == 0


@each_method
@pytest.mark.parametrize(("chunk", "page"), [(1, 1), (7, 4)])
def test_in_chunks_and_then_from_the_prefix_cache(helped, truth, pair, layout, chunk, page):
    # The last one continues a text whose KV was written while speculating.
    jobs = [*JOBS[:2], job(3, OPENING + truth(JOBS)[0].tokens[:13], 8)]
    core = helped(pair(layout), 1, jobs, chunked_prefill_size=chunk, page_size=page)
    proposals, answers = watch(core, pair(layout).algorithm), one_by_one(core, jobs)
    assert answers == truth(jobs)
    for answer, shared in zip(answers[1:], (16, 36), strict=True):
        assert answer.updates[0].cached_tokens >= shared - layouts.MODULES
    assert_as_the_reference(proposals, pair(layout), 1)


@each_method
def test_overlapped_and_paused_with_prompts_among_the_trees(helped, truth, pair, layout):
    jobs = [replace(JOBS[2], max_new_tokens=60), *JOBS[:2]]
    core = helped(pair(layout), 2, jobs, disable_overlap_schedule=False, chunked_prefill_size=9)
    proposals = watch(core, pair(layout).algorithm, paused=lambda step: step in (4, 7, 8) or 11 <= step < 29)
    assert together(core, jobs) == truth(jobs)
    lengths = [len(proposal.text) for proposal in proposals if proposal.job is jobs[0]]
    assert max(after - before for before, after in pairwise(lengths)) > 18
    assert_as_the_reference(proposals, pair(layout), 2)


@each_method
@pytest.mark.parametrize("cached", [False, True], ids=["recomputed", "cached"])
def test_preempted(helped, truth, pair, layout, cached):
    jobs = [job(4, [3, 1], 84), job(5, [4, 1], 84)]
    core = helped(pair(layout), 1, jobs, max_total_tokens=184, page_size=4, disable_radix_cache=not cached)
    proposals, answers = watch(core, pair(layout).algorithm), together(core, jobs)
    assert answers[1].updates[-1].preemptions
    assert answers == truth(jobs)
    resumed = [proposal for proposal in proposals if proposal.job.id == 5][-12:]
    assert_as_the_reference(resumed, pair(layout), 1)


@pytest.mark.parametrize("layout", [layouts.eagle3, layouts.multi_layer_chained, layouts.dspark, layouts.standalone])
def test_beside_lookup(launch, truth, pair, layout):
    """Lookup goes first, so a drafter that works level by level continues its guesses too."""
    jobs = [job(6, [5, 6, 5, 5, 6] * 3, 24, temperature=3.0, logit_bias=[(5, 60.0), (6, 60.0)])]
    core = launch(**pinned(pair(layout), 3, **EXACT))
    proposals, (answer,) = watch(core, pair(layout).algorithm), together(core, jobs)
    assert [answer] == truth(jobs)
    assert answer.tokens_per_step > 1.3
    assert_as_the_reference(proposals, pair(layout), 3)


@pytest.mark.parametrize(
    "layout",
    [layouts.eagle, layouts.eagle3, layouts.nextn, layouts.dspark, layouts.dspark_speculators, layouts.standalone],
)
def test_a_token_map_narrows_the_guesses(launch, pair, layout, tmp_path):
    allowed = list(range(250, 0, -7))
    torch.save(allowed, tmp_path / "hot.pt")
    core = launch(**alone(pair(layout), 2, speculative_token_map=str(tmp_path / "hot.pt"), **EXACT))
    proposals = watch(core, pair(layout).algorithm)
    together(core, [replace(JOBS[1], max_new_tokens=10)])
    assert_as_the_reference(proposals, pair(layout), 2, allowed)


@pytest.mark.parametrize("layout", [layouts.eagle3_speculators, layouts.dflash_sliding, layouts.dspark])
def test_on_the_reference_kernels(launch, pair, layout):
    core = launch(**alone(pair(layout), 2, kernel_backend="torch", **EXACT))
    proposals = watch(core, pair(layout).algorithm)
    together(core, [replace(request, max_new_tokens=6) for request in JOBS])
    assert_as_the_reference(proposals, pair(layout), 2)


@pytest.mark.parametrize("layout", [layouts.eagle3_specforge_normed, layouts.dflash_compact_window])
def test_far_past_the_drafts_own_position_limit(launch, pair, layout):
    core = launch(**alone(pair(layout), 1, **EXACT))
    proposals = watch(core, pair(layout).algorithm)
    (answer,) = together(core, [job(0, OPENING * 21, 8)])
    assert len(OPENING * 21 + answer.tokens) == core.ready.context_length
    assert_as_the_reference(proposals, pair(layout), 1)


@pytest.mark.parametrize("source", ["file", "tokenizer"])
def test_other_sources_of_the_mask(launch, model, tmp_path, monkeypatch, source):
    mask = torch.linspace(-1, 1, layouts.HIDDEN) if source == "file" else 257
    pairing = layouts.dflash(model, None, {"dflash_config": {"mask_token": "<|start|>"}}, mask=mask).save(tmp_path)
    if source == "file":
        torch.save({"embedding": mask, "mask_token_id": 0}, tmp_path / "mask_embedding.pt")
    text, chain, logits = served_chain(launch, pairing, OPENING, monkeypatch)
    torch.testing.assert_close(logits[-1], pairing.draft.outputs(text, chain[:-1]), atol=1e-3, rtol=1e-4)
