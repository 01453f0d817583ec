"""Every boundary, at every offset in a run of accepted tokens."""

import pytest

from tests import tiny
from tests.engine import scripted
from tests.engine.driving import PINNED_TREE, job, one_by_one, together

PROMPT = [2, 7, 1, 8]
SAMPLED = {"temperature": 3.0}  # so that tokens do not repeat


@pytest.fixture(params=[False, True], ids=["in-turn", "overlapped"])
def core(request, launch):
    return launch(**scripted.PINNED, disable_overlap_schedule=not request.param, context_length=40)


@pytest.fixture
def whole(plain):
    (answer,) = together(plain, [job(0, PROMPT, 36, **SAMPLED)])
    assert len(set(answer.tokens[:10])) == 10
    return answer


def assert_cut(answer, whole, count, finish):
    assert (answer.tokens, answer.logprobs, answer.finish) == (whole.tokens[:count], whole.logprobs[:count], finish)
    assert answer.top_logprobs == whole.top_logprobs[:count]


@pytest.mark.parametrize("right", [-1, 0, 3, 6])
def test_runs_are_as_long_as_the_guesses_are_right(core, whole, right):
    request = job(0, PROMPT, 29, **SAMPLED)
    scripted.teach(core, request, whole.tokens, right)
    (answer,) = together(core, [request])
    assert_cut(answer, whole, 29, "length")
    assert set(answer.runs) == {max(right, 0) + 1}
    assert answer.updates[1].sources == ["SCRIPTED"] * max(right, 0) + [None]
    assert answer.updates[1].guesses == (8 if right >= 0 else 0)


def test_the_earlier_of_an_end_token_and_the_cap_decides(core, whole):
    scripted.teach(core, job(0, PROMPT, 1), whole.tokens, 6)
    for end in range(1, 11):
        for cap in {max(end - 1, 1), end, end + 1, 30}:
            (answer,) = together(core, [job(0, PROMPT, cap, [whole.tokens[end - 1]], **SAMPLED)])
            assert_cut(answer, whole, min(end, cap), "end" if end <= cap else "length")


@pytest.mark.parametrize("right", range(7))
def test_the_last_position_of_the_context_is_usable(core, whole, right):
    assert core.ready.context_length == len(PROMPT) + 36
    request = job(0, PROMPT, 36, **SAMPLED)
    scripted.teach(core, request, whole.tokens, right)
    assert_cut(together(core, [request])[0], whole, 36, "length")


def test_a_request_may_outgrow_the_drafts_positions(launch, plain, tmp_path):
    tiny.save_model(tmp_path, max_position_embeddings=70)  # otherwise the target itself
    jobs = [job(0, PROMPT, 120, **SAMPLED), job(1, PROMPT, 20)]
    core = launch(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(tmp_path), **PINNED_TREE)
    answers = together(core, jobs)
    assert answers == one_by_one(plain, jobs)
    assert max(answers[0].runs[-5:]) > 1
