"""The quick forms of attention, the softmax and the optimiser, against their definitions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from forerun.ops.torch.backend import TorchOps
from forerun.training import optimizer
from forerun.training.feed import Feed
from forerun.training.lesson import Lesson, Reading
from forerun.training.ops import TrainingOps
from forerun.training.texts import Text
from forerun.training.vocabulary import Vocabulary

CPU = torch.device("cpu")


def random_texts(rng, count, vocabulary=50):
    def tokens():
        return (rng.zipf(1.3, rng.integers(2, 14)) % vocabulary).astype(np.int32)

    return [Text(line, tokens(), ()).answered(tokens()) for line in range(count)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["committed", "guessed", "blocks"])
def test_attention_and_its_gradients_are_the_references(kind, seed):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    texts = random_texts(rng, 4)
    lesson = Lesson([Reading(text, torch.zeros(len(text.tokens), 1), torch.zeros(text.roots, 1)) for text in texts])
    root = np.sort(rng.choice(lesson.roots, 4, replace=False))  # so that some texts have no rows
    layout = {
        "committed": lambda: lesson.committed(root),
        "guessed": lambda: lesson.guessed(root, lesson.size + rng.permutation(12)[:8].reshape(4, 2)),
        "blocks": lambda: lesson.blocks(root, 3),
    }[kind]()
    batch, shape = layout.batch, layout.shape
    query = torch.randn(shape.rows, 4, 8, generator=generator, requires_grad=True)
    kv = torch.randn(2, 2, lesson.size + 12, 8, generator=generator, requires_grad=True)
    first, pull = batch.position.clamp(max=seed % 2), torch.randn(shape.rows, 32, generator=generator)

    def outcome(ops, shape):
        mixed = ops.attend(query, kv, layout.slots, batch, shape, first)
        return mixed, *torch.autograd.grad(mixed, (query, kv), pull)

    expected = outcome(TorchOps(CPU, torch.float32), shape._replace(width=shape.rows))
    torch.testing.assert_close(outcome(TrainingOps(CPU, torch.float32), shape), expected)


def test_sampled_columns_estimate_the_whole_softmax():
    rng = np.random.default_rng(0)
    vocabulary, mass = Vocabulary(random_texts(rng, 200, 1000), 800, 1000), rng.random(1000)
    needed, totals = np.append(vocabulary.tokens[::50], np.setdiff1d(np.arange(1000), vocabulary.tokens)[0]), []
    for _ in range(400):
        columns = vocabulary.sample(needed, 100, rng)
        assert len(columns.tokens) == 128 and columns.of_token[needed[-1]] == -1
        assert (columns.tokens[columns.of_token[needed[:-1]]] == needed[:-1]).all()
        totals.append(mass[columns.tokens] @ np.exp(columns.boost))
    assert np.mean(totals) == pytest.approx(mass[vocabulary.tokens].sum(), rel=0.02)


@pytest.mark.parametrize("reuse", [1, 3])
def test_the_feed_reads_a_share_of_each_step_and_keeps_to_its_window(reuse):
    rng, read, given = np.random.default_rng(0), [], []
    reader = SimpleNamespace(read=lambda texts: read.extend(texts) or [Reading(text, None, None) for text in texts])
    feed = Feed(reader, random_texts(rng, 5000), SimpleNamespace(batch_tokens=60, reuse=reuse), 2500, 0)
    for _ in range(400):
        step = [reading.text.line for reading in feed.next(rng)]
        assert len(set(step)) == len(step) and set(step) <= {text.line for text in read[-250:]}
        given += step
    assert len({text.line for text in read}) == len(read) == feed.taken
    assert len(given) / len(read) == pytest.approx(reuse, rel=0.15)


def test_the_optimizer_is_pytorchs_muon_and_adam():
    generator = torch.Generator().manual_seed(0)
    ours = {name: torch.randn(shape, generator=generator) for name, shape in {"fc": (24, 16), "norm": (16,)}.items()}
    before, theirs = ours["fc"].clone(), {name: weight.clone() for name, weight in ours.items()}
    muon = torch.optim.Muon(
        [theirs["fc"]],
        0.1,
        optimizer._DECAY,
        optimizer._MOMENTUM,
        adjust_lr_fn="match_rms_adamw",
        ns_steps=optimizer._ROUNDS,
    )
    adam = torch.optim.Adam([theirs["norm"]], 0.1, (optimizer._MOMENTUM, optimizer._SQUARES))
    stepper = optimizer.Optimizer(ours, torch.float32)
    for number in range(1, 5):
        for name, weight in ours.items():
            weight.grad = torch.randn(weight.shape, generator=generator) / 100
            theirs[name].grad = weight.grad.clone()
        assert stepper.step(0.1, number)
        muon.step()
        adam.step()
    torch.testing.assert_close(ours["norm"], theirs["norm"], atol=1e-4, rtol=0)
    assert (ours["fc"] - theirs["fc"]).norm() < 0.03 * (ours["fc"] - before).norm()  # theirs rounds to bf16

    before, ours["norm"].grad[0] = ours["fc"].clone(), torch.nan
    assert not stepper.step(0.1, 5) and torch.equal(ours["fc"], before)
