"""The trainers' own packages build and save a draft. Its served logits, and the reference's, must be theirs."""

import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from tests import tiny
from tests.drafters import layouts, reference
from tests.drafters.layouts import BLOCK, HIDDEN, LLAMA, MASK, QWEN3, RANK, REDUCED, SLIDING, Pairing
from tests.drafters.watching import served_chain
from tests.tiny import VOCABULARY

if not all(map(find_spec, ("dflash", "eagle", "specforge", "speculators"))):
    pytest.skip("needs the packages of oracles.txt", allow_module_level=True)

# The models of speculators take one type from its data loader, which would import a whole training stack.
sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
pytestmark = pytest.mark.filterwarnings("ignore")

PROMPT = [token * 7 % 251 for token in range(21)]


@pytest.fixture(autouse=True)
def eager():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def serve(launch, model, tmp_path, monkeypatch):
    """Serves what the package saves. Returns the text, its chain of guesses, and a judge of the package's logits."""

    def serve(oracle, algorithm, kind, depth=3, **how):
        oracle.save_pretrained(tmp_path)
        draft = kind(model, load_file(tmp_path / "model.safetensors"), **how)
        pairing = Pairing(algorithm, draft, None, {"speculative_draft_model_path": str(tmp_path)}, depth)
        return judged(pairing, *served_chain(launch, pairing, PROMPT, monkeypatch))

    return serve


def judged(pairing, text, chain, served):
    def judge(expected):
        ours = torch.stack([pairing.draft.outputs(text, chain[:depth]) for depth in range(pairing.depth)])
        torch.testing.assert_close(served, expected, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)

    return SimpleNamespace(text=text, chain=chain, judge=judge, draft=pairing.draft)


def configured(config_class, fields):
    return config_class(**{key: value for key, value in fields.items() if key != "model_type"})


def tapped(model, text, entering):
    return torch.cat([model.states(text)[layer] for layer in entering], 1)[None]


def causal_mask(rows):
    return torch.full((1, 1, rows, rows), -torch.inf).triu(1)


def with_vocabulary(oracle):
    for name, tensor in layouts.reduced_vocabulary().items():
        oracle.get_buffer(name).copy_(tensor)
    return oracle


def test_eagle(serve, model):
    from eagle.model.cnets import Model

    config = configured(LlamaConfig, LLAMA | {"max_position_embeddings": 64})
    saved = config.to_json_string()
    config.rope_scaling = None
    oracle = tiny.randomise(Model(config), 1)

    def save(folder):
        (folder / "config.json").write_text(saved)
        layouts.save_file(oracle.state_dict(), folder / "model.safetensors")

    run = serve(SimpleNamespace(save_pretrained=save), "EAGLE", reference.Eagle)
    features = tapped(model, run.text, [-1])
    for depth in range(3):
        out = oracle(features, torch.tensor([run.text[1:] + run.chain[:depth]]))
        features = torch.cat([features, out[:, -1:]], 1)
    run.judge(features[0, -3:] @ model.head.T)


@pytest.mark.parametrize(
    ("config", "how"),
    [
        ({}, {"taps": (2, 4, 5)}),
        (
            {"fc_norm": True, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 6]}, "head_dim": 32}
            | {"rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}},
            {"taps": (1, 4, 7), "theta": 900.0, "stretch": 4},
        ),
    ],
)
def test_specforge_eagle3(serve, model, config, how):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    config = configured(LlamaConfig, LLAMA | {"draft_vocab_size": len(REDUCED), "max_position_embeddings": 64} | config)
    oracle = with_vocabulary(tiny.randomise(LlamaForCausalLMEagle3(config, attention_backend="sdpa"), 1))
    run = serve(oracle, "EAGLE3", reference.Eagle3, **how)
    # Its training-time test: every pass moves the tokens left by one, and its last row is the draft's next.
    rows, cache, logits = len(PROMPT), [[], []], []
    state = oracle.project_hidden_states(tapped(model, run.text, how["taps"]))
    for depth in range(3):
        embedded = oracle.embed_input_ids(torch.tensor([(run.text + run.chain)[1 + depth :][:rows]]))
        state = oracle.backbone(embedded, state, cache, causal_mask(rows), torch.arange(rows)[None])
        logits.append(oracle.compute_logits(state)[0, -1])
    run.judge(torch.stack(logits))


def speculator(kind, layer_config, **fields):
    import speculators

    layer_config._attn_implementation = "eager"
    proposal = speculators.proposals.greedy.GreedyTokenProposalConfig()
    verifier = speculators.VerifierConfig(name_or_path=None, architectures=[])
    general = speculators.SpeculatorsConfig(
        algorithm=kind, proposal_methods=[proposal], default_proposal_method="greedy", verifier=verifier
    )
    config = speculators.SpeculatorModelConfig.registry[kind](
        transformer_layer_config=layer_config, speculators_config=general, **fields
    )
    oracle = tiny.randomise(speculators.SpeculatorModel.registry[kind](config), 1)
    return with_vocabulary(oracle) if oracle.use_draft_vocab else oracle


@pytest.mark.parametrize(
    ("layer", "config", "how"),
    [
        (
            configured(LlamaConfig, LLAMA),
            {"fc_norm": True, "norm_output": True},
            {"norm_output": True, "taps": (2, 4, 5)},
        ),
        (
            configured(Qwen3Config, QWEN3 | {"num_hidden_layers": 2}),
            {"norm_before_fc": True, "norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [1, 2, 3, 5, 7]},
            {"norm_before_residual": True, "taps": (1, 2, 3, 5, 7), "windows": (None, None)},
        ),
    ],
)
def test_speculators_eagle3(serve, model, layer, config, how):
    oracle = speculator("eagle3", layer, draft_vocab_size=len(REDUCED), **config)
    run, logits = serve(oracle, "EAGLE3", reference.Eagle3, **how), []
    oracle.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0, len(PROMPT) - 1]))
    tokens = torch.tensor([run.text[1:] + run.chain[:2]])
    features = torch.nn.functional.pad(tapped(model, run.text, how["taps"]), (0, 0, 0, 2))
    oracle(features, tokens, torch.zeros_like(tokens))
    run.judge(torch.stack(logits))


@pytest.mark.parametrize("layout", [layouts.nextn, layouts.multi_layer])
def test_mtp_modules(launch, pair, model, monkeypatch, layout):
    """No package has MiMo's module. This one differs only in the order of its inputs and in its attention."""
    from speculators.models.mtp.model_definitions import Qwen3MTPLayer

    config = configured(
        Qwen3Config, QWEN3 | {"head_dim": 16, "attention_bias": True, "rope_theta": layouts.TARGET_THETA}
    )
    config._attn_implementation = "eager"
    run = judged(pair(layout), *served_chain(launch, pair(layout), PROMPT, monkeypatch))
    features, logits = tapped(model, run.text, [-1]), []
    for depth in range(3):
        index = depth * (layout is layouts.multi_layer)
        oracle, prefix = Qwen3MTPLayer(config), f"model.mtp_layers.{index}."
        oracle.self_attn.q_norm = oracle.self_attn.k_norm = torch.nn.Identity()
        oracle.self_attn.o_proj.bias = None
        own = {name.removeprefix(prefix): it for name, it in run.draft.tensors.items() if name.startswith(prefix)}
        oracle.load_state_dict(own | {"input_proj.weight": own["input_proj.weight"].roll(HIDDEN, 1)})
        embedded = model.embedding[list(run.text + run.chain[:depth])[1 + index :]][None]
        embedded[0, 0] = 0
        rows = embedded.shape[1]
        rotation = Qwen3RotaryEmbedding(config)(embedded, torch.arange(rows)[None])
        final = oracle(features[:, :rows], embedded, causal_mask(rows), position_embeddings=rotation)[:, -1:]
        features = torch.cat([features, final], 1)
        logits.append(model.head @ final[0, 0])
    run.judge(torch.stack(logits))


@pytest.mark.parametrize(("family", "oracle"), [("qwen3_5", "Qwen35MTPLayer"), ("qwen3_5_moe", "Qwen35MoeMTPLayer")])
def test_the_mtp_head_of_qwen3_5(launch, tmp_path, monkeypatch, family, oracle):
    from speculators.models.mtp import model_definitions

    target = tiny.save_model(tmp_path, family, mtp_num_hidden_layers=1)
    target.config._attn_implementation = "eager"
    module = tiny.randomise(getattr(model_definitions, oracle)(target.config), 1)
    names = {"token_layernorm": "pre_fc_norm_embedding", "hidden_layernorm": "pre_fc_norm_hidden"}
    names |= {"input_proj": "fc", "final_layernorm": "norm"}
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name, tensor in module.state_dict().items():
        first, _, rest = name.partition(".")
        tensors[f"mtp.{names.get(first, f'layers.0.{first}')}.{rest}"] = tensor
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")

    assert launch(tmp_path).settings.speculative_drafters == ("NGRAM", "NEXTN")
    text, chain, logits = served_chain(partial(launch, tmp_path), Pairing("NEXTN", None), PROMPT, monkeypatch)
    features = target.model(torch.tensor([text[:-1]])).last_hidden_state
    for depth in range(3):
        embedded = target.model.embed_tokens(torch.tensor([(text + chain[:depth])[1:]]))
        rows = embedded.shape[1]
        rotation = target.model.rotary_emb(embedded, torch.arange(rows).expand(3, 1, -1))  # time, height and width
        final = module(features, embedded, causal_mask(rows), position_embeddings=rotation)[:, -1:]
        features = torch.cat([features, final], 1)
        torch.testing.assert_close(logits[depth], target.lm_head(final[0, 0]), atol=1e-3, rtol=1e-4)


def run_block(oracle, model, text, rows, scale=1):
    return oracle(
        position_ids=torch.arange(len(text) - 1 + rows)[None],
        noise_embedding=model.embedding[[text[-1], *[MASK] * (rows - 1)]][None] * scale,
        target_hidden=tapped(model, text, [layer + 1 for layer in oracle.target_layer_ids]),
    )


@pytest.mark.parametrize(
    ("config", "how"),
    [
        ({"attention_bias": True}, {}),
        (SLIDING, {"windows": (4, None), "causal": (True, False)}),
        (SLIDING | {"is_causal": False}, {"windows": (4, None)}),
        ({"is_causal": True}, {"causal": (True, True)}),
        (
            {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 5.0},
            {"embedding_scale": 3, "logit_scale": 2, "logit_cap": 5},
        ),
    ],
)
def test_dflash(serve, model, config, how):
    from dflash.model import DFlashDraftModel

    config = configured(Qwen3Config, BLOCK | {"dflash_config": {"mask_token_id": MASK, "block_size": 6}} | config)
    oracle = tiny.randomise(DFlashDraftModel(config), 1)
    run = serve(oracle, "DFLASH", reference.Block, 5, theta=1e6, taps=(2, 6), rows=6, **how)
    final = run_block(oracle, model, run.text, 6, how.get("embedding_scale", 1))
    run.judge(oracle.compute_logits(final, model.model.lm_head)[0, 1:])


def spread(candidates, scores):
    return torch.full((len(scores), VOCABULARY), -torch.inf).scatter(1, candidates, scores)


CONVOLVED = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 8}


def test_dflash2(serve, model, monkeypatch):
    from dflash import model as dflash

    config = configured(Qwen3Config, BLOCK | {"dflash_config": {"mask_token_id": MASK, "block_size": 5} | CONVOLVED})
    oracle = tiny.randomise(dflash.DFlash2DraftModel(config), 1)
    run = serve(oracle, "DFLASH", reference.Block, 4, theta=1e6, taps=(2, 6))
    # It gives out its scores only as the distribution that it samples from.
    monkeypatch.setattr(dflash, "_sampling_probs", lambda scores, temperature: scores)
    monkeypatch.setattr(dflash, "_sample_probs", lambda scores: scores.argmax(-1))
    final = run_block(oracle, model, run.text, 5)[:, 1:]
    tokens, candidates, scores = oracle.propose(final, torch.tensor(run.text[-1:]), model.model.lm_head, 1.0)
    assert tuple(tokens[0].tolist()) == run.chain
    run.judge(spread(candidates[0], scores[0]))


@pytest.mark.parametrize(
    "section",
    [
        {"markov_head_type": "vanilla", "enable_confidence_head": True, "confidence_head_with_markov": True},
        {"markov_head_type": "gated", "confidence_head_alpha": 1.0},
        {"markov_head_type": "RNN", "enable_confidence_head": True, "confidence_head_with_markov": True},
    ],
)
def test_specforge_dspark(serve, model, section):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    section = section | {"mask_token_id": MASK, "target_layer_ids": [0, 3, 6], "markov_rank": RANK}
    oracle = tiny.randomise(
        DSparkDraftModel(configured(Qwen3Config, BLOCK | {"block_size": 4, "dflash_config": section})), 1
    )
    run = serve(oracle, "DSPARK", reference.Block, 4, theta=1e6, taps=(1, 4, 7), rows=4, predicts_next=True)
    final, previous = run_block(oracle, model, run.text, 4), torch.tensor([run.text[-1:] + run.chain[:-1]])
    run.judge(oracle.apply_logits_head(final @ model.head.T, prev_token_ids=previous, hidden_states=final)[0])
    confidence = oracle.predict_confidence(final, prev_token_ids=previous)[0].sigmoid()
    assert [run.draft.confidence(run.text, run.chain[:row]) for row in range(4)] == pytest.approx(confidence, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "config", "causal"),
    [
        ("dflash", {"draft_vocab_size": len(REDUCED)}, True),
        ("dflash", {"sample_from_anchor": True, "sliding_window_non_causal": True}, False),
        ("dflash2", CONVOLVED, False),
        ("dspark", {"draft_vocab_size": len(REDUCED), "markov_rank": RANK, "markov_head_type": "rnn"}, True),
        ("dspark", {"sample_from_anchor": False, "markov_rank": RANK, "markov_head_type": "gated"}, True),
    ],
)
def test_speculators_blocks(serve, model, kind, config, causal):
    fields = {
        "draft_vocab_size": VOCABULARY,
        "block_size": 5,
        "mask_token_id": MASK,
        "aux_hidden_state_layer_ids": [1, 5],
    }
    oracle = speculator(kind, configured(Qwen3Config, BLOCK | SLIDING), **fields | config)
    oracle.embed_tokens.weight.copy_(model.embedding)
    if not oracle.use_draft_vocab:
        oracle.lm_head.weight.copy_(model.head)
    guesses = 4 + oracle.config.sample_from_anchor
    how = {"windows": (4, None), "causal": (causal, False), "window_from_anchor": True, "predicts_next": guesses == 5}
    run = serve(oracle, kind[:6].upper(), reference.Block, guesses, theta=1e6, taps=(1, 5), **how)

    # Its training pass, with the one anchor that the loss mask allows.
    tokens = torch.tensor([run.text + (0,) * 8])
    features = torch.nn.functional.pad(tapped(model, run.text, [1, 5]), (0, 0, 0, 9))
    supervised = (torch.arange(tokens.shape[1]) == len(PROMPT))[None].float()
    final, logits, *_ = oracle._backbone_forward(
        features, tokens, supervised, features[..., :HIDDEN], torch.zeros_like(tokens), max_anchors=1
    )
    final, logits, previous = final[:, -guesses:], logits[:, -guesses:], torch.tensor([run.text[-1:] + run.chain[:-1]])
    if kind == "dspark":
        logits = logits + oracle.markov_head.block_bias(prev_token_ids=previous, hidden_states=final)
    if kind == "dflash2":
        logits = spread(*(part[0] for part in oracle.candidate_selector.select(logits, final, previous)))[None]
    run.judge(logits[0])
