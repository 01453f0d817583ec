"""How fast drafts train, on random token ids. It needs no tokenizer, and with random weights no download.

    python benchmarks/training_speed.py benchmarks/shapes/llama-8b --load-format dummy

Each method gets the default recipe for --minutes. A random target gives EAGLE3 nothing to guess, so it would drop all
its passes but the first. They are kept for a share of the rows instead, as with a draft that guesses well.
"""

import gc
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given
from forerun.training import feed, trainer
from forerun.training.needs import estimate
from forerun.training.options import Options
from forerun.training.recipe import choose_recipe
from forerun.training.run import prepare_device
from forerun.training.target import Target, TargetFiles
from forerun.training.team import Team
from forerun.training.texts import Text

FOLLOWED = 0.7


class Following(trainer.Distillation):
    def __call__(self, guesses):
        super().__call__(guesses)
        share = FOLLOWED if self._prune else 1
        return np.random.default_rng(guesses.depth).random(len(guesses.root)) < share


def random_texts(count: int, prompt: int, answer: int, vocabulary: int) -> list[Text]:
    """Their lengths vary by half either way, and their tokens follow Zipf's law."""
    rng = np.random.default_rng(0)

    def tokens(mean: int) -> np.ndarray:
        return (rng.zipf(1.2, rng.integers(mean // 2, mean * 3 // 2 + 1)) % vocabulary).astype(np.int32)

    return [Text(line, tokens(prompt), ()).answered(tokens(answer)) for line in range(count)]


def time_method(target: Target, texts: list[Text], options: Options, steps: int) -> None:
    files, on_gpu = target.files, target.files.device.type == "cuda"
    recipe = choose_recipe(options, files, 1, 10**12)
    needs = estimate(recipe, files, sum(len(text.tokens) for text in texts), 0, 0, Path(), 1)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    training = trainer.Trainer(target, recipe, texts, needs.window, 0, Team())
    for number in (1, 2):
        training.step(number, 1e-4)
    start = time.perf_counter()
    tokens = sum(training.step(3 + number, 1e-4)[1] for number in range(steps))
    seconds = time.perf_counter() - start  # a step ends by reading its loss, so the device has caught up
    memory = f"{(sum(needs.memory.values()) - needs.memory['recent states']) / 2**30:.1f} GiB stated without the window"
    if on_gpu:
        memory += f", {torch.cuda.max_memory_allocated() / 2**30:.1f} at the peak"
    print(f"{options.algorithm}: {tokens / seconds:,.0f} answer tokens/s, {seconds / steps:.2f} s a step, {memory}")
    print(f"  {needs.parameters / 1e6:,.0f}M weights, {asdict(recipe)}", flush=True)


def main() -> None:
    parser = make_parser("training_speed.py", __doc__)
    parser.add_argument("--algorithms", nargs="+", default=["EAGLE3", "DFLASH", "DSPARK"])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--answer", type=int, default=384)
    parser.add_argument("--steps", type=int, default=10)
    given, own = parse(parser, sys.argv[1:])
    trainer.Distillation = Following
    feed._SPACING = 1  # a real run reaches its full reuse only after some dozens of steps
    files = TargetFiles(prepare_device(check_given(given), Team())[1], 2 * (own.prompt + own.answer))
    target, texts = Target(files), random_texts(2048, own.prompt, own.answer, files.sizes.vocabulary)

    sample = texts[: max(2 * files.settings.chunked_prefill_size // (own.prompt + own.answer), 1)]
    for _ in range(2):  # the first compiles
        start = time.perf_counter()
        float(sum(states.sum() for states in target.read(sample, [1])))
    rate = sum(len(text.tokens) for text in sample) / (time.perf_counter() - start)
    print(f"The target alone reads {rate:,.0f} tokens/s")
    for algorithm in own.algorithms:
        options = Options(
            data=Path(), output=Path(), algorithm=algorithm, minutes=own.minutes, batch_tokens=own.batch_tokens
        )
        time_method(target, texts, options, own.steps)
        gc.collect()


if __name__ == "__main__":
    main()
