"""What a trained draft gives: tokens per step as a chain and as a tree of 16 rows, and speed under AUTO.

    python benchmarks/training_acceptance.py MODEL --speculative-draft-model-path DRAFT --prompts FILE

Answers are greedy. The chain and the tree run the draft alone, without lookup, in full batches. Speed is that of one
request at a time, with NONE and AUTO taking turns. The exit status is 1 if any answer differs from NONE's.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from forerun.bench.prompts import SAMPLES, Encoder, read_prompts
from forerun.check import runs
from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given
from forerun.engine.core import Core
from forerun.engine.messages import Job, Sampling

ROWS = 16
Tasks = dict[str, list[list[int]]]  # prompts by task


def batched(given: Mapping[str, Any], tasks: Tasks, most: int) -> dict[str, tuple[list[list[int]], float]]:
    """By task: the answers, and their tokens after the first over the steps that gave those."""
    results = {}
    with closing(Core(given)) as core:
        for task, prompts in tasks.items():
            answers, steps = [[] for _ in prompts], -len(prompts)
            for index, prompt in enumerate(prompts):
                core.submit(Job(index, prompt, most, Sampling(0), core.ready.end_tokens))
            while not core.idle:
                for update in core.step():
                    answers[update.id] += update.tokens
                    steps += 1
            results[task] = answers, (sum(map(len, answers)) - len(prompts)) / max(steps, 1)
    return results


def timed(plain: Mapping[str, Any], auto: Mapping[str, Any], tasks: Tasks, most: int) -> dict[str, list[runs.Run]]:
    results = {}
    with closing(Core(plain)) as off, closing(Core(auto)) as on:
        for task, prompts in tasks.items():
            jobs = [Job(index, prompt, most, Sampling(0)) for index, prompt in enumerate(prompts)]
            warm_up = Job(0, prompts[0][-16:], most, Sampling(0))
            results[task] = [runs.answer(core, warm_up, jobs) for core in (off, on)]
    return results


def report(given: Mapping[str, Any], tasks: Tasks, most: int, timed_prompts: int) -> bool:
    """Returns whether all answers were NONE's."""
    recipe = json.loads((Path(given["speculative_draft_model_path"]) / "training.json").read_text())["recipe"]
    longest = max(len(prompt) for prompts in tasks.values() for prompt in prompts)
    given = {"max_running_requests": 16, "max_total_tokens": 16 * (longest + most + 128), **given}
    plain = {name: value for name, value in given.items() if not name.startswith("speculative_")}
    plain["speculative_algorithm"] = "NONE"
    alone = given | {"speculative_algorithm": recipe["algorithm"], "speculative_adaptive": False}
    if recipe["algorithm"] == "EAGLE3":
        alone["speculative_num_steps"] = recipe["guesses"]
    chain = batched(alone | {"speculative_eagle_topk": 1}, tasks, most)
    tree = batched(alone | {"speculative_eagle_topk": 4, "speculative_num_draft_tokens": ROWS}, tasks, most)
    single = {"max_running_requests": 1}
    speeds = timed(plain | single, given | single, {task: it[:timed_prompts] for task, it in tasks.items()}, most)

    print(f"\n{recipe['algorithm']:14}{'tokens per step':>23}{'tokens/s':>18}")
    shapes = f"chain of {recipe['guesses'] + 1}", f"tree of {ROWS}"
    print("{:14}{:>11}{:>12}{:>9}{:>9}{:>10}".format("task", *shapes, "NONE", "AUTO", "speed-up"))
    table = {}
    for task, (off, on) in speeds.items():
        rates = off.tokens_per_second, on.tokens_per_second
        table[task] = chain[task][1], tree[task][1], *rates, rates[1] / rates[0]
    table["geometric mean"] = tuple(map(geometric_mean, zip(*table.values(), strict=True)))
    for task, figures in table.items():
        print("{:14}{:11.2f}{:12.2f}{:9.1f}{:9.1f}{:9.2f}x".format(task, *figures))
    same = all(
        chain[task][0] == tree[task][0] and off.answers == on.answers == tree[task][0][:timed_prompts]
        for task, (off, on) in speeds.items()
    )
    print("Chain and tree agree, and the timed answers are NONE's." if same else "DIFFERENT TOKENS", flush=True)
    return same


def main() -> int:
    parser = make_parser("training_acceptance.py", __doc__)
    parser.add_argument("--prompts", type=Path, default=SAMPLES)
    parser.add_argument("--count", type=int, default=10, help="Prompts of each task.")
    parser.add_argument("--timed", type=int, default=2, help="Those of them that are timed too.")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    given, own = parse(parser, sys.argv[1:])
    given = check_given(given)
    encoder, tasks = Encoder(given), defaultdict(list)
    for prompt in read_prompts(own.prompts):
        if len(tasks[prompt.task]) < own.count:
            tasks[prompt.task].append(encoder.encode(prompt).ids)
    return 0 if report(given, tasks, own.max_new_tokens, own.timed) else 1


if __name__ == "__main__":
    sys.exit(main())
