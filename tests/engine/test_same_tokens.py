"""Whatever the drafter, the batch, the chunks, the cache or the loop: plain decoding's tokens and logprobs."""

from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.engine.driving import PINNED_TREE, one_by_one, together, varied_jobs

JOBS = varied_jobs(12)


@pytest.fixture(scope="module")
def expected(plain):
    answers = one_by_one(plain, JOBS)
    assert {answer.finish for answer in answers} == {"end", "length"}
    return answers


@pytest.fixture(params=["NONE", "NGRAM", "STANDALONE", "SELF", "AUTO"])
def method(request, draft):
    settings = {"speculative_algorithm": request.param}
    if request.param in ("STANDALONE", "AUTO"):
        settings["speculative_draft_model_path"] = str(draft)
    return settings if request.param == "NONE" else settings | PINNED_TREE


def assert_speculated(method, answers):
    if method["speculative_algorithm"] != "NONE":
        assert max(max(answer.runs, default=0) for answer in answers) > 2


@pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_alone_among_others_and_from_the_cache(launch, method, expected, overlap, graphs):
    core = launch(**method, disable_overlap_schedule=not overlap, disable_cuda_graph=not graphs)
    assert one_by_one(core, JOBS[:3]) == expected[:3]
    core.flush()
    cold = together(core, JOBS)
    assert cold == expected
    assert_speculated(method, cold)
    cached = together(core, JOBS[::-1])
    assert cached == expected[::-1]
    for job, answer in zip(JOBS[::-1], cached, strict=True):
        assert answer.updates[0].cached_tokens == (len(job.prompt) - 1) // 16 * 16


@pytest.mark.parametrize(("chunk", "page"), [(1, 16), (7, 1), (33, 5)])
def test_any_chunk_and_page_size(launch, method, expected, chunk, page):
    core = launch(**method, chunked_prefill_size=chunk, page_size=page, disable_overlap_schedule=False)
    assert together(core, JOBS[:6]) == expected[:6]


@pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
def test_preempted(launch, plain, method, overlap):
    jobs = [replace(job, max_new_tokens=150, end_tokens=[]) for job in varied_jobs(6, longest_prompt=20)]
    core = launch(**method, max_total_tokens=320, page_size=4, disable_overlap_schedule=not overlap)
    answers = together(core, jobs)
    assert any(answer.updates[-1].preemptions for answer in answers)
    assert answers == one_by_one(plain, jobs)


@pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
def test_as_the_planner_sees_fit(launch, draft, expected, overlap):
    loop = {"disable_overlap_schedule": not overlap, "skip_server_warmup": not overlap}
    core = launch(speculative_draft_model_path=str(draft), **loop)
    assert together(core, JOBS) == expected
    assert one_by_one(core, JOBS) == expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"dtype": "bfloat16"}),
        ("qwen2", {"dtype": "float16"}),
        ("qwen3", {"dtype": "float32"}),
        ("llama", {"sampling_backend": "pytorch"}),
    ],
)
def test_other_families_precisions_and_samplers(launch, tmp_path, family, settings):
    tiny.save_model(tmp_path, family)
    expected = one_by_one(launch(tmp_path, speculative_algorithm="NONE", **settings), JOBS[:6])
    answers = together(launch(tmp_path, **PINNED_TREE, **settings), JOBS[:6])
    assert answers == expected
    assert max(answer.tokens_per_step for answer in answers) > 1.5


def test_the_reference_kernels_give_the_same_distribution(launch, draft):
    fused = together(launch(speculative_algorithm="NONE", dtype="float32"), JOBS[:6])
    core = launch(kernel_backend="torch", dtype="float32", speculative_draft_model_path=str(draft), **PINNED_TREE)
    for answer, expected in zip(together(core, JOBS[:6]), fused, strict=True):
        assert answer.tokens == expected.tokens
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert answer.tokens_per_step > 1.1


def test_unused_cache_memory_is_never_read(launch, method, expected):
    core = launch(**method)
    verifier = core.launcher.verifier
    for kv in verifier.cache.full.kv, *verifier.speculator.kvs:
        kv.fill_(torch.nan)
    answers = together(core, JOBS)
    assert answers == expected
    assert_speculated(method, answers)
    assert not core.stats().get("spec_nan_guesses")


def test_a_request_can_turn_speculation_off(launch, draft, expected):
    core = launch(speculative_draft_model_path=str(draft), **PINNED_TREE)
    answers = together(core, [replace(job, speculate=job.id % 2 == 0) for job in JOBS])
    assert answers == expected
    assert not any(update.guesses for answer in answers[1::2] for update in answer.updates)
    assert all(answer.tokens_per_step > 1 for answer in answers[::2])
