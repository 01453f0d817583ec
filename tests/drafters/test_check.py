"""`forerun check`, on drafts that guess well until their configs are spoilt."""

import json
import re
import shlex
import weakref
from functools import cache

import pytest
import torch
from torch.nn import functional

from forerun.bench.prompts import Encoder, read_prompts
from forerun.cli.main import main
from forerun.engine import assembly
from forerun.engine.verifier import Verifier
from tests import tiny
from tests.drafters import layouts
from tests.engine.driving import job
from tests.tiny import END, VOCABULARY

TOKENS = 21


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    file = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    file.write_text("\n".join(json.dumps({"messages": [{"role": "user", "content": it}]}) for it in ("Hi", "Why so?")))
    return file


@pytest.fixture(scope="module")
def texts(prompts, target, truth):
    """Each prompt's length, and its text with the greedy answer."""
    ids = [Encoder({"model_path": str(target)}).encode(prompt).ids for prompt in read_prompts(prompts)]
    answers = truth([job(0, prompt, TOKENS, [END]) for prompt in ids])
    return [(len(prompt), tuple(prompt + answer.tokens)) for prompt, answer in zip(ids, answers, strict=True)]


@pytest.fixture(scope="module")
def fitted_head(model, texts):
    """One that turns a random draft's final states into these very answers, so that any other states fail."""

    @cache
    def fitted_head(layout):
        pairing = layout(model)
        cases = [
            (pairing.draft.final(text[: root + 1], text[root + 1 : wanted]), text[wanted])
            for start, text in texts
            for root in range(start, len(text))
            for wanted in range(root + 1, min(root + 1 + pairing.depth, len(text)))
        ]
        finals, tokens = torch.stack([final for final, _ in cases]), torch.tensor([token for _, token in cases])
        head = torch.zeros(VOCABULARY, layouts.HIDDEN, requires_grad=True)
        optimizer = torch.optim.Adam([head], 0.1)
        for _ in range(200):
            optimizer.zero_grad()
            functional.cross_entropy(finals @ head.T, tokens).backward()
            optimizer.step()
        return head.detach()

    return fitted_head


@pytest.fixture
def check(target, device, prompts, capsys):
    def check(*flags, status=0, target=target):
        common = (
            f"--device {device} --dtype float32 --cpu-threads 1 --max-new-tokens {TOKENS} --chunked-prefill-size 16"
            " --skip-server-warmup"
        )
        argv = [
            str(target),
            *common.split(),
            "--max-total-tokens=1024",
            "--speculative-draft-model-quantization=unquant",
        ]
        source = [] if "--context" in flags else ["--prompts", str(prompts)]
        assert main(["check", *argv, *source, *flags]) == status
        return "".join(capsys.readouterr())

    return check


@pytest.fixture
def good_draft(model, fitted_head, tmp_path):
    def good_draft(layout, **spoilt):
        pairing = layout(model)
        pairing.draft.tensors["lm_head.weight"] = fitted_head(layout)
        pairing.config = pairing.config | spoilt
        pairing.save(tmp_path)
        shape = ["--speculative-num-steps", "3"] * (pairing.algorithm == "EAGLE3")
        return "--speculative-draft-model-path", str(tmp_path), *shape

    return good_draft


def eagle3(target):
    pairing = layouts.eagle3(target)
    tensors = layouts.eagle3_tensors("midlayer", 3, 0)
    tensors["midlayer.self_attn.q_proj.weight"] *= 3  # so that RoPE matters
    tensors["fc.weight"] *= 0.2  # and attention too
    pairing.draft.tensors, pairing.config = tensors, pairing.config | {"draft_vocab_size": VOCABULARY}
    return pairing


def rates(output):
    return [int(rate) for rate in re.findall(r"^ +\d+ +\d+ +(\d+)%$", output, re.MULTILINE)]


@pytest.mark.parametrize(("layout", "depth"), [(eagle3, 3), (layouts.dflash, 4)])
def test_a_good_draft(check, good_draft, texts, layout, depth):
    output = check(*good_draft(layout), "--no-speculative-adaptive")
    assert rates(output) == [100] * depth
    assert f"it gives {depth + 1}.00 tokens a step" in output
    assert float(re.search(r"tokens/s: ([\d.]+) tokens a step", output)[1]) > depth
    assert f"all {sum(len(text) - start for start, text in texts)} equal" in output
    assert "speed-up" in output
    assert "tokens a step with" not in output
    assert "None of the usual causes helps" in check(*good_draft(layout), "--try-all")


@pytest.mark.parametrize(
    ("layout", "spoilt", "remedy"),
    [
        (eagle3, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}}, {"taps": [2, 4, 5]}),
        (eagle3, {"rope_theta": 50.0}, {"rope_theta": 10000}),
        (eagle3, {"norm_before_residual": True}, {"norm_before_residual": False}),
        (eagle3, {"norm_output": True}, {"norm_output": False}),
        (eagle3, {"norm_output": True, "rope_theta": 50.0}, {"norm_output": False, "rope_theta": 10000}),
        (layouts.dflash, {"target_layer_ids": [0, 4]}, {"taps": [2, 6]}),
        (layouts.dflash, {"rope_scaling": {"rope_type": "default", "rope_theta": 20.0}}, {"rope_theta": 1e6}),
        (layouts.dspark_of_rank_zero, {"sample_from_anchor": False}, {"sample_from_anchor": True}),
    ],
)
def test_it_prints_the_flag_that_helps(check, good_draft, layout, spoilt, remedy):
    flags = good_draft(layout, **spoilt)
    name, value = shlex.split(re.search(r"Launch with:\s+(.*)", check(*flags, "--try-all"))[1])
    assert json.loads(value) == remedy
    assert set(rates(check(*flags, name, value))) == {100}


@pytest.mark.parametrize("layout", [layouts.eagle, layouts.dflash2, layouts.standalone])
def test_a_draft_that_nothing_helps(check, pair, layout):
    output = check("--speculative-draft-model-path", pair(layout).settings["speculative_draft_model_path"])
    assert "Acceptance is poor" in output
    assert "may be for another model" in output
    assert "Launch with" not in output


def test_a_target_whose_rope_no_draft_could_have(check, tmp_path):
    """Qwen3.5 rotates a quarter of each head."""
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    tiny.save_model(tmp_path / "target", "qwen3_5", tokenizer=True, rope_parameters=rope)
    (tmp_path / "config.json").write_text(json.dumps(layouts.LLAMA | {"draft_vocab_size": 99, "taps": [0, 1, 2]}))
    draft = "--speculative-draft-model-path", str(tmp_path), "--speculative-draft-load-format", "dummy"
    output = check(*draft, "--no-speculative-adaptive", "--count", "1", target=tmp_path / "target")
    assert "with RoPE base 10,000,000" in output
    assert "with the target's RoPE scaling" in output


def test_modules_are_tried_chained(check):
    assert "with modules chained" in check("--enable-multi-layer-eagle")


@pytest.mark.parametrize("temperature", ["0", "0.9"])
@pytest.mark.parametrize("algorithm", ["SELF", "STANDALONE"])
def test_the_target_is_always_right_about_itself(check, target, algorithm, temperature):
    draft = ["--speculative-draft-model-path", str(target)] * (algorithm == "STANDALONE")
    flags = "--speculative-algorithm", algorithm, "--speculative-num-steps", "5", "--temperature", temperature
    assert rates(check(*draft, *flags, "--context", "40")) == [100] * 5


def test_the_target_is_loaded_twice_and_never_held_twice(check, good_draft, monkeypatch):
    loaded, load_target = [], assembly.load_target

    def load(*arguments):
        assert not any(earlier() for earlier in loaded)
        model = load_target(*arguments)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(assembly, "load_target", load)
    assert "Launch with" in check(*good_draft(eagle3, rope_theta=50.0))
    assert len(loaded) == 2


def test_different_tokens_fail_the_check(check, monkeypatch):
    run = Verifier.run

    def heated(self, *arguments):
        if self.speculator.lineup.drafters:
            self.state.tables.temperature.fill_(5)
        return run(self, *arguments)

    monkeypatch.setattr(Verifier, "run", heated)
    assert "DIFFERENT TOKENS: answer 1" in check("--speculative-algorithm", "NGRAM", status=1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--speculative-algorithm NONE", "nothing to check"),
        ("--speculative-simulate-acc-len 2", "cannot be checked"),
        ("--count 0", "--count"),
        ("--temperature -1", "--temperature"),
        ("--context 600", "600 tokens"),
        ("--prompts /no/such/file", "cannot read prompts"),
    ],
)
def test_bad_input(check, flags, words):
    assert words in check(*flags.split(), status=1)
