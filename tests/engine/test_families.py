"""Experts, recurrent layers and sliding windows keep the same-tokens promise, with every kind of drafter."""

import json
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.drafters import layouts
from tests.engine import scripted
from tests.engine.driving import PINNED_TREE, job, one_by_one, start, together, varied_jobs

JOBS = varied_jobs(6, longest_prompt=120, cap=30)
OVERLAPPED = {"disable_overlap_schedule": False}


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3"])
def family(request, tmp_path_factory, device):
    folder = tmp_path_factory.mktemp(request.param)
    tiny.save_model(folder, request.param)
    with closing(start(folder, device, speculative_algorithm="NONE", disable_radix_cache=True)) as plain:
        yield SimpleNamespace(folder=folder, plain=plain, expected=one_by_one(plain, JOBS))


@pytest.mark.parametrize("settings", [{}, OVERLAPPED | {"chunked_prefill_size": 7, "page_size": 3}], ids=["", "small"])
def test_by_default_and_then_from_the_cache(launch, family, settings):
    core = launch(family.folder, **PINNED_TREE, **settings)
    cache = core.launcher.verifier.cache
    unused = [it.kv for it in (cache.full, cache.window) if it]
    for tensor in unused + list(cache.recurrent.layer(0).memory[:4] if cache.recurrent else ()):
        tensor.fill_(torch.nan)
    cold = together(core, JOBS)
    assert cold == family.expected
    assert max(answer.tokens_per_step for answer in cold) > 1.3
    cached = together(core, JOBS[::-1])
    assert cached == family.expected[::-1]
    for request, answer in zip(JOBS[::-1], cached, strict=True):
        assert answer.updates[0].cached_tokens > len(request.prompt) - 25


def test_paths_that_must_move_are_committed_and_cached(launch, family):
    core = launch(family.folder, **scripted.PINNED, **OVERLAPPED)
    first = job(0, JOBS[0].prompt, 300)
    (expected,) = one_by_one(family.plain, [first])
    scripted.teach(core, first, expected.tokens, torch.arange(len(first.prompt) + 300) * 5 % 7)
    (answer,) = together(core, [first])
    assert answer == expected
    assert answer.tokens_per_step > 2

    next_turn = job(1, first.prompt + expected.tokens + [3, 4], 5, speculate=False)
    (answer,) = together(core, [next_turn])
    assert [answer] == one_by_one(family.plain, [next_turn])
    assert answer.updates[0].cached_tokens > len(first.prompt) + 200


@pytest.mark.parametrize("algorithm", ["SELF", "STANDALONE"])
def test_an_exact_copy_guesses_every_token(launch, family, algorithm):
    """Any wrong state in a draft's levels would show as a miss."""
    draft = {"speculative_draft_model_path": str(family.folder)} if algorithm == "STANDALONE" else {}
    exact = {"speculative_draft_model_quantization": "unquant", "speculative_eagle_topk": 1}
    core = launch(family.folder, speculative_algorithm=algorithm, **PINNED_TREE | exact, **draft)
    for _ in "cold", "cached":
        answers = together(core, JOBS[:2])
        assert answers == family.expected[:2]
        assert {run for answer in answers for run in answer.runs[:-1]} == {4}


@pytest.mark.parametrize(
    "config",
    [
        layouts.LLAMA | {"architectures": ["LlamaForCausalLMEagle3"], "taps": [0, 1, 2]},
        layouts.QWEN3 | {"block_size": 4, "dflash_config": {"mask_token_id": 260, "target_layer_ids": [0, 1]}},
    ],
    ids=["EAGLE3", "DFLASH"],
)
def test_beside_a_draft_that_reads_its_states(launch, family, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    draft = {"speculative_draft_model_path": str(tmp_path), "speculative_draft_load_format": "dummy"}
    core = launch(family.folder, speculative_adaptive=False, speculative_num_draft_tokens=8, **draft, **OVERLAPPED)
    assert together(core, JOBS) == family.expected
    cached = together(core, JOBS)
    assert cached == family.expected
    assert any(answer.updates[0].cached_tokens for answer in cached)


def test_preempted(launch, family):
    jobs = [replace(job, max_new_tokens=100, end_tokens=[]) for job in varied_jobs(4, longest_prompt=20)]
    core = launch(family.folder, **PINNED_TREE, **OVERLAPPED, max_total_tokens=240, page_size=4)
    answers = together(core, jobs)
    assert any(answer.updates[-1].preemptions for answer in answers)
    assert answers == together(family.plain, jobs)
