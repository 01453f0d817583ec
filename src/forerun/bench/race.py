"""Timing contestants in turn, wave by wave, so that a drifting machine treats them alike."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from forerun.bench.contestant import Contestant, Entry, Profile
from forerun.bench.figures import Figures, Trace, measure, over_tasks
from forerun.bench.workload import Point, Stage, Wave
from forerun.errors import EngineError, LaunchError, RequestError

Progress = Callable[[str, int], None]  # what is happening, and how many more waves have been timed


@dataclass(frozen=True)
class Result:
    """One contestant at one point."""

    name: str
    rival: str | None
    point: Point
    profile: Profile
    mean: Figures
    tasks: dict[str, Figures]
    tokens: int


class _Lane:
    """An entry, kept running, warm, and ignorant of each prompt that it is about to be timed on."""

    def __init__(self, entry: Entry, progress: Progress) -> None:
        self.entry, self._progress = entry, progress
        self.resources = ExitStack()
        self._contestant: Contestant | None = None
        self._length: float | None = None
        self._seen: set[str] = set()

    def stop(self) -> None:
        self._contestant = None
        self._seen.clear()
        self.resources.close()

    def _running(self) -> Contestant:
        if self._contestant is None:
            self._progress(f"starting {self.entry.name}", 0)
            self._contestant = self.resources.enter_context(self.entry.start(self._length))
        return self._contestant

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (LaunchError, RequestError, EngineError) as error:
            raise type(error)(f"{self.entry.name}: {error}") from None

    def check(self, stages: Sequence[Stage]) -> None:
        keys = [prompt.key for stage in stages for wave in stage.waves for prompt in wave.prompts]
        with self._blamed():
            if not self.entry.restartable and len(set(keys)) < len(keys) and not self._running().flush():
                raise LaunchError(
                    "it has no /flush_cache, and this sweep repeats prompts, whose answers it might remember; "
                    "time one point for each start of that server, or use --context"
                )

    def prepare(self, stage: Stage) -> None:
        if self.entry.simulates and self._length != stage.point.simulated_length:
            self.stop()
            self._length = stage.point.simulated_length
        with self._blamed():
            if self._remembers(stage.waves):
                self.stop()
            self._warm_up(stage)

    def _remembers(self, waves: Sequence[Wave]) -> bool:
        """Flushes. Where that is impossible, only a restart forgets."""
        if self._running().flush() or self._seen.isdisjoint(prompt.key for wave in waves for prompt in wave.prompts):
            return False
        if not self.entry.restartable:
            raise EngineError("its cache could not be flushed")
        return True

    def _warm_up(self, stage: Stage) -> None:
        contestant = self._running()
        if stage.warm_up.max_new_tokens:
            self._progress(f"warming up {self.entry.name}", 0)
            contestant.run(stage.warm_up)

    def time(self, stage: Stage, wave: Wave) -> list[Trace]:
        with self._blamed():
            if self._remembers([wave]):
                self.stop()
                self._warm_up(stage)
            self._seen.update(prompt.key for prompt in wave.prompts)
            self._progress(f"{self.entry.name}: {wave.task}", 0)
            return self._running().run(wave)

    def result(self, stage: Stage, timed: Sequence[list[Trace]]) -> Result:
        by_task: dict[str, list[list[Trace]]] = {}
        for wave, traces in zip(stage.waves, timed, strict=True):
            by_task.setdefault(wave.task, []).append(traces)
        tasks = {task: measure(waves) for task, waves in by_task.items()}
        tokens = sum(trace.events[-1][1] for traces in timed for trace in traces)
        with self._blamed():
            profile = self._running().profile()
        return Result(
            self.entry.name, self.entry.rival, stage.point, profile, over_tasks([*tasks.values()]), tasks, tokens
        )


def race(entries: Sequence[Entry], stages: Sequence[Stage], progress: Progress) -> Generator[list[Result], None, None]:
    """Yields each point's results as it finishes. Close the iterator to stop the contestants early."""
    lanes = [_Lane(entry, progress) for entry in entries]
    with ExitStack() as stack:
        for lane in lanes:
            stack.enter_context(lane.resources)
            lane.check(stages)
        for stage in stages:
            for lane in lanes:
                lane.prepare(stage)
            timed: dict[_Lane, list[list[Trace]]] = {lane: [] for lane in lanes}
            for turn, wave in enumerate(stage.waves):
                first = turn % len(lanes)
                for lane in lanes[first:] + lanes[:first]:
                    timed[lane].append(lane.time(stage, wave))
                    progress(f"{lane.entry.name}: {wave.task}", 1)
            yield [lane.result(stage, timed[lane]) for lane in lanes]
