"""Engine on a real core."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
import transformers

import forerun
from forerun.api.tokenizer import Tokenizer
from forerun.errors import LaunchError, RequestError
from tests.api.families import FAMILIES
from tests.api.scripted import TOKENIZER, ids
from tests.tiny import save_model

SEEDED = {"sampling_seed": 3, "max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder, tokenizer=True, dtype=torch.float32)


@pytest.fixture(scope="module")
def engine(checkpoint):
    # A fixed tree, because the planner may rightly decide that guessing does not pay for so small a model.
    settings = {"dtype": "float32", "max_total_tokens": 4096, "cpu_threads": 1, "speculative_adaptive": False}
    with forerun.Engine(model_path=checkpoint[0], speculative_algorithm="NGRAM", **settings) as engine:
        yield engine


def test_output_logprobs_are_after_penalties_and_temperature(engine, checkpoint):
    params = SEEDED | {"temperature": 0.5, "repetition_penalty": 1.3}
    reply = engine.generate("Hello", params, return_logprob=True, top_logprobs_num=3)
    tokens, info = reply["output_ids"], reply["meta_info"]
    assert reply["text"] == TOKENIZER.decode(tokens, skip_special_tokens=True)
    logits = checkpoint[1](torch.tensor([ids("Hello") + tokens])).logits[0, 4:-1].detach()
    penalize = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for count in range(1, 12):
        logits[count] = penalize(torch.tensor([tokens[:count]]), logits[count, None])
    truth = (logits / 0.5).log_softmax(-1)
    got = [entry[0] for entry in info["output_token_logprobs"]]
    assert got == pytest.approx(truth[range(12), tokens].tolist(), abs=1e-3)
    assert [[entry[1] for entry in row] for row in info["output_top_logprobs"]] == truth.topk(3).indices.tolist()


def test_prompt_logprobs_are_the_models_own(engine, checkpoint):
    prompt = ids("Hello there")
    truth = checkpoint[1](torch.tensor([prompt])).logits[0].detach().log_softmax(-1)
    options = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7, 9]}
    for start, wanted in [(0, 0), (4, 1), (10, 0), (11, 1)]:
        reply = engine.generate(None, SEEDED | {"max_new_tokens": wanted}, prompt, logprob_start_len=start, **options)
        info = reply["meta_info"]
        assert len(reply["output_ids"]) == info["completion_tokens"] == wanted
        assert [entry[1] for entry in info["input_token_logprobs"]] == prompt[start:]
        own = [None, *truth[range(start, 10), prompt[start + 1 :]].tolist()][: 11 - start]
        assert [entry[0] for entry in info["input_token_logprobs"]] == pytest.approx(own, abs=1e-3)
        top = [[entry[1] for entry in row] for row in info["input_top_logprobs"][1:]]
        assert top == truth[start:10].topk(2).indices.tolist()
        rows = info["input_token_ids_logprobs"][1:] + info["output_token_ids_logprobs"]
        watched = truth[min(start, 10) : 10 + wanted, [7, 9]].flatten().tolist()
        assert [entry[0] for row in rows for entry in row] == pytest.approx(watched, abs=1e-3)


def test_grammars_hold_and_speculation_changes_nothing(engine, monkeypatch):
    monkeypatch.setattr("forerun.engine.grammar_budget.thread_time", lambda: 0.0)  # A slow grammar loses its drafts.
    fields = {"name": {"type": "string", "maxLength": 4}, "kind": {"enum": ["alpha", "omega"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for grammar, check in [
        ({"json_schema": json.dumps(schema)}, lambda text: jsonschema.validate(json.loads(text), schema) is None),
        ({"regex": r"call \d{3}/[a-c]{2}"}, re.compile(r"call [0-9]{3}/[a-c]{2}").fullmatch),
        ({"ebnf": 'root ::= "answer: " ("yes" | "no")'}, {"answer: yes", "answer: no"}.__contains__),
    ]:
        params = grammar | {"sampling_seed": 1, "n": 3}
        fast, plain = (engine.generate("a", params | {"speculative": on}) for on in (True, False))
        assert [reply["output_ids"] for reply in fast] == [reply["output_ids"] for reply in plain]
        for reply in fast:
            assert check(reply["text"]) and reply["meta_info"]["finish_reason"]["type"] == "stop"
            assert reply["meta_info"]["spec_correct_drafts_by_drafter"]["GRAMMAR"] > 0


def test_a_grammar_governs_the_very_next_token_after_the_reasoning(tmp_path):
    save_model(tmp_path)
    tokenizer = FAMILIES["qwen"]()
    tokenizer.save_pretrained(tmp_path)
    # Left alone it would write only these, and lookup guesses them past the end of the reasoning too.
    bias = dict.fromkeys(tokenizer.encode("a</think>"), 100) | dict.fromkeys(ids("\n"), -100)
    params = {"regex": "b[0-9]", "logit_bias": bias, "temperature": 5, "sampling_seed": 0, "n": 16}
    messages = [{"role": "user", "content": "<think>\n" + "a</think>aa</think></think>" * 3}]
    settings = {"max_total_tokens": 4096, "cpu_threads": 1, "speculative_adaptive": False}
    with forerun.Engine(tmp_path, speculative_algorithm="NGRAM", **settings) as engine:
        fast, plain = (engine.chat(messages, params | {"speculative": on}, {"opened": True}) for on in (True, False))
    assert [reply["output_ids"] for reply in fast] == [reply["output_ids"] for reply in plain]
    assert all(re.fullmatch("a*</think>b[0-9]", reply["text"]) for reply in fast)
    assert any(reply["meta_info"]["spec_correct_drafts_by_drafter"].get("NGRAM") for reply in fast)


def test_a_grammar_that_only_the_core_can_refuse(engine):
    with pytest.raises(RequestError, match=r"grammar cannot be enforced.*no_such_token"):
        engine.generate(["a", "b"], [{"ebnf": "start: <no_such_token>"}, {"max_new_tokens": None, "ignore_eos": True}])
    assert engine.flush_cache()


def test_weights_are_replaced_in_place(engine, checkpoint, tmp_path):
    def first_logprob():
        info = engine.generate("Hello " * 8, {"max_new_tokens": 1}, return_logprob=True, token_ids_logprob=[5])
        return pytest.approx(info["meta_info"]["output_token_ids_logprobs"][0][0][0], abs=1e-3)

    def truth(model):
        return model(torch.tensor([ids("Hello " * 8)])).logits[0, -1].log_softmax(-1)[5].item()

    other = save_model(tmp_path, seed=1, dtype=torch.float32)
    assert first_logprob() == truth(checkpoint[1])
    engine.update_weights_from_tensor(list(other.named_parameters()), load_format=None, weight_version="1")
    assert first_logprob() == truth(other)
    with pytest.raises(RequestError, match="lm_head"):
        engine.update_weights_from_tensor(checkpoint[1].state_dict() | {"lm_head.weight": torch.zeros(2, 2)})
    with pytest.raises(RequestError, match="absent"):
        engine.update_weights_from_disk(tmp_path / "absent")
    with pytest.raises(RequestError, match="load_format"):
        engine.update_weights_from_disk(checkpoint[0], "dummy")
    assert first_logprob() == truth(other) and engine.get_model_info()["weight_version"] == "1"
    engine.update_weights_from_disk(checkpoint[0])
    assert first_logprob() == truth(checkpoint[1])


def test_threads_tasks_batches_and_streams_agree(engine):
    prompts = ["one", "two two", "three three three", "4"]
    alone = [engine.generate(prompt, SEEDED)["output_ids"] for prompt in prompts]
    assert [reply["output_ids"] for reply in engine.generate(prompts, SEEDED, image_data=[None] * 4)] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: engine.generate(prompt, SEEDED)["output_ids"], prompts)) == alone

    async def notebook():
        replies = await asyncio.gather(*(engine.async_generate(prompt, SEEDED) for prompt in prompts[:2]))
        streamed = [chunk async for chunk in await engine.async_generate(prompts[2], SEEDED, stream=True)]
        return [reply["output_ids"] for reply in (*replies, streamed[-1], engine.generate(prompts[3], SEEDED))]

    assert asyncio.run(notebook()) == alone


def test_the_speculation_switch_changes_only_the_counts(engine):
    params = {"temperature": 0, "max_new_tokens": 40, "logit_bias": dict.fromkeys(ids("a"), 100)}
    fast, plain = engine.generate(["aaaa"] * 2, [params, params | {"speculative": False}])
    assert fast["text"] == plain["text"] == "a" * 40
    assert fast["meta_info"]["spec_num_correct_drafts"] > 0
    assert "spec_verify_ct" not in plain["meta_info"]


def test_the_last_position_is_usable_and_a_flush_empties_the_cache(engine):
    def ask():
        return engine.generate("a" * 508, {"ignore_eos": True})["meta_info"]

    assert ask()["finish_reason"] == {"type": "length", "length": 4}
    assert ask()["cached_tokens"] > 0
    assert engine.flush_cache()
    assert ask()["cached_tokens"] == 0


def test_a_launch_error_reaches_the_caller(tmp_path):
    with pytest.raises(LaunchError, match="absent"):
        forerun.Engine(model_path=tmp_path / "absent")


def test_a_checkpoint_runs_no_code_unless_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    save_model(tmp_path, tokenizer=True)
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"from transformers import LlamaConfig, PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): ...\nclass Config(LlamaConfig): ..."
    )
    for name, classes in [
        ("config.json", {"AutoConfig": "own.Config"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "own.Own"]}),
    ]:
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | {"auto_map": classes}))
    forerun.Engine(tmp_path, kernel_backend="torch", max_total_tokens=1024, speculative_algorithm="NONE").shutdown()
    assert not ran.exists()
    Tokenizer.load(str(tmp_path), trust_remote_code=True)
    assert ran.exists()


def test_a_script_needs_no_guard_or_optional_package_and_exits_cleanly_in_mid_answer(checkpoint):
    script = f"""
import sys
import forerun.cli.serve
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["fastapi", "pydantic", "uvicorn", "rich", "prometheus_client", "llguidance"]))
engine = forerun.Engine(model_path={str(checkpoint[0])!r}, kernel_backend="torch", max_total_tokens=1024,
                        speculative_adaptive=False)
stream = engine.generate("a", {{"ignore_eos": True, "max_new_tokens": 500}}, stream=True)
print(next(stream)["meta_info"]["prompt_tokens"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    assert "Traceback" not in done.stderr
