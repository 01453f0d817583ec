"""Stepping until the time is up: the schedule, progress and saves."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from forerun.errors import LaunchError
from forerun.training.folder import STATE
from forerun.training.judges import Steps
from forerun.training.lesson import Reading
from forerun.training.options import Options
from forerun.training.team import Team
from forerun.training.trainer import Trainer

_WARM_UP = 0.02  # of the run
_MEASUREMENTS = 8
_SAY_EVERY = 30.0
_WORK_PER_SAVE = 20  # however slow the disk, saving takes a small share of the time
_MOST_DROPPED = 8  # steps in a row


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0  # of answers, counted each time that they are trained on
    taken: int = 0  # `Feed.taken`

    def share(self, options: Options) -> float:
        if options.steps is None:
            return self.seconds / (60 * options.minutes)
        return self.steps / options.steps if options.steps else 1.0


def learning_rate(peak: float, share: float, step: int) -> float:
    """Up for a moment, and then straight down to nothing at the end."""
    return peak * min(max(share / _WARM_UP, step / 30), 1) * (1 - share)


def run_steps(
    trainer: Trainer,
    held_out: Sequence[Reading],
    progress: Progress,
    options: Options,
    team: Team,
    save: Callable[[], None],
) -> Steps:
    """Returns the last measurement. A signal saves the state and raises KeyboardInterrupt."""
    team.say("\n   step  minutes  tokens/s    loss  held-out: first guess  tokens a step")
    began, said, said_tokens = time.perf_counter() - progress.seconds, progress.seconds, progress.tokens
    next_save, losses, dropped = progress.seconds + options.save_every, list[float](), 0

    def say(steps: Steps | None) -> None:
        nonlocal said, said_tokens
        rate = (progress.tokens - said_tokens) / max(progress.seconds - said, 1e-9)
        line = f"{progress.steps:7}{progress.seconds / 60:9.1f}"
        line += f"{rate:10,.0f}{fmean(losses):8.3f}" if losses else " " * 18
        team.say(
            line + (f"{steps.first_right / max(steps.steps, 1):23.1%}{steps.tokens_per_step:15.2f}" if steps else "")
        )
        said, said_tokens = progress.seconds, progress.tokens
        losses.clear()

    with _stop_requests() as stop:
        while (share := progress.share(options)) < 1:
            progress.steps += 1
            loss, tokens = trainer.step(
                progress.steps, learning_rate(trainer.recipe.learning_rate, share, progress.steps)
            )
            dropped = dropped + 1 if math.isnan(loss) else 0
            if dropped == _MOST_DROPPED:
                raise LaunchError(
                    "The gradients are not finite. If the target overflows, give --dtype bfloat16 or float32; "
                    f"otherwise lower --learning-rate. Delete {STATE} in the output folder to start afresh."
                )
            losses += [] if dropped else [loss]
            # Every process follows the first one's clock, so that they all decide alike.
            clocks, counts, stops = zip(*team.gather((time.perf_counter() - began, tokens, stop.is_set())), strict=True)
            progress.seconds, progress.tokens = clocks[0], progress.tokens + sum(counts)

            if any(stops) or progress.seconds >= next_save:
                before = time.perf_counter()
                save()
                spent = team.gather(time.perf_counter() - before)[0]
                next_save = progress.seconds + max(options.save_every, _WORK_PER_SAVE * spent)
            if any(stops):
                team.say(f"Stopped and saved at step {progress.steps}. The same command resumes.")
                raise KeyboardInterrupt
            if int(share * _MEASUREMENTS) < int(progress.share(options) * _MEASUREMENTS) < _MEASUREMENTS:
                say(trainer.measure(held_out))
            elif progress.seconds >= said + _SAY_EVERY:
                say(None)
    save()
    say(steps := trainer.measure(held_out))
    return steps


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM wait for the end of the step."""
    stop, on_main = threading.Event(), threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM) if on_main
    }
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
