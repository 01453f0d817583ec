"""What is timed: the points of a sweep, and the waves of requests at each."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, product, zip_longest

from forerun.bench.prompts import Encoder, Prompt, synthetic_prompts, warm_up_prompts
from forerun.errors import LaunchError

MIXED = "mixed"


@dataclass(frozen=True)
class Point:
    streams: int = 1
    context: int | None = None  # None: each prompt's own length
    temperature: float = 0.0
    top_p: float = 1.0
    simulated_length: float | None = None


@dataclass(frozen=True)
class Wave:
    """Requests that start together. Stream i has the seed `seed + i`."""

    task: str
    prompts: list[Prompt]
    max_new_tokens: int
    temperature: float
    top_p: float
    ignore_eos: bool
    seed: int


@dataclass(frozen=True)
class Stage:
    point: Point
    warm_up: Wave
    waves: list[Wave]


@dataclass(frozen=True)
class Sweep:
    streams: Sequence[int] = (1,)
    contexts: Sequence[int | None] = (None,)
    temperatures: Sequence[float] = (0.0,)
    top_ps: Sequence[float] = (1.0,)
    simulated_lengths: Sequence[float | None] = (None,)
    rounds: int = 2
    max_new_tokens: int = 96
    warm_up_tokens: int = 32
    ignore_eos: bool = False

    def points(self) -> list[Point]:
        """The simulated length changes most slowly, since it needs a new engine."""
        axes = product(self.simulated_lengths, self.contexts, self.temperatures, self.top_ps, self.streams)
        points = (Point(n, context, heat, top_p if heat else 1.0, length) for length, context, heat, top_p, n in axes)
        return list(dict.fromkeys(points))


def plan(sweep: Sweep, prompts: Sequence[Prompt] | None, encoder: Encoder | None) -> list[Stage]:
    """Without prompts, every point has a context, and gets random ids."""
    generator = random.Random(0)
    return [_stage(point, sweep, prompts, encoder, generator) for point in sweep.points()]


def _stage(
    point: Point, sweep: Sweep, prompts: Sequence[Prompt] | None, encoder: Encoder | None, generator: random.Random
) -> Stage:
    def prepare(prompt: Prompt) -> Prompt:
        if encoder is None or prompts is None:
            return prompt
        return encoder.pad(prompt, point.context, prompts, generator) if point.context else encoder.encode(prompt)

    if prompts is None:
        assert point.context
        groups = [synthetic_prompts(point.streams, point.context, generator) for _ in range(1 + sweep.rounds)]
    else:
        groups = [warm_up_prompts(point.streams), *_groups(prompts, point.streams, sweep.rounds)]
    warm_up, *waves = (
        Wave(
            task=group[0].task if len({prompt.task for prompt in group}) == 1 else MIXED,
            prompts=[prepare(prompt) for prompt in group],
            max_new_tokens=sweep.max_new_tokens,
            temperature=point.temperature,
            top_p=point.top_p,
            ignore_eos=sweep.ignore_eos or prompts is None,
            seed=index * point.streams,
        )
        for index, group in enumerate(groups)
    )
    return Stage(point, replace(warm_up, max_new_tokens=sweep.warm_up_tokens), waves)


def _groups(prompts: Sequence[Prompt], streams: int, rounds: int) -> list[list[Prompt]]:
    """One stream takes each task in turn. More streams mix the tasks, as a server's traffic does."""
    by_task: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_task.setdefault(prompt.task, []).append(prompt)
    layers = [[prompt for prompt in layer if prompt] for layer in zip_longest(*by_task.values())]
    if streams == 1:
        return [[prompt] for prompt in chain(*layers[:rounds])]
    if len(prompts) < streams:
        raise LaunchError(
            f"{streams} streams need as many different prompts, and there are {len(prompts)}; "
            "give a larger --prompts file, or --context N for random ids"
        )
    order = list(chain(*layers))
    return [[order[(turn * streams + index) % len(order)] for index in range(streams)] for turn in range(rounds)]


@dataclass(frozen=True)
class Room:
    """How much a contestant must hold at once."""

    streams: int
    stream_tokens: int
    total_tokens: int

    @classmethod
    def needed_by(cls, stages: Sequence[Stage]) -> "Room":
        spare = 320  # for two steps of the widest tree, and rounding to pages
        waves = [wave for stage in stages for wave in (stage.warm_up, *stage.waves)]
        sizes = [[len(prompt.ids or ()) + wave.max_new_tokens + spare for prompt in wave.prompts] for wave in waves]
        return cls(max(map(len, sizes)), max(map(max, sizes)), max(map(sum, sizes)))
