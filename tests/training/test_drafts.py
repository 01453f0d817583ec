"""Short runs of each method. Their drafts are served, and loaded by the packages of the methods' authors."""

import json
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun.cli.main import main
from tests import tiny
from tests.drafters.watching import served_chain
from tests.engine.driving import job, start, together

METHODS = ["EAGLE3", "DFLASH", "DSPARK"]
STEPS = {"EAGLE3": 60, "DFLASH": 150, "DSPARK": 60}
GUESSES = 3


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    @cache
    def trained(algorithm, steps):
        folder = tmp_path_factory.mktemp(algorithm)
        vocabulary = 224 if algorithm == "EAGLE3" else None
        assert main(command(folder, algorithm=algorithm, steps=steps, draft_vocab_size=vocabulary)) == 0
        return folder

    return trained


def summary(draft):
    return json.loads((draft / "training.json").read_text())


def served(target, prompts, draft, **settings):
    """The answers to the held-out prompts, and their tokens per step."""
    tokenizer, rows = AutoTokenizer.from_pretrained(target), prompts.read_text().splitlines()
    messages = [
        [{"role": "user", "content": json.loads(rows[n - 1])["prompt"]}] for n in summary(draft)["held_out_lines"]
    ]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with closing(start(target, "cpu", speculative_draft_model_path=str(draft), **settings)) as core:
        answers = together(core, [job(n, prompt, 48, [tiny.END], None) for n, prompt in enumerate(ids)])
    runs = [run for answer in answers for run in answer.runs]
    return [answer.tokens for answer in answers], sum(runs) / len(runs)


def chain(algorithm):
    steps = {"speculative_num_steps": GUESSES} if algorithm == "EAGLE3" else {}
    return {"speculative_algorithm": algorithm, "speculative_adaptive": False, "speculative_eagle_topk": 1, **steps}


@pytest.mark.parametrize("algorithm", METHODS)
def test_a_trained_draft_serves_as_estimated_and_beats_an_untrained_one(trained, target, prompts, algorithm):
    draft = trained(algorithm, STEPS[algorithm])
    tokens, rate = served(target, prompts, draft, **chain(algorithm))
    same_tokens, untrained = served(target, prompts, trained(algorithm, 0), **chain(algorithm))
    assert tokens == same_tokens
    assert rate > 1.3 * untrained
    assert rate == pytest.approx(summary(draft)["tokens_per_step"], rel=0.05)


def test_the_folder_alone_is_enough_to_serve(trained, target):
    draft = trained("DSPARK", STEPS["DSPARK"])
    assert {file.name for file in draft.iterdir()} == {"config.json", "model.safetensors", "README.md", "training.json"}
    assert str(target.parent) not in (draft / "README.md").read_text() + (draft / "training.json").read_text()
    with closing(start(target, "cpu", speculative_draft_model_path=str(draft), speculative_adaptive=False)) as core:
        assert core.settings.speculative_drafters == ("NGRAM", "DSPARK")


def load_oracle(kind, draft):
    """Not `from_pretrained`, which under transformers 5 leaves the RoPE tables of SpecForge's EAGLE3 unset."""
    oracle = kind(kind.config_class.from_pretrained(draft)).float()
    missing, unexpected = oracle.load_state_dict(load_file(draft / "model.safetensors"), strict=False)
    assert set(missing) <= {"embed_tokens.weight"} and not unexpected
    return oracle.eval()


def eagle3_logits(draft, model, states, text, guessed):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    oracle, rows, cache, logits = load_oracle(LlamaForCausalLMEagle3, draft), len(text) - 1, [[], []], []
    layers = oracle.config.eagle_config["eagle_aux_hidden_state_layer_ids"]
    state = oracle.project_hidden_states(torch.cat([states[layer + 1] for layer in layers], 2))
    for depth in range(GUESSES):
        embedded = model.model.embed_tokens(torch.tensor([(text + guessed)[1 + depth :][:rows]]))
        mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
        state = oracle.backbone(embedded, state, cache, mask, torch.arange(rows)[None])
        logits.append(oracle.compute_logits(state)[0, -1])
    columns = torch.stack(logits).argmax(1)
    assert tuple((columns + oracle.d2t[columns]).tolist()) == guessed
    assert torch.equal(oracle.t2d.nonzero()[:, 0], torch.arange(len(oracle.d2t)) + oracle.d2t)
    return torch.stack(logits)


def block_states(oracle, model, states, text):
    block = torch.tensor([[text[-1]] + [oracle.mask_token_id] * (oracle.block_size - 1)])
    return oracle(
        position_ids=torch.arange(len(text) - 1 + oracle.block_size)[None],
        noise_embedding=model.model.embed_tokens(block),
        target_hidden=torch.cat([states[layer + 1] for layer in oracle.target_layer_ids], 2),
    )


def dflash_logits(draft, model, states, text, guessed):
    from dflash.model import DFlashDraftModel

    return model.lm_head(block_states(load_oracle(DFlashDraftModel, draft), model, states, text))[0, 1:]


def dspark_logits(draft, model, states, text, guessed):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    oracle, previous = load_oracle(DSparkDraftModel, draft), torch.tensor([text[-1:] + guessed[:-1]])
    final = block_states(oracle, model, states, text)
    return oracle.apply_logits_head(model.lm_head(final), prev_token_ids=previous, hidden_states=final)[0]


@pytest.mark.skipif(not all(map(find_spec, ("dflash", "specforge"))), reason="needs the packages of oracles.txt")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("algorithm", "theirs"), [("EAGLE3", eagle3_logits), ("DFLASH", dflash_logits), ("DSPARK", dspark_logits)]
)
def test_the_authors_packages_load_it_and_give_the_served_logits(trained, target, monkeypatch, algorithm, theirs):
    draft, cores = trained(algorithm, STEPS[algorithm]), []

    def launch(**settings):
        cores.append(start(target, "cpu", **settings))
        return cores[0]

    pairing = SimpleNamespace(algorithm=algorithm, depth=GUESSES, settings={"speculative_draft_model_path": str(draft)})
    text, guessed, ours = served_chain(launch, pairing, list(range(40, 61)), monkeypatch)
    cores[0].close()
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(ours, theirs(draft, model, states, text, guessed), atol=1e-3, rtol=1e-4)
