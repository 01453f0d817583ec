"""The FlashInfer sampler, in replayed graphs. Without a GPU, our part of it is tried on a stand-in for the kernels."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from scipy import stats

from forerun.ops.backends import load_backend
from forerun.ops.records import Draws
from forerun.ops.torch.sampler import gumbel
from tests.drafters.taped import tape_graphs
from tests.ops.conftest import GPU
from tests.ops.scenes import copy_to, ints
from tests.ops.test_sampler import SETTINGS, filtered_distribution, tables_with

REAL = pytest.mark.skipif(not (GPU and find_spec("flashinfer")), reason="needs a GPU and flashinfer")
# Top-p must judge the mass from before min-p: here 0.7 of what min-p leaves would be fewer tokens.
ALL_SETTINGS = [*SETTINGS, (1.0, 0, 0.7, 0.15)]


def draw_from_probs(probs, seed, offset):
    """As in the kernels, one seed and offset serve the whole batch, and rows are taken to sum to one."""
    uniform = (-(-gumbel(seed, offset, torch.arange(len(probs)))).exp()).exp()
    return (probs.cumsum(1) < uniform.T).sum(1).clamp(max=probs.shape[1] - 1).int()


def draw_filtered(probs, top_k, top_p, filter_apply_order, seed, offset):
    assert filter_apply_order == "joint"
    likelier = probs[:, None] > probs[:, :, None]
    kept = probs * ((likelier.sum(2) < top_k[:, None]) & ((likelier * probs[:, None]).sum(2) < top_p[:, None]))
    return draw_from_probs(kept * (probs.sum(1) / kept.sum(1))[:, None], seed, offset)


STAND_IN = SimpleNamespace(
    softmax=lambda logits, temperature, enable_pdl: (logits / temperature[:, None]).softmax(1),
    sampling_from_probs=draw_from_probs,
    top_k_top_p_sampling_from_probs=draw_filtered,
)


@pytest.fixture(params=["stand-in", pytest.param("kernels", marks=REAL)])
def loaded(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(sampling=STAND_IN))
        tape_graphs(monkeypatch)
        yield load_backend("torch", "flashinfer", torch.device("cpu"), torch.float32)
    else:
        yield load_backend("triton", "flashinfer", torch.device("cuda", 0), torch.float32)
    del sys.modules["forerun.ops.flashinfer"]


@pytest.mark.parametrize("filtered", [False, True])
def test_replays_draw_afresh_from_each_rows_own_distribution(loaded, filtered):
    ops, sampler = loaded
    settings = ALL_SETTINGS if filtered else [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (0.6, 0, 1.0, 0.0)]
    logits = torch.randn(40, generator=torch.Generator().manual_seed(0))
    logits[:3] = -torch.inf
    each, replays = 200, 12
    request = ints(list(range(1, len(settings) + 1)) * each)
    given = logits.repeat(len(request), 1), tables_with(settings, 40), Draws(request, request * 0), filtered
    given, tokens, drawn = copy_to(given, ops.device), request.to(ops.device, copy=True), []
    replay = ops.capture(lambda: tokens.copy_(sampler.draw(*given)))
    for _ in range(replays):
        replay()
        drawn.append(tokens.to("cpu", copy=True))
    for own, row in zip(settings, torch.stack(drawn).view(-1, len(settings)).T, strict=True):
        if own[0] == 0:
            assert set(row.tolist()) == {int(logits.argmax())}
            continue
        seen, expected = row.bincount(minlength=40), filtered_distribution(logits, *own) * len(row)
        assert not seen[expected == 0].any(), own
        if (expected > 0).sum() > 1:
            assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-4, own


@pytest.mark.parametrize("filtered", [False, True])
def test_a_row_of_nan_gives_a_token_in_range(loaded, filtered):
    ops, sampler = loaded
    given = torch.full((3, 100), torch.nan), tables_with(SETTINGS, 100), Draws(ints([0, 2, 6]), ints([0, 1, 2]))
    assert all(0 <= token < 100 for token in sampler.draw(*copy_to(given, ops.device), filtered).tolist())


@REAL
def test_an_engine_keeps_greedy_answers_and_varies_seeded_ones(tmp_path):
    from forerun import Engine
    from tests.tiny import save_model

    save_model(tmp_path)
    greedy = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
    seeded = greedy | {"temperature": 1.5, "top_p": 0.95, "sampling_seed": 1}
    answers = {}
    for sampler in "triton", "flashinfer":
        with Engine(tmp_path, device="cuda", sampling_backend=sampler, max_total_tokens=4096) as engine:
            replies = [engine.generate(None, params, [1, 2, 3]) for params in (greedy, seeded, seeded)]
            answers[sampler] = [reply["output_ids"] for reply in replies]
    assert answers["flashinfer"][0] == answers["triton"][0]
    assert answers["triton"][1] == answers["triton"][2] and answers["flashinfer"][1] != answers["flashinfer"][2]
