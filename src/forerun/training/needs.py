"""The memory and disk that a run will take, estimated before it starts."""

import shutil
from pathlib import Path
from typing import NamedTuple

from forerun.engine.memory import free_and_total
from forerun.errors import LaunchError
from forerun.training.configs import markov_rank
from forerun.training.feed import most_tokens
from forerun.training.recipe import Recipe
from forerun.training.target import TargetFiles

_WINDOW_STEPS = 128  # a window holds the tokens of so many steps
_BYTES_PER_ANSWER_TOKEN = 6
_OVERHEAD = 3 << 29  # of all but tiny models: kernels compiled for each shape, and the allocator's slack


class Needs(NamedTuple):
    parameters: int
    window: int  # tokens whose states are kept
    memory: dict[str, int]  # bytes by use
    disk: int
    free_memory: int
    free_disk: int

    def __str__(self) -> str:
        parts = ", ".join(f"{use} {_size(size)}" for use, size in self.memory.items())
        total = sum(self.memory.values())
        return (
            f"Memory  about {_size(total)} of the {_size(self.free_memory)} free: {parts}\n"
            f"Disk    up to {_size(self.disk)} of the {_size(self.free_disk)} free"
        )

    def check_memory(self) -> None:
        if sum(self.memory.values()) > self.free_memory:
            raise LaunchError("Too little memory is free. Lower --batch-tokens, --max-length, --held-out or --layers.")

    def check_disk(self, output: Path) -> None:
        if self.disk > self.free_disk:
            raise LaunchError(f"The disk of {output} has too little room. Free some, or give another --output.")


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{-(-count >> 20)} MiB"


def estimate(
    recipe: Recipe, target: TargetFiles, tokens: int, held_out: int, unwritten: int, output: Path, sharing_memory: int
) -> Needs:
    """For data of so many `tokens`, with some held out beside them, and some yet to be written."""
    sizes, width = target.sizes, target.draft_dtype.itemsize
    hidden, intermediate = sizes.hidden, recipe.intermediate
    queries, qkv = recipe.heads * sizes.head_size, (recipe.heads + 2 * recipe.kv_heads) * sizes.head_size
    layer = hidden * (qkv * (1 + recipe.chained) + queries + 3 * intermediate)
    markov = 2 * sizes.vocabulary * markov_rank(sizes) * (recipe.algorithm == "DSPARK")
    parameters = recipe.layers * layer + len(recipe.taps) * hidden**2 + markov
    state = 4 * (2 * parameters + markov)
    head = recipe.draft_vocab_size * hidden * recipe.chained

    # A step may overshoot by one text. A root makes a row for each guess at worst, and far fewer on average.
    roots = recipe.batch_tokens + target.max_length // 2
    rows = roots * ((1 + recipe.guesses) // 2 if recipe.chained else 2)
    per_layer = 4 * (6 * hidden + 2 * qkv) + width * (4 * intermediate + recipe.heads * target.max_length // 2)
    per_token = width * (len(recipe.taps) + 1) * hidden
    columns = min(recipe.columns + recipe.batch_tokens // 2, recipe.draft_vocab_size)
    step = rows * (recipe.layers * per_layer + 12 * columns) + most_tokens(recipe) * (2 * per_token + 16 * hidden)
    measuring = 10 * target.max_length * recipe.draft_vocab_size
    memory = {
        "target": target.memory_bytes,
        "draft": state + (4 + 2 * width) * parameters,
        "a step": max(step, measuring) + _OVERHEAD * (width == 2),
        "held-out states": held_out * per_token,
    }

    free = free_and_total(target.device)[0] // sharing_memory
    spare = max(free - sum(memory.values()), 0) // 2
    window = min(_WINDOW_STEPS * recipe.batch_tokens * (recipe.reuse > 1), tokens, spare // per_token)
    memory["recent states"] = window * per_token
    existing = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
    disk = state + max(state, 2 * (parameters + head)) + _BYTES_PER_ANSWER_TOKEN * unwritten
    return Needs(parameters, window, memory, disk, free, shutil.disk_usage(existing).free)
