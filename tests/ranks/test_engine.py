"""Several ranks on one machine, under `Engine`."""

import json
import subprocess
import sys
import time

import psutil
import pytest
import torch

from forerun import Engine
from forerun.errors import LaunchError, RequestError
from tests import tiny
from tests.api.scripted import eventually
from tests.engine.driving import PINNED_TREE
from tests.ranks import checks
from tests.ranks.checks import EXACT, PROMPTS, engine_and_ranks, prompt_logprobs
from tests.server.launch import ended

SILENCE = 4  # seconds, after which a rank counts as lost


# Verification takes 1 s and drafting next to nothing, so the planner's decisions do not depend on the machine's load.
FAKE_CLOCK_SCRIPT = """
import sys

if "forerun.api.worker" in sys.orig_argv:
    from forerun.runtime import transfer

    class FakeClock:
        seconds = 0.0

        def perf_counter(self):
            self.seconds += 1e-4
            return self.seconds

    def send_after_delay(outbox, manifest, send=transfer.Outbox.send):
        transfer.time.seconds += 1
        return send(outbox, manifest)

    transfer.time, transfer.Outbox.send = FakeClock(), send_after_delay
"""


def test_two_ranks_with_overlap_and_the_planner(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAKE_CLOCK_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)  # The ranks inherit sys.path.
    first, second = tmp_path / "first", tmp_path / "second"
    original = tiny.save_model(first, "qwen2", tokenizer=True)
    tiny.save_model(second, "qwen2", seed=1)
    expected = checks.one_rank(first)
    settings = {"tp_size": 2, "disable_overlap_schedule": False, "watchdog_timeout": 5 * SILENCE}
    with engine_and_ranks(first, **settings) as (engine, ranks):
        assert engine.get_server_info()["speculative_drafters"] == ["NGRAM", "SELF"]
        checks.check_listens_only_on(ranks, "127.0.0.1")
        checks.check_close(engine.generate, expected)
        checks.check_same_tokens(engine.generate, "NGRAM")
        check_grammars(engine)
        check_abort_and_flush(engine)
        check_weight_updates(engine, original, second)
        time.sleep(SILENCE + 1)  # An idle rank is not a lost one.
        checks.check_a_lost_rank_fails_requests(engine, ranks, ranks[1].suspend, "rank 1 was lost: it was silent")


def check_grammars(engine):
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    params = [{"json_schema": json.dumps(schema)}, {"regex": "(ab|cd){5}"}, {"max_new_tokens": 20}]
    record, letters, _ = engine.generate(["a", "b", "c"], params)
    assert isinstance(json.loads(record["text"])["sure"], bool)
    assert len(letters["text"]) == 10 and set(letters["text"]) <= set("abcd")
    with pytest.raises(RequestError):
        engine.generate("a", {"ebnf": "root ::= missing"})


def check_abort_and_flush(engine):
    stream = engine.generate(input_ids=PROMPTS[3], sampling_params={"max_new_tokens": 300, "n": 8}, stream=True)
    assert next(stream)["meta_info"]["cached_tokens"]
    stream.close()
    assert engine.flush_cache(60)
    assert not engine.generate(input_ids=PROMPTS[3], sampling_params={"max_new_tokens": 1})["meta_info"][
        "cached_tokens"
    ]


def check_weight_updates(engine, original, other_folder):
    before = prompt_logprobs(engine.generate)
    with pytest.raises(RequestError, match="not a folder"):
        engine.update_weights_from_disk(other_folder / "absent")
    with pytest.raises(RequestError, match=r"norm.weight is \[3\]"):
        engine.update_weights_from_tensor({"model.norm.weight": torch.ones(3)})
    with pytest.raises(RequestError, match="dense floating-point"):
        engine.update_weights_from_tensor({"model.norm.weight": [1.0]})
    assert prompt_logprobs(engine.generate).equal(before)

    engine.update_weights_from_disk(other_folder)
    checks.check_close(engine.generate, checks.one_rank(other_folder))
    tensors = original.state_dict()
    keys = {name: tensors.pop(name) for name in list(tensors) if "k_proj" in name}  # parts of fused matrices
    engine.update_weights_from_tensor(tensors)
    engine.update_weights_from_tensor(keys)
    assert prompt_logprobs(engine.generate).equal(before)


def test_four_ranks_of_a_hybrid_with_experts(tmp_path):
    tiny.save_model(tmp_path, "qwen3_5_moe")
    expected = checks.one_rank(tmp_path)
    settings = {"tp_size": 4, "speculative_algorithm": "SELF", **PINNED_TREE}
    settings["speculative_draft_model_quantization"] = "unquant"  # no more kernels for four ranks to compile
    with engine_and_ranks(tmp_path, **settings) as (engine, ranks):
        checks.check_close(engine.generate, expected)
        checks.check_same_tokens(engine.generate, "SELF")
        checks.check_a_lost_rank_fails_requests(engine, ranks, ranks[2].kill, "rank 2 was lost: its connection closed")


SCRIPT = """
import json, sys, time
import forerun

engine = forerun.Engine(**json.loads(sys.argv[1]))
reply = engine.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 100, "ignore_eos": True})
print(reply["meta_info"]["spec_accept_length"], flush=True)
time.sleep(600)
"""


def test_a_script_without_a_main_guard_simulates_and_leaves_no_orphans(tmp_path):
    tiny.save_model(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = EXACT | {"model_path": str(tmp_path), "tp_size": 2, "kernel_backend": "torch"}
    settings |= {"speculative_algorithm": "NGRAM", "speculative_simulate_acc_len": 3}
    settings |= {"speculative_simulate_acc_method": "multinomial"}  # which draws lengths, without a seed
    command = [sys.executable, tmp_path / "script.py", json.dumps(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
        try:
            assert 2.2 < float(script.stdout.readline()) < 3.8
            ranks = psutil.Process(script.pid).children()
        finally:
            script.kill()
    assert len(ranks) == 2
    eventually(lambda: all(map(ended, ranks)))


def test_an_engine_is_on_the_first_machine():
    with pytest.raises(LaunchError, match="forerun serve --node-rank"):
        Engine("model", tp_size=2, nnodes=2, node_rank=1, dist_init_addr="127.0.0.1:5000")
