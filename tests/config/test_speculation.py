import random

import pytest

from forerun.errors import LaunchError
from tests.config.facts import CPU, GIB, facts, resolved, settings

LLAMA = {"architecture": "LlamaForCausalLM"}


def shape(s):
    return s.speculative_num_steps, s.speculative_eagle_topk, s.speculative_num_draft_tokens


@pytest.mark.parametrize(
    ("found", "given", "drafters"),
    [
        (facts(), {}, ("NGRAM", "SELF")),
        (facts(weight_bytes=50 * GIB), {}, ("NGRAM",)),
        (facts(CPU), {}, ("NGRAM", "SELF")),
        (facts(CPU), {"dtype": "float32"}, ("NGRAM",)),
        (facts(mtp_modules=1), {}, ("NGRAM", "NEXTN")),
        (facts(draft="DSPARK", mtp_modules=1), {}, ("NGRAM", "DSPARK")),
        (facts(draft="STANDALONE"), {"algorithm": "none"}, ()),
        (facts(), {"algorithm": "self"}, ("SELF",)),
        (facts(mtp_modules=1), {"algorithm": "EAGLE"}, ("NEXTN",)),
        (
            facts(draft="STANDALONE", mtp_modules=1),
            {"algorithm": "NEXTN", "speculative_draft_model_path": "m"},
            ("NEXTN",),
        ),
        (facts(draft="EAGLE3"), {"algorithm": "EAGLE"}, ("EAGLE3",)),
        (facts(draft="EAGLE"), {"algorithm": "EAGLE3"}, ("EAGLE",)),
        (facts(plugins=("echo",)), {"algorithm": "Echo"}, ("echo",)),
    ],
)
def test_which_drafters_run(found, given, drafters):
    assert settings(found, **given).speculative_drafters == drafters


@pytest.mark.parametrize(
    ("found", "given", "expected"),
    [
        (facts(), {}, (7, 4, 32)),
        (facts(), {"eagle_topk": 1}, (7, 1, 32)),
        (facts(), {"algorithm": "SELF"}, (7, 4, 32)),
        (facts(), {"algorithm": "NONE", "num_steps": 3}, (0, 1, 1)),
        (facts(), {"algorithm": "NGRAM"}, (1, 10, 12)),
        (facts(draft="STANDALONE", **LLAMA), {"algorithm": "STANDALONE"}, (3, 1, 4)),
        (facts(draft="EAGLE3", **LLAMA), {"algorithm": "EAGLE3"}, (5, 4, 8)),
        (facts(draft="EAGLE3", **LLAMA), {}, (7, 4, 32)),
        (facts(draft="EAGLE3", **LLAMA), {"algorithm": "EAGLE3", "eagle_topk": 1}, (3, 1, 4)),
        (facts(draft="EAGLE3"), {"algorithm": "EAGLE3"}, (3, 1, 4)),
        (facts(draft="EAGLE3"), {"algorithm": "EAGLE3", "num_steps": 5}, (5, 1, 6)),
        (facts(draft="EAGLE3"), {"algorithm": "EAGLE3", "num_draft_tokens": 8}, (7, 1, 8)),
        (facts(draft="EAGLE3"), {"algorithm": "EAGLE3", "eagle_topk": 4}, (3, 4, 8)),
        (facts(draft="EAGLE3"), {"algorithm": "EAGLE3", "num_steps": 5, "num_draft_tokens": 32}, (5, 4, 32)),
        (
            facts(draft="EAGLE"),
            {"algorithm": "EAGLE", "num_steps": 2, "eagle_topk": 1, "num_draft_tokens": 9},
            (2, 1, 3),
        ),
    ],
)
def test_shapes(found, given, expected):
    assert shape(settings(found, **given)) == expected


@pytest.mark.parametrize(
    ("method", "own", "given", "block", "expected"),
    [
        ("DFLASH", None, {}, 16, (1, 1, 16)),
        ("DFLASH", 10, {"num_steps": 3}, 10, (1, 1, 10)),
        ("DFLASH", 10, {"num_draft_tokens": 8}, 8, (1, 1, 8)),
        ("DFLASH", 10, {"speculative_dflash_block_size": 4}, 4, (1, 1, 4)),
        ("DFLASH", 10, {"eagle_topk": 4, "num_draft_tokens": 48}, 10, (1, 4, 48)),
        ("DFLASH", 64, {}, 33, (1, 1, 33)),
        ("DSPARK", None, {}, 7, (1, 1, 8)),
        ("DSPARK", None, {"num_draft_tokens": 5}, 4, (1, 1, 5)),
        ("DSPARK", 5, {}, 5, (1, 1, 6)),
        ("DSPARK", 5, {"speculative_dspark_block_size": 3}, 3, (1, 1, 4)),
        ("DFLASH", 10, {"algorithm": "AUTO", "num_draft_tokens": 8}, 10, (7, 4, 8)),
    ],
)
def test_blocks(method, own, given, block, expected):
    s = settings(facts(draft=method, block=own), **{"algorithm": method} | given)
    assert (s.speculative_block_size, shape(s)) == (block, expected)


@pytest.mark.parametrize(
    ("found", "given", "message"),
    [
        (facts(), {"algorithm": "EGALE3"}, "did you mean EAGLE3"),
        (facts(), {"algorithm": "DFLASH"}, "needs --speculative-draft-model-path"),
        (facts(), {"algorithm": "NEXTN"}, "needs MTP modules"),
        (facts(draft="DSPARK"), {"algorithm": "DFLASH"}, "holds a DSPARK draft"),
        (facts(draft="STANDALONE"), {"algorithm": "EAGLE"}, "holds a STANDALONE draft"),
        (facts(draft="DFLASH"), {"algorithm": "DFLASH", "block_size": 8, "num_draft_tokens": 16}, "chain of 8 rows"),
        (facts(draft="DSPARK", block=7), {"algorithm": "DSPARK", "num_draft_tokens": 7}, "chain of 8 rows"),
        (facts(draft="DFLASH"), {"block_size": 1}, "from 2 to 33"),
        (facts(draft="DFLASH"), {"draft_window_size": 8}, "at least the block's 16"),
        (facts(environment={"SGLANG_SIMULATE_ACC_LEN": "four"}), {}, "SGLANG_SIMULATE_ACC_LEN must be"),
        (facts(environment={"SGLANG_SIMULATE_ACC_METHOD": "x"}), {}, "SGLANG_SIMULATE_ACC_METHOD must be"),
    ],
)
def test_refusals(found, given, message):
    with pytest.raises(LaunchError, match=message):
        resolved(found, **given)


@pytest.mark.parametrize(
    ("draft", "kernels", "expected"),
    [(None, "triton", "int4"), (None, "torch", "int4"), ("EAGLE", "triton", "int8"), ("EAGLE", "torch", "unquant")],
)
def test_draft_precision(draft, kernels, expected):
    assert settings(facts(draft=draft), kernel_backend=kernels).speculative_draft_model_quantization == expected


def test_simulation_comes_from_the_environment_beneath_the_flags():
    found = facts(environment={"SGLANG_SIMULATE_ACC_LEN": "2.5", "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token"})
    result = resolved(found)
    s = result.settings
    assert (s.speculative_simulate_acc_len, s.speculative_simulate_acc_token_mode) == (2.5, "real-draft-token")
    assert not s.speculative_adaptive and "output is false" in result.warnings[0]
    assert settings(found, speculative_simulate_acc_len=4).speculative_simulate_acc_len == 4
    for off in ({"speculative_simulate_acc_len": -1}, {"algorithm": "NONE"}):
        assert settings(found, **off).speculative_simulate_acc_len is None


def test_any_partial_shape_is_completed_within_the_limits_and_never_changed_in_silence():
    generator = random.Random(0)
    completed = 0
    for _ in range(400):
        method = generator.choice(["STANDALONE", "EAGLE3", "DFLASH", "DSPARK", "NGRAM", "SELF"])
        found = facts(draft=None if method in ("NGRAM", "SELF") else method, block=generator.choice([None, 7, 16]))
        values = {"num_steps": [1, 3, 32], "eagle_topk": [1, 4, 127], "num_draft_tokens": [2, 8, 17, 128]}
        given = {name: generator.choice([None, *choices]) for name, choices in values.items()}
        try:
            result = resolved(found, algorithm=generator.choice([method, "AUTO"]), **given)
        except LaunchError:
            assert method in ("DFLASH", "DSPARK") and given["num_draft_tokens"]
            continue
        steps, topk, tokens = shape(result.settings)
        assert 1 <= steps <= 32 and topk >= 1 and 2 <= tokens <= 128
        for (name, asked), value in zip(given.items(), (steps, topk, tokens), strict=True):
            assert asked in (None, value) or result.decisions[f"speculative_{name}"].warn
        completed += 1
    assert completed > 300
