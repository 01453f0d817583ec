"""The draft's shape and how it is trained, from the target and the time given."""

from dataclasses import dataclass, fields, replace
from math import gcd
from typing import Any

from forerun.errors import LaunchError
from forerun.training.options import Options
from forerun.training.target import TargetFiles

# Roughly what a thread and a GPU sustain, per second. Being nominal, they give every run the same recipe.
_THREAD_WORK, _GPU_WORK = 1e11, 3e14
# Runs are told apart by how many tokens the target could read in their time.
_SHORT, _LONG = 1e7, 1e8
_USEFUL_EPOCHS = 8  # however much time there is, little data calls for a small draft
_USUAL_BATCH = 4096
_EAGLE_TAPS = 3  # SGLang and SpecForge take no other number


@dataclass(frozen=True)
class Recipe:
    algorithm: str
    layers: int
    heads: int
    kv_heads: int
    intermediate: int
    guesses: int
    taps: tuple[int, ...]  # the target's layers whose inputs are read
    draft_vocab_size: int
    batch_tokens: int
    reuse: int
    learning_rate: float
    columns: int  # of the vocabulary, sampled for each step's loss beside its own tokens

    @property
    def chained(self) -> bool:
        return self.algorithm == "EAGLE3"

    @property
    def block_rows(self) -> int:
        """DFlash's first row holds the anchor and guesses nothing."""
        return self.guesses + (self.algorithm == "DFLASH")

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Recipe":
        return replace(cls(**values), taps=tuple(values["taps"]))


def asked_for(options: Options) -> dict[str, Any]:
    """The parts of a recipe that the user has set."""
    values = {field.name: vars(options).get(field.name) for field in fields(Recipe)}
    return {name: value for name, value in values.items() if value is not None}


def choose_recipe(options: Options, target: TargetFiles, devices: int, data_tokens: int) -> Recipe:
    sizes, algorithm, chained = target.sizes, options.algorithm, options.algorithm == "EAGLE3"
    if sizes.layers < 2:
        raise LaunchError("A draft reads the states between the target's layers, so the target needs at least two.")
    work = _THREAD_WORK * target.settings.cpu_threads if target.device.type == "cpu" else _GPU_WORK
    tokens = work * devices * options.minutes * 60 / target.work_per_token
    if options.steps is not None:
        tokens = options.steps * devices * (options.batch_tokens or _USUAL_BATCH)
    tokens = min(tokens, _USEFUL_EPOCHS * data_tokens)

    def by_length(short: Any, middling: Any, long: Any) -> Any:
        return short if tokens < _SHORT else middling if tokens < _LONG else long

    layers = options.layers or (1 if chained else min(by_length(2, 3, 5), max(sizes.layers // 4, 1)))
    # A short run cannot fill a layer as large as the target's, and gets through more text with a slim one.
    few_heads = max(round(0.45 * sizes.hidden / sizes.head_size), 2)
    slim = few_heads, few_heads, -(-4 * sizes.hidden // (3 * 64)) * 64
    full = sizes.heads, sizes.kv_heads, min(max(sizes.intermediate, 2 * sizes.hidden), 4 * sizes.hidden)
    heads, kv_heads, intermediate = by_length(slim, full, full)
    if chained:  # Its layout is Llama's, whose config wants the heads to divide the hidden size.
        fitting = min((n for n in range(1, 2 * heads) if sizes.hidden % n == 0), key=lambda n: abs(n - heads))
        heads, kv_heads = fitting, fitting if kv_heads == heads else gcd(fitting, kv_heads)
    recipe = Recipe(
        algorithm=algorithm,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        intermediate=intermediate,
        guesses=by_length(5, 7, 7) if chained else by_length(4, 7, 15 if algorithm == "DFLASH" else 7),
        taps=_spread(sizes.layers, _EAGLE_TAPS if chained else max(layers, _EAGLE_TAPS)),
        draft_vocab_size=min(by_length(16384, 32000, 32000), sizes.vocabulary) if chained else sizes.vocabulary,
        batch_tokens=by_length(1536, 4096, 8192),
        reuse=by_length(3, 2, 1) if chained else by_length(6, 3, 2),
        learning_rate=by_length(0.3, 0.1, 0.04) / sizes.hidden**0.5,
        columns=by_length(1024, 8192, 16384),
    )
    return _checked(replace(recipe, **asked_for(options)), target)


def _spread(layers: int, count: int) -> tuple[int, ...]:
    """From near the first layer to the last. SGLang can tap no later than that one's input."""
    first, last = 2 if layers > count + 1 else 1, layers - 1
    return tuple(round(first + index * (last - first) / (count - 1)) for index in range(count))


def _checked(recipe: Recipe, target: TargetFiles) -> Recipe:
    sizes = target.sizes
    if max(recipe.taps) >= sizes.layers:
        raise LaunchError(f"--taps must be below the target's {sizes.layers} layers.")
    if recipe.chained and (recipe.layers != 1 or len(recipe.taps) != _EAGLE_TAPS):
        raise LaunchError(f"EAGLE3's layout has one layer and {_EAGLE_TAPS} taps. Change --layers or --taps.")
    if recipe.draft_vocab_size > sizes.vocabulary:
        raise LaunchError(f"--draft-vocab-size must be at most the target's {sizes.vocabulary}.")
    if not recipe.chained and recipe.draft_vocab_size != sizes.vocabulary:
        raise LaunchError(f"{recipe.algorithm} uses the target's whole head. Leave out --draft-vocab-size.")
    return recipe
