"""One step of training, one measurement, and the tensors that are saved."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forerun.training.configs import draft_config
from forerun.training.feed import Feed, Reader
from forerun.training.judges import Acceptance, Distillation, Steps
from forerun.training.lesson import Lesson, Reading
from forerun.training.ops import TrainingOps
from forerun.training.optimizer import Optimizer
from forerun.training.priming import prime_block, prime_chained
from forerun.training.recipe import Recipe
from forerun.training.student import Student
from forerun.training.target import Target
from forerun.training.team import Team
from forerun.training.texts import Text
from forerun.training.unrolling import Blocks, Chained
from forerun.training.vocabulary import Vocabulary

_SAMPLE = 24  # texts that show what the target's states are like
_BLOCK_ROWS = 1.5  # in a step, for each of its answer tokens


class Trainer:
    def __init__(self, target: Target, recipe: Recipe, texts: list[Text], window: int, seed: int, team: Team) -> None:
        files, self.recipe, self._seed, self._team = target.files, recipe, seed, team
        ops = TrainingOps(files.device, files.draft_dtype)
        self._vocabulary = Vocabulary(texts, recipe.draft_vocab_size, files.sizes.vocabulary)
        self._tokens = torch.from_numpy(self._vocabulary.tokens).to(ops.device)
        self.reader = Reader(target, recipe.taps, ops.dtype)
        readings = self.reader.calibrate(texts[:: -(-len(texts) // _SAMPLE)])
        self.feed = Feed(self.reader, team.share(texts) or texts, recipe, window, seed)

        shared = target.embedding_and_head(ops)
        self._mask = self._vocabulary.mask_token(shared[0])
        self.config = draft_config(recipe, files.sizes, self._mask)
        self._student = Student(target, ops, self.config, shared, self.reader.usual[-1], seed)
        self._network(self._tokens[:1])  # which makes the weights
        with torch.no_grad():
            weights, sample, head_size = self._student.parameters, Lesson(readings), files.sizes.head_size
            if recipe.chained:
                prime_chained(weights, sample, shared, head_size)
            else:
                prime_block(weights, sample, shared[0], self._mask, head_size)
        self._optimizer = Optimizer(self._student.parameters, ops.dtype)

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves, so that a resumed run can fill them."""
        weights = {f"weight.{name}": weight.detach() for name, weight in self._student.parameters.items()}
        return weights | self._optimizer.state | {"usual": self.reader.usual}

    def step(self, number: int, rate: float) -> tuple[float, int]:
        """Returns the mean loss, which is NaN if the step was dropped, and the answer tokens that it took."""
        generator = np.random.default_rng([self._seed, number, self._team.rank])
        lesson, recipe = Lesson(self.feed.next(generator)), self.recipe
        roots = lesson.roots
        if not recipe.chained:
            anchors = max(int(len(roots) * min(_BLOCK_ROWS / recipe.block_rows, 1)), 1)
            roots = np.sort(generator.choice(roots, anchors, replace=False))
        # Through a tied head, a row at first guesses the very token that it was given.
        needed = np.concatenate([lesson.tokens[lesson.roots + 1], lesson.tokens[roots], [self._mask]])
        columns = self._vocabulary.sample(needed, recipe.columns, generator)
        tokens = lesson.upload(columns.tokens)
        loss = Distillation(lesson, columns, self._student.head[tokens], prune=recipe.chained)
        self._network(tokens).unroll(lesson, roots, loss)

        weights = self._student.parameters.values()
        mean = loss.total / (max(loss.weight, 1) * self._team.size)
        mean.backward()
        self._team.add_up([mean.detach(), *(weight.grad for weight in weights if weight.grad is not None)])
        stepped = self._optimizer.step(rate, number)
        for weight in weights:
            weight.grad = None
        return float(mean.detach()) if stepped else torch.nan, len(lesson.roots)

    @torch.no_grad()
    def measure(self, readings: Sequence[Reading]) -> Steps:
        """Over the readings of every process."""
        network, counts = self._network(self._tokens), torch.zeros(len(Steps._fields), dtype=torch.int64)
        for reading in readings:
            lesson = Lesson([reading])
            judge = Acceptance(lesson, self._tokens)
            network.unroll(lesson, lesson.roots, judge)
            counts += torch.tensor(judge.steps())
        self._team.add_up([counts])
        return Steps(*counts.tolist())

    def draft(self) -> dict[str, Tensor]:
        """The checkpoint's tensors, which read the target's states as they come."""
        weights = {name: weight.detach() for name, weight in self._student.parameters.items()}
        weights["fc.weight"] = weights["fc.weight"] / self.reader.usual[:-1].flatten()
        if self.recipe.chained:
            weights["lm_head.weight"] = self._student.head[self._tokens]
        tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in weights.items()}
        if self.recipe.chained:
            tokens, every = self._tokens.cpu(), torch.arange(len(self._student.head))
            tensors |= {"d2t": tokens - every[: len(tokens)], "t2d": torch.isin(every, tokens)}
        return tensors

    def _network(self, tokens: Tensor) -> Chained | Blocks:
        source = self._student.source(tokens, self.recipe.block_rows)
        network = (Chained if self.recipe.chained else Blocks)(source, self.recipe)
        source.loader.loaded.made.clear()  # a cycle, which would keep this step's copy of the weights
        return network
