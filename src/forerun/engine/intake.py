"""New jobs on their way to the scheduler. One with a grammar waits here until that is compiled."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forerun.engine.masks import Masks
from forerun.engine.messages import Job, Ready, Update
from forerun.engine.scheduler import Scheduler
from forerun.errors import RequestError
from forerun.runtime.ranks import Ranks

if TYPE_CHECKING:
    from forerun.engine.grammar_compiler import GrammarCompiler

_IDLE_WAIT = 0.005  # seconds; short, since other jobs may arrive meanwhile


@dataclass(eq=False)
class _Compilation:
    """The work on one grammar. It runs first in rank 0's sandbox, and then in the process of every rank."""

    grammar: str
    future: Future[Any]
    is_validated: bool = False
    job_ids: set[int] = field(default_factory=set)


class Intake:
    def __init__(self, ready: Ready, scheduler: Scheduler, masks: Masks, ranks: Ranks) -> None:
        self._ready, self._scheduler, self._masks, self._ranks = ready, scheduler, masks, ranks
        self.compiling: dict[int, tuple[Job, _Compilation]] = {}
        self._compiler: GrammarCompiler | None = None

    def submit(self, job: Job) -> None:
        if job.grammar is None:
            self._scheduler.submit(job)
            return
        _, compilation = next(reversed(self.compiling.values()), (None, None))
        # One request's answers share the very string. Matching by text would let timing reveal others' grammars.
        if compilation is None or compilation.grammar is not job.grammar:
            future = self.compiler().measure_compilation(job.grammar) if self._ranks.rank == 0 else Future[float]()
            compilation = _Compilation(job.grammar, future)
        compilation.job_ids.add(job.id)
        self.compiling[job.id] = job, compilation

    def compiler(self) -> "GrammarCompiler":
        if self._compiler is None:
            from forerun.engine.grammar_compiler import GrammarCompiler  # only grammars need llguidance

            self._compiler = GrammarCompiler(self._ready)
        return self._compiler

    def abort(self, job_id: int) -> None:
        if job_id in self.compiling:
            self._remove_job(job_id)
        self._scheduler.abort(job_id)

    def collect(self) -> list[Update]:
        """Pass on the jobs whose grammars are ready, and end those whose grammars are not valid."""
        if not self.compiling:
            return []
        if self._scheduler.idle and self._ranks.rank == 0:
            wait({compilation.future for _, compilation in self.compiling.values()}, _IDLE_WAIT, FIRST_COMPLETED)
        failures = []
        # The other ranks wait for those that rank 0 has compiled.
        for job_id, error, cpu_seconds in self._ranks.decide("grammars", self._poll_compilations()):
            job, compilation = self.compiling[job_id]
            if error is not None:
                failures.append(Update(job_id, [], "error", None, [], None, None, 0, 0, error=error))
                self._remove_job(job_id)
            elif cpu_seconds is None:
                self._schedule_job(job, compilation)
            elif not compilation.is_validated:
                compilation.future = self.compiler().compile(compilation.grammar, cpu_seconds)
                compilation.is_validated = True
        return failures

    def _poll_compilations(self) -> list[tuple[int, str | None, float | None]]:
        """For each job that has finished a stage: its id, its error, and its CPU seconds if that was the sandbox."""
        results: list[tuple[int, str | None, float | None]] = []
        for job_id, (_, compilation) in self.compiling.items():
            if compilation.future.done():
                if isinstance(error := compilation.future.exception(), RequestError):
                    results.append((job_id, str(error), None))
                else:
                    results.append((job_id, None, None if compilation.is_validated else compilation.future.result()))
        return results

    def _schedule_job(self, job: Job, compilation: _Compilation) -> None:
        from forerun.engine.grammar import Constraint

        constraint = Constraint(compilation.future.result(), self._ready.vocab_size, job.end_tokens)
        self._masks.constraints[job.id] = constraint
        self._scheduler.submit(job, constraint)
        self._remove_job(job.id)

    def _remove_job(self, job_id: int) -> None:
        _, compilation = self.compiling.pop(job_id)
        compilation.job_ids.remove(job_id)
        if not compilation.job_ids:
            compilation.future.cancel()

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()
