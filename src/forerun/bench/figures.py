"""From the arrival times of tokens to the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, geometric_mean


@dataclass(frozen=True)
class Trace:
    """One stream of a wave."""

    prompt_tokens: int
    events: list[tuple[float, int]]  # seconds since the wave began, and tokens so far; never empty
    steps: int | None  # forward passes of the target after the one that gave the first token, if the contestant tells


@dataclass(frozen=True)
class Figures:
    """Rates are in tokens a second, over all streams. None means that the runs do not show it."""

    decode_rate: float | None
    total_rate: float | None
    prefill_rate: float | None
    first_token_seconds: float | None
    tokens_per_step: float | None
    step_seconds: float | None


def measure(waves: Sequence[Sequence[Trace]]) -> Figures:
    """Decoding is timed from when every stream of a wave has begun. Tokens that came by then earn no credit."""
    traces = [trace for wave in waves for trace in wave]
    prefill_seconds = total_seconds = stream_seconds = 0.0
    decoded = 0
    for wave in waves:
        begun = max(trace.events[0][0] for trace in wave)
        prefill_seconds += begun
        total_seconds += max(trace.events[-1][0] for trace in wave)
        for trace in wave:
            end, tokens = trace.events[-1]
            decoded += tokens - max(count for time, count in trace.events if time <= begun)
            stream_seconds += max(end - begun, 0.0)
    steps = 0 if any(trace.steps is None for trace in traces) else sum(trace.steps or 0 for trace in traces)
    tokens_per_step = _ratio(sum(trace.events[-1][1] - 1 for trace in traces), steps)
    return Figures(
        decode_rate=_ratio(decoded, total_seconds - prefill_seconds),
        total_rate=_ratio(sum(trace.events[-1][1] for trace in traces), total_seconds),
        prefill_rate=_ratio(sum(trace.prompt_tokens for trace in traces), prefill_seconds),
        first_token_seconds=fmean(trace.events[0][0] for trace in traces),
        tokens_per_step=tokens_per_step,
        step_seconds=_ratio(stream_seconds * (tokens_per_step or 0), decoded),
    )


def over_tasks(tasks: Sequence[Figures]) -> Figures:
    """Geometric means, so that no task outweighs the others. A figure that one task lacks has no mean."""
    columns = ([vars(task)[item.name] for task in tasks] for item in fields(Figures))
    return Figures(*(None if None in column else geometric_mean(column) for column in columns))


def _ratio(amount: float, base: float) -> float | None:
    return amount / base if amount > 0 and base > 0 else None
