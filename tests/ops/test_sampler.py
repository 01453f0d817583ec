import random

import pytest
import torch
from scipy import stats

from forerun.ops.records import Draws
from forerun.ops.torch.sampler import gumbel
from tests.ops.scenes import batch_of, copy_to, ints, lineage, random_forest, tables_of

SETTINGS = [  # temperature, top-k, top-p, min-p
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 5, 1.0, 0.0),
    (1.3, 0, 0.6, 0.0),
    (1.0, 0, 1.0, 0.1),
    (2.0, 30, 0.9, 0.02),
    (5.0, 2, 1.0, 0.0),
    (1.0, 0, 1e-6, 0.0),
]


def tables_with(settings, vocabulary):
    tables = tables_of([[0]] * len(settings), [0] * len(settings), 4, vocabulary)
    for row, values in enumerate(settings, 1):
        tables.temperature[row], tables.top_k[row], tables.top_p[row], tables.min_p[row] = values
        tables.seed[row] = random.Random(row).getrandbits(63)
    return tables


def filtered_distribution(logits, temperature, top_k, top_p, min_p):
    probability = (logits.double() / temperature).softmax(0).tolist()
    order = sorted(range(len(logits)), key=lambda token: -probability[token])
    kept, ahead = torch.zeros(len(logits), dtype=torch.float64), 0.0
    for token in order[: top_k or None]:
        if (top_p == 1 or ahead < top_p) and probability[token] >= min_p * probability[order[0]]:
            kept[token] = probability[token]
        ahead += probability[token]
    return kept / kept.sum()


@pytest.mark.parametrize("vocabulary", [100, 9001])
def test_draw_takes_the_best_noisy_token_that_the_filters_allow(backend, vocabulary):
    torch.manual_seed(0)
    tables = tables_with(SETTINGS, vocabulary)
    draws = Draws(ints(list(range(1, 9)) * 3), ints(range(24)))
    logits = (torch.randn(24, vocabulary) * 3).round()  # many ties
    noise = gumbel(tables.seed[draws.request], draws.position, torch.arange(vocabulary))
    expected = []
    for row, settings in enumerate(SETTINGS * 3):
        scores = filtered_distribution(logits[row], *settings).log() + noise[row] if settings[0] else logits[row]
        expected.append(int(scores.argmax()))
    sampler = backend.sampler()
    assert sampler.draw(*copy_to((logits, tables, draws, True), backend.device)).tolist() == expected
    unfiltered = logits[:2], tables, Draws(draws.request[:2], draws.position[:2]), False
    assert sampler.draw(*copy_to(unfiltered, backend.device)).tolist() == expected[:2]


@pytest.mark.parametrize("settings", SETTINGS[1:6])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_frequencies_match_the_distribution(backend, settings, varying):
    if backend.interpreted:
        pytest.skip("too many rows to interpret")
    count, logits = 8000, torch.randn(40, generator=torch.Generator().manual_seed(0))
    tables = tables_with([settings], 40)
    tables = type(tables)(*(field[1:].repeat_interleave(count, 0) for field in tables))
    index = ints(range(count))
    if varying == "seed":
        tables.seed[:] = index
    draws = Draws(index, index * (varying == "position"))
    tokens = backend.sampler().draw(*copy_to((logits.repeat(count, 1), tables, draws, True), backend.device)).cpu()
    seen, expected = tokens.bincount(minlength=40), filtered_distribution(logits, *settings) * count
    assert not seen[expected == 0].any()
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_broken_logits_give_tokens_in_range(backend):
    logits = torch.randn(8, 100)
    logits[::2], logits[1::4, 7], logits[3::4, 9] = torch.nan, torch.nan, torch.inf
    logits, tables, draws = copy_to(
        (logits, tables_with(SETTINGS, 100), Draws(ints(range(1, 9)), ints(range(8)))), backend.device
    )
    sampler = backend.sampler()
    top = sampler.top(logits, 4, (tables, draws), None)
    for tokens in sampler.draw(logits, tables, draws, True), top.token:
        assert 0 <= tokens.min() <= tokens.max() < 100
    assert top.logprob[::2].isnan().all()
    assert top.logprob[1::4].isnan().all()


@pytest.mark.parametrize(("vocabulary", "k"), [(100, 1), (100, 32), (9001, 5)])
def test_top(backend, vocabulary, k):
    torch.manual_seed(0)
    logits = (torch.randn(5, vocabulary) * 8).round() / 2 + 0.0
    sampler = backend.sampler()
    top = sampler.top(logits.to(backend.device), k, None, None)
    order = logits.sort(dim=1, descending=True, stable=True).indices[:, :k]
    assert top.token.tolist() == order.tolist()
    assert torch.allclose(top.logprob.cpu(), logits.log_softmax(1).gather(1, order), atol=1e-5)
    assert torch.equal(top.logprob.cpu(), logits.gather(1, order) - top.log_total.cpu()[:, None])
    alone = sampler.top(logits[3:4].to(backend.device, copy=True), 1, None, None)
    assert torch.equal(alone.log_total, top.log_total[3:4])


def test_top_ranks_a_reduced_vocabulary_with_the_noise_of_its_tokens(backend):
    torch.manual_seed(0)
    tables, draws = tables_with([(0.0, 0, 1, 0), (0.8, 0, 1, 0)], 300), Draws(ints([1, 2, 2]), ints([5, 5, 6]))
    logits, vocabulary = torch.randn(3, 70), torch.randperm(300)[:70].int()
    top = backend.sampler().top(*copy_to((logits, 4, (tables, draws), vocabulary), backend.device))
    scores = logits / 0.8 + gumbel(tables.seed[draws.request], draws.position, torch.arange(300))[:, vocabulary]
    scores[0] = logits[0]
    logprob, column = scores.log_softmax(1).topk(4)
    assert top.token.tolist() == vocabulary[column].tolist()
    assert torch.allclose(top.logprob.cpu(), logprob, atol=1e-4)


def test_adjust_counts_each_nodes_own_path(backend):
    rng = random.Random(0)
    torch.manual_seed(0)
    tables = tables_of([[0]] * 4, [5] * 4, 30, 70)
    forests = {row: random_forest(rng, 0, 9, 3, 8) for row in (1, 2, 3)}
    batch, shape = batch_of(tables, forests, {4: 3}, padding=1)
    tables.adjusted[1:] = ints([1, 0, 1, 1])
    tables.min_length[1:] = ints([8, 30, 0, 9])
    tables.frequency_penalty[1:], tables.presence_penalty[1:], tables.repetition_penalty[1:] = 0.3, -0.7, 1.4
    tables.counts[1:, 2:] = torch.randint(3, (4, 68))
    tables.bias[1:] = torch.randn(4, 70)
    tables.ends[1:, 66] = 1
    logits = torch.randn(shape.samples, 70)
    got = backend.sampler().adjust(*copy_to((logits, tables, batch), backend.device)).cpu()

    for sample in range(shape.samples - 1):
        row, expected = int(batch.draws.request[sample]), logits[sample].tolist()
        path = lineage(forests[row], int(batch.node[sample]))[1:] if row in forests else []
        for token in range(70) if tables.adjusted[row] else ():
            count = int(tables.counts[row, token]) + [forests[row][node][1] for node in path].count(token)
            if count:
                score = expected[token] - 0.3 * count + 0.7
                expected[token] = score / 1.4 if score > 0 else score * 1.4
            expected[token] += float(tables.bias[row, token])
        if tables.adjusted[row] and batch.draws.position[sample] < tables.min_length[row]:
            expected[66] = -torch.inf
        assert torch.allclose(got[sample], torch.tensor(expected), atol=1e-5)
