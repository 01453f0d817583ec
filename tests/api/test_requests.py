"""From a request to its jobs, and from their updates to its reply."""

import io
import math
import pickle

import numpy
import pytest
from safetensors import SafetensorError

from forerun.api import wire
from forerun.api.params import MAX_ALTERNATIVES
from forerun.engine.messages import Sampling
from forerun.errors import LaunchError, RequestError
from forerun.ops.records import MAX_TOP
from tests.api.scripted import TOKENIZER, ids, logprob, updates
from tests.tiny import END, VOCABULARY

BAD_PARAMS = {
    "temperature": [-1, math.nan, math.inf, "1", True, 10**400],
    "top_p": [0, 1.1, math.nan],
    "top_k": [-2, 1.5, 10**5000],
    "min_p": [-0.1, 2],
    "frequency_penalty": [3],
    "presence_penalty": [-3],
    "repetition_penalty": [0, 1e-40, 3],
    "max_new_tokens": [-1, 1.0, "5"],
    "min_new_tokens": [-1, 129],
    "n": [0, 129],
    "sampling_seed": [2**64, 0.5],
    "stop": [5, [5], ["a"] * 33, "a" * 1025, "\ud800"],
    "stop_token_ids": [5, [VOCABULARY], [-1], [True], ["1"]],
    "logit_bias": [[1], {"x": 1}, {str(VOCABULARY): 1}, {"-1": 1}, {"1": math.nan}, {"1": 101}, {"1": 1, 1: 2}],
    "ignore_eos": ["yes"],
    "speculative": [0],
    "json_schema": ["{", "[]", 5, '{"type": "nonsense"}', {"not": {}}, {"enum": [object()]}, " " * 2**21],
    "regex": ["(", 5, "(?=a)", "\ud800"],
    "ebnf": ["root ::= missing", "root ::= (", "start: missing", 'root ::= "a"' + " " * 2**15],
    "structural_tag": [{}, {"structures": [], "triggers": []}, {"structures": [{"begin": "a"}], "triggers": ["b"]}],
    "stop_regex": [
        "(",
        "a*",
        ["a"] * 33,
        "a" * 257,
        "(?R)a",
    ],
    "max_tokens": [5],
}


def test_bad_values_are_named_and_never_reach_the_core(scripted):
    engine, core = scripted()
    for name, values in BAD_PARAMS.items():
        for value in values:
            with pytest.raises(RequestError, match=name):
                engine.generate("a", {name: value})
    for arguments, message in [
        ({}, "either"),
        ({"prompt": "a", "input_ids": [1]}, "either"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": "a\udfff"}, "surrogate"),
        ({"prompt": ["a", 5]}, "string"),
        ({"prompt": "a" * 600}, "600 tokens.* 512 tokens"),
        ({"prompt": "a" * 2**21}, "limit is 1048576"),
        ({"input_ids": [1, VOCABULARY]}, "token ids"),
        ({"input_ids": [[1], [1.0]]}, "token ids"),
        ({"input_ids": [[1], 1]}, "list"),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, "1 entries"),
        ({"prompt": "a", "sampling_params": "greedy"}, "object"),
        ({"prompt": "a", "return_logprob": True, "top_logprobs_num": 33}, "top_logprobs_num"),
        ({"prompt": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ({"prompt": "a", "return_logprob": True, "token_ids_logprob": [VOCABULARY]}, "token_ids_logprob"),
        ({"prompt": "a", "return_logprob": True, "token_ids_logprob": [1] * 33}, "token_ids_logprob"),
        ({"prompt": "a", "sampling_params": {"regex": "a", "json_schema": "{}"}}, "one grammar"),
        ({"prompt": "a", "sampling_params": {"regex": "a", "min_new_tokens": 1}}, "cannot go with regex"),
        ({"prompt": "a", "lora_path": "x"}, "LoRA"),
        ({"prompt": "a", "cache_salt": 5}, "cache_salt"),
        ({"prompt": "a", "temperature": 0}, "sampling_params"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.generate(**arguments)
    assert core.jobs == []
    assert engine.generate("a")["text"] == "ok"


def test_every_setting_reaches_the_job_and_survives_the_pipe(scripted):
    engine, core = scripted()
    shared = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "min_new_tokens": 1}
    shared |= {"frequency_penalty": 0.2, "presence_penalty": 0.3, "repetition_penalty": 1.5}
    params = shared | {"sampling_seed": 9, "logit_bias": {"3": -2}, "stop_token_ids": [4], "speculative": False, "n": 2}
    replies = engine.generate(
        input_ids=list(numpy.arange(3)), sampling_params=params, cache_salt="s", return_logprob=True, top_logprobs_num=2
    )
    job = core.jobs[0]
    assert job.sampling == Sampling(seed=9, logit_bias=[(3, -2.0)], **shared)
    assert (job.prompt, job.max_new_tokens, job.end_tokens) == ([0, 1, 2], 128, [4, END])
    assert (job.top_logprobs, job.cache_salt, job.speculate) == (2, "s", False)
    assert "spec_verify_ct" not in replies[0]["meta_info"]
    engine.generate("a", {"regex": "ok", "n": 2})
    assert wire.encode(("submit", core.jobs)).count(b"/ok/") == 1
    for message in [("submit", core.jobs), ("updates", list(updates(job, core.runs)))]:
        assert wire.decode(wire.encode(message)) == message


def test_nothing_from_a_pipe_or_a_socket_is_unpickled(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    pickled = pickle.dumps(Touch())
    as_weights = wire.encode(("update", (0, (1, None)))) + len(pickled).to_bytes(8) + pickled
    for received in (pickled + b"\n", as_weights):
        with pytest.raises((ValueError, SafetensorError)):
            list(wire.messages(io.BytesIO(received)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("params", [{"top_k": 1}, {"temperature": 1e-7}])
def test_what_leaves_one_token_is_greedy(scripted, params):
    engine, core = scripted()
    engine.generate("a", params)
    assert core.jobs[0].sampling.temperature == 0


def test_tiny_top_p_keeps_one_token_and_the_temperature_for_logprobs(scripted):
    engine, core = scripted()
    engine.generate("a", {"top_p": 1e-50, "temperature": 0.5})
    assert (core.jobs[0].sampling.top_k, core.jobs[0].sampling.temperature) == (1, 0.5)


def test_the_limit_on_alternatives_is_the_samplers():
    assert MAX_ALTERNATIVES == MAX_TOP


def test_the_servers_preferences_lie_beneath_a_request(scripted):
    engine, core = scripted(preferred_sampling_params={"temperature": 0.3, "top_p": 0.5})
    engine.generate("a", {"top_p": 0.9})
    assert (core.jobs[0].sampling.temperature, core.jobs[0].sampling.top_p) == (0.3, 0.9)
    with pytest.raises(LaunchError, match=r"preferred-sampling-params.*top_p"):
        scripted(preferred_sampling_params={"top_p": 5})


def test_a_slow_stop_pattern_fails_only_its_own_request(scripted):
    engine, core = scripted()
    core.runs = [ids("a" * 60), [END]]
    other = engine.generate("x", stream=True)
    with pytest.raises(RequestError, match="takes too long"):
        engine.generate("x", {"stop_regex": r"(.+)(.+)\1\2b", "n": 2})
    assert list(other)[-1]["text"] == "a" * 60


def test_seeds(scripted):
    def seeds(params, **settings):
        engine, core = scripted(**settings)
        engine.generate(["a", "a"], params)
        return [job.sampling.seed for job in core.jobs]

    five, six = seeds({"sampling_seed": 5, "n": 3}), seeds({"sampling_seed": 6, "n": 3})
    assert five[0] == 5 and five[:3] == five[3:] and len({*five, *six}) == 6
    assert len({*seeds({}), *seeds({})}) == 4
    assert seeds({}, random_seed=1) == seeds({}, random_seed=1) != seeds({}, random_seed=2)
    assert seeds({}, default_sampling_seed=42) == [42, 42]
    assert 0 <= seeds({"sampling_seed": -1})[0] < 2**63


def test_lengths(scripted):
    engine, core = scripted()
    nothing = engine.generate("a", {"max_new_tokens": 0})
    assert (nothing["output_ids"], nothing["meta_info"]["finish_reason"]["type"], core.jobs) == ([], "length", [])
    engine.generate("a" * 500, {"max_new_tokens": 100, "min_new_tokens": 50})
    engine.generate("a", {"max_new_tokens": None})
    assert [(job.max_new_tokens, job.sampling.min_new_tokens) for job in core.jobs] == [(12, 12), (511, 0)]
    engine, core = scripted(allow_auto_truncate=True)
    engine.generate("a" * 600)
    assert len(core.jobs[0].prompt) == 511


def test_end_tokens(scripted):
    engine, core = scripted()
    core.runs = [[*ids("a"), 257, *ids("b"), END, *ids("cd")]]
    assert engine.generate("x")["text"] == "ab"
    assert engine.generate("x", {"skip_special_tokens": False, "no_stop_trim": True})["text"] == "a<|start|>b<|end|>"
    assert engine.generate("x", {"ignore_eos": True, "max_new_tokens": 5})["text"] == "abc"
    assert engine.generate("x", {"stop_token_ids": ids("b")})["text"] == "a"
    for skip in (False, True):
        assert engine.generate("x", {"stop": "<|start|>", "skip_special_tokens": skip})["text"] == "a"


def test_acceptance_matches_a_count_by_hand(scripted):
    engine, core = scripted()
    core.runs = [ids("a"), ids("bcd"), ids("e"), ids("fg"), ids("h.ijk")]
    info = engine.generate("x", {"stop": "."})["meta_info"]
    assert {name: value for name, value in info.items() if name.startswith("spec_")} == {
        "spec_verify_ct": 4,
        "spec_accept_length": 9 / 4,
        "spec_num_correct_drafts": 5,
        "spec_num_proposed_drafts": 28,
        "spec_accept_rate": 5 / 28,
        "spec_correct_drafts_histogram": [1, 1, 2],
        "spec_accept_rate_by_depth": [3 / 4, 2 / 4],
        "spec_correct_drafts_by_drafter": {"lookup": 5},
    }
    assert engine.flush_cache(), "the stop string did not end the job"


@pytest.mark.parametrize("incremental", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(scripted, incremental):
    engine, core = scripted(incremental_streaming_output=incremental)
    core.runs = [[token] for token in ids("héllo wörld")] + [[END]]
    options = {"return_logprob": True, "top_logprobs_num": 1, "return_text_in_logprobs": True}
    whole = engine.generate("x", **options)
    assert whole["meta_info"]["output_token_logprobs"][0] == [logprob(0), ids("h")[0], "h"]
    chunks = list(engine.generate(["x", "y"], stream=True, **options))
    for index in (0, 1):
        own = [chunk | chunk["meta_info"] for chunk in chunks if chunk["index"] == index]
        assert [bool(chunk["finish_reason"]) for chunk in own] == [False] * (len(own) - 1) + [True]
        for name in ("text", "output_ids", "output_token_logprobs", "output_top_logprobs"):
            got = [item for chunk in (own if incremental else own[-1:]) for item in chunk[name]]
            assert got == list((whole | whole["meta_info"])[name])


def test_without_a_tokenizer(scripted):
    engine, _ = scripted(folder=None)
    assert engine.generate(input_ids=[1])["output_ids"] == [*ids("ok"), END]
    for arguments in [{"prompt": "a"}, {"input_ids": [1], "sampling_params": {"stop": "a"}}]:
        with pytest.raises(RequestError, match="needs a tokenizer"):
            engine.generate(**arguments)


def test_only_chat_takes_the_models_sampling(scripted):
    hello = [{"role": "user", "content": "hi"}]
    for source, temperatures in [("model", [0.6, 0.2, 1.0]), ("openai", [1.0, 0.2, 1.0])]:
        engine, core = scripted(
            sampling_defaults_of_model={"temperature": 0.6, "top_k": 20.0}, sampling_defaults=source
        )
        engine.chat(hello), engine.chat(hello, {"temperature": 0.2}), engine.generate("hi")
        assert [job.sampling.temperature for job in core.jobs] == temperatures


def test_a_strict_template_from_a_file(scripted, tmp_path):
    template = tmp_path / "strict.jinja"
    source = """{% for m in messages %}
{% if m.role == 'tool' or m.role == 'system' and not loop.first %}{{ raise_exception('out of order') }}{% endif %}
[{{ m.role }}:{{ m.content }}]{% endfor %}{{ mood }}"""
    template.write_text(source, encoding="utf-8-sig", newline="\r\n")
    engine, core = scripted(chat_template=str(template))
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    said = [("developer", "a"), ("user", parts), ("system", "d")]
    engine.chat([{"role": role, "content": content} for role, content in said], None, {"mood": "!"})
    assert TOKENIZER.decode(core.jobs[0].prompt) == "[system:a\n\nd][user:b\nc]!"
    for messages, variables, message in [
        ([{"role": "tool", "content": "a"}], None, "out of order"),
        ([{"role": "user", "content": "a"}], {"chat_template": "{{ 1 }}"}, "may not set chat_template"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "Only text"),
        ([{"role": ["user"], "content": "a"}], None, "role"),
        ([{"role": "user"}], None, "content"),
        ([], None, "empty"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.chat(messages, None, variables)

    template.write_text("{% for m in messages %}")
    for path, message in [(template, "not valid Jinja"), (tmp_path / "absent", "cannot read")]:
        with pytest.raises(LaunchError, match=message):
            scripted(chat_template=str(path))
