import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from forerun.engine import grammar_budget
from tests import tiny
from tests.engine import scripted
from tests.engine.driving import PINNED_TREE, job, one_by_one, together
from tests.grammar.inputs import make_reference_chain

llguidance = pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green"]},
        "ok": {"type": "boolean"},
        "note": {"type": "string", "maxLength": 5},
    },
    "required": ["colour", "ok", "note"],
    "additionalProperties": False,
}
PATTERN = r"(ab|c[0-9]{1,3})+ then [x-z]{4,9}"
GRAMMARS = [
    llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}),
    llguidance.LLMatcher.grammar_from_regex(PATTERN),
    'start: /[a-c]{0,6}/ <|start|> "done:" /[0-9]{2}/',
    None,
]
JOBS = [
    replace(job(id, [1, 2, id], 70, [tiny.END], temperature=float(id > 3)), grammar=GRAMMARS[id % 4])
    for id in range(12)
]
TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with-tokenizer")
    tiny.save_model(folder, tokenizer=True)
    return folder


@pytest.fixture(autouse=True)
def cpu_clock(monkeypatch):
    """Replaces the budget's clocks. Only a test advances `seconds`, so by default grammars cost nothing."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(grammar_budget, "thread_time", lambda: clock.seconds)
    monkeypatch.setattr(grammar_budget, "monotonic", lambda: clock.seconds)
    return clock


@pytest.fixture
def set_mask_cost(cpu_clock, monkeypatch):
    """Returns a function that sets the CPU seconds of every mask."""
    from forerun.engine.grammar import Constraint

    compute_mask = Constraint._mask

    def set_mask_cost(seconds):
        def compute_slow_mask(constraint):
            cpu_clock.seconds += seconds
            return compute_mask(constraint)

        monkeypatch.setattr(Constraint, "_mask", compute_slow_mask)

    return set_mask_cost


@pytest.fixture
def expected(launch):
    return one_by_one(launch(speculative_algorithm="NONE"), JOBS)


def test_answers_obey_their_grammars(expected):
    texts = [TOKENIZER.decode([token for token in answer.tokens if token != tiny.END]) for answer in expected]
    for text, answer in zip(texts[::4], expected[::4], strict=True):
        assert (list(json.loads(text)), answer.finish) == (SCHEMA["required"], "grammar")
    assert all(re.fullmatch(PATTERN, texts[id]) for id in (1, 5, 9) if expected[id].finish != "length")
    assert all(re.fullmatch(r"[a-c]{0,6}<\|start\|>done:\d\d", text) for text in texts[2::4])


@pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize("shape", [{}, PINNED_TREE], ids=["planned", "pinned"])
def test_speculation_changes_no_token_and_takes_forced_ones_free(launch, expected, overlap, shape):
    core = launch(**shape, disable_overlap_schedule=not overlap, chunked_prefill_size=2, max_total_tokens=400)
    assert together(core, JOBS) == expected
    (answer,) = together(core, JOBS[:1])
    assert answer == expected[0]
    assert not shape or sum(update.sources.count("GRAMMAR") for update in answer.updates) > 15


@pytest.mark.parametrize("right", [0, 1, 3, 6])
def test_illegal_guesses_are_ordinary_rejections(launch, expected, right):
    core = launch(**scripted.PINNED)
    for request, answer in zip(JOBS, expected, strict=True):
        scripted.teach(core, request, answer.tokens, right)
    answers = together(core, JOBS)
    assert answers == expected
    assert min(answers[1].runs[:-1]) > right


def test_a_bad_grammar_ends_only_its_own_job(launch, expected):
    good, bad = together(launch(), [JOBS[0], replace(JOBS[1], grammar="start: missing_rule")])
    assert good == expected[0]
    assert (bad.tokens, bad.finish) == ([], "error")
    assert "missing_rule" in bad.updates[0].error


def test_a_job_can_be_aborted_while_its_grammar_compiles(launch):
    core = launch()
    core.submit(JOBS[0])
    core.abort(0)
    assert core.idle
    assert core.step() == []


def test_a_grammar_that_fails_midway_is_not_reported_as_complete(launch):
    core = launch(**PINNED_TREE)
    (answer,) = together(core, [replace(JOBS[0], grammar="start: /[ab]/ /a{400000}/")])
    assert answer.finish == "error"
    assert "too many" in answer.updates[-1].error


def test_the_answers_of_one_request_compile_its_grammar_once(launch, monkeypatch):
    from forerun.grammar import operations

    compiled, original = [], operations.compile_grammar
    monkeypatch.setattr(operations, "compile_grammar", lambda *given: compiled.append(given) or original(*given))
    answers = together(launch(speculative_algorithm="NONE"), JOBS[1::4])
    assert len(compiled) == 1
    assert len({tuple(answer.tokens) for answer in answers}) == 3


def test_a_stack_overflow_ends_only_its_own_job(launch, expected):
    grammar = f"start: %json {json.dumps(make_reference_chain(5000))}"
    failed, completed = together(launch(), [replace(JOBS[1], grammar=grammar), JOBS[0]])
    assert completed == expected[0]
    assert failed.finish == "error" and "nested too deeply" in failed.updates[0].error


def test_compilation_is_cancelled_when_its_last_job_is_aborted(launch):
    core = launch(speculative_algorithm="NONE")
    slow_grammar = f"start: /{'a?b?' * 20000}c/"
    for job_id in (0, 1):
        core.submit(replace(JOBS[job_id], grammar=slow_grammar))
    future = core._intake.compiling[0][1].future
    core.abort(0)
    assert not future.cancelled()
    core.abort(1)
    assert future.cancelled() and core.idle


@pytest.mark.parametrize("mask_seconds", [0.004, 0.1])
def test_slow_masks_defer_jobs_and_change_no_token(launch, expected, set_mask_cost, cpu_clock, mask_seconds):
    core = launch(**PINNED_TREE, disable_overlap_schedule=False)
    set_mask_cost(mask_seconds)
    step, step_costs = core.step, []

    def record_step():
        start = cpu_clock.seconds
        updates = step()
        step_costs.append(cpu_clock.seconds - start)
        return updates

    core.step = record_step
    assert together(core, [replace(request, group_id=0) for request in JOBS]) == expected
    allowance = grammar_budget.FREE_SECONDS + grammar_budget.SOLO_POOL_FACTOR * grammar_budget.MIN_POOL_SECONDS
    assert mask_seconds <= max(step_costs) <= allowance + 2 * mask_seconds
    assert sum(step_costs) <= allowance * len(step_costs) + 2 * mask_seconds


def test_a_mask_over_the_time_limit_ends_only_its_own_job(launch, expected, set_mask_cost):
    set_mask_cost(2 * grammar_budget.MAX_MASK_SECONDS)
    failed, completed = together(launch(), [JOBS[1], JOBS[3]])
    assert completed == expected[3]
    assert (failed.tokens, failed.finish) == (expected[1].tokens[:1], "error")
    assert "CPU time" in failed.updates[-1].error


def test_a_special_stop_token_is_allowed_exactly_where_the_text_is_complete(launch):
    stop_id, text_id = TOKENIZER.convert_tokens_to_ids(["<|start|>", "z"])
    request = job(0, [1], 20, [text_id, stop_id, tiny.END], logit_bias=[(stop_id, 50.0), (text_id, 100.0)])
    for settings in ({"speculative_algorithm": "NONE"}, PINNED_TREE):
        (answer,) = together(launch(**settings), [replace(request, grammar="start: /ab{3,}/")])
        assert (TOKENIZER.decode(answer.tokens), answer.finish) == ("abbb<|start|>", "end")


def test_a_tokenizer_larger_than_the_model(launch, tmp_path):
    tiny.save_model(tmp_path)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([f"<extra{index}>" for index in range(40)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    grammars = ["start: /ab[cd]/", 'start: "a" <extra39> "b"', "start: <extra39>", 'start: "a" (<extra39> | "b")']
    jobs = [replace(JOBS[index], grammar=grammar) for index, grammar in enumerate(grammars)]
    answers = together(launch(tmp_path, **PINNED_TREE), jobs)
    assert [answer.finish for answer in answers] == ["grammar", "error", "error", "grammar"]
    assert re.fullmatch("ab[cd]", tokenizer.decode(answers[0].tokens)) and tokenizer.decode(answers[3].tokens) == "ab"
    assert all("vocab_size of 264" in answer.updates[-1].error for answer in answers[1:3])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_deferred_jobs_keep_their_draft_and_recurrent_state(launch, set_mask_cost, tmp_path, family):
    tiny.save_model(tmp_path, family, tokenizer=True)
    core = launch(tmp_path, **PINNED_TREE, speculative_algorithm="SELF", disable_overlap_schedule=False)
    expected = together(core, JOBS[:4])
    set_mask_cost(0.03)
    assert together(core, JOBS[:4]) == expected


def test_a_deep_condition_that_compiles_does_not_overflow_the_stack_in_masks(launch):
    condition = "not(" * 20000 + "lt([0:8], 3)" + ")" * 20000
    grammar = f'start: /[xy]/ p::0\np::_: "a" p::incr([0:8]) %if {condition}\n | "b"'
    (answer,) = together(launch(speculative_algorithm="NONE"), [replace(JOBS[0], grammar=grammar)])
    assert re.fullmatch("[xy]a{0,3}b", TOKENIZER.decode(answer.tokens))
