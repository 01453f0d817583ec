"""The engine's loop, on tokens: schedule, launch, and take in the results."""

import gc
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.config.resolve import check_given, resolve
from forerun.engine import agreement
from forerun.engine.assembly import assemble, phase
from forerun.engine.budget import FixedBudget, SharedBudget
from forerun.engine.intake import Intake
from forerun.engine.launch import gather_facts
from forerun.engine.messages import Job, Update
from forerun.engine.plan import Plan
from forerun.engine.planner import AdaptiveBudget
from forerun.engine.referee import Referee
from forerun.engine.step import Step
from forerun.engine.warmup import Warmup
from forerun.errors import LaunchError
from forerun.runtime.ranks import Ranks
from forerun.runtime.transfer import Moment

logger = logging.getLogger("forerun")

_HOST = torch.device("cpu")


class _Flying(NamedTuple):
    step: Step
    budget: AdaptiveBudget | FixedBudget | None
    launch_seconds: float  # the host's


class Core:
    """Make and use it on one thread. With several ranks, each has a core, and all get the same calls."""

    def __init__(self, given: Mapping[str, Any], ranks: Ranks | None = None) -> None:
        self._ranks = ranks = ranks or Ranks()
        checked = check_given(given)
        if checked.get("tp_size", 1) != ranks.size:
            raise LaunchError("This runs on one rank. Only `forerun serve` and `Engine` take --tp-size.")
        facts = gather_facts(checked | {"base_gpu_id": checked.get("base_gpu_id", 0) + ranks.local})
        resolved = resolve(checked, facts)
        for warning in resolved.warnings:
            logger.warning(warning)
        self.settings = settings = agreement.common_settings(resolved.settings, checked, facts.device.name, ranks)
        try:
            self.scheduler, self.launcher, self._updater, self.ready = assemble(settings, ranks)
            self._speculator = self.launcher.verifier.speculator
            self._lineup = self._speculator.lineup
            self._referee = Referee(self._lineup, self._speculator.tree(0).price, self.launcher.verifier.simulation)
            warmup = Warmup(settings, self.scheduler, self.launcher, self.ready.context_length, ranks)
            with phase("Compiled the kernels and measured their costs"):
                warmup.compile()
                planner = warmup.measure() if settings.speculative_adaptive and self._lineup.drafters else None
                if not settings.skip_server_warmup:
                    warmup.record(planner)
        except torch.OutOfMemoryError as error:
            raise LaunchError(
                f"{settings.device} ran out of memory at launch. Lower --mem-fraction-static "
                f"(now {settings.mem_fraction_static}), --chunked-prefill-size or --max-running-requests."
            ) from error
        self.planner = planner if ranks.rank == 0 else None
        self._flying: _Flying | None = None
        self._intake = Intake(self.ready, self.scheduler, self._speculator.masks, ranks)
        self.flush()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._intake.compiling

    def expect_grammars(self) -> None:
        """The first grammar stalls every stream while the tokenizer is read, unless that was done beforehand."""
        self._intake.compiler().compile('start: "x"').exception()

    def submit(self, job: Job) -> None:
        self._intake.submit(job)

    def abort(self, job_id: int) -> None:
        self._intake.abort(job_id)

    def step(self) -> list[Update]:
        """With overlap, launch one step and land the one before it, so that the device never waits for the host."""
        updates = self._intake.collect()
        landing = [self._flying, launched := self._launch()]
        # A grammar must see a step's tokens before the next can be masked.
        overlaps = launched and not self.settings.disable_overlap_schedule and not launched.step.plan.constrained
        self._flying = landing.pop() if overlaps else None
        for flying in filter(None, landing):
            updates += self._land(flying, overlapped=flying is not launched)
        agreement.check_same_tokens(updates, self._ranks)
        if self.idle:
            self.scheduler.check_idle_accounts()
        return updates

    def flush(self) -> None:
        self.scheduler.flush()
        self._referee.reset_statistics()
        for drafter in self._lineup.drafters:
            drafter.forget()

    def update_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Only when idle, like the next. Drafts made from the target follow, and a RequestError changes nothing."""
        agreement.all_or_none(partial(self._updater.from_tensors, tensors), self._ranks)
        self.flush()

    def update_weights_from_disk(self, path: str) -> None:
        folder, overrides = self.settings.download_dir, self.settings.json_model_override_args
        sizes = self.launcher.verifier.model.sizes
        stage = partial(self._updater.stage_checkpoint, path, folder, sizes, overrides)
        agreement.commit_on_all_ranks(stage, self._ranks)
        self.flush()

    def stats(self) -> dict[str, Any]:
        pool = self.scheduler.pool
        return self._referee.statistics() | {
            "num_running_reqs": len(self.scheduler.running),
            "num_waiting_reqs": len(self.scheduler.waiting) + len(self._intake.compiling),
            "num_used_tokens": min((pool.pages - pool.available) * pool.page_size, self.ready.pool_tokens),
            "num_cached_tokens": pool.evictable * pool.page_size,
            "num_retractions": self.scheduler.preemptions,
            "num_graphs": len(self.launcher.graphs),
        }

    def close(self) -> None:
        """Give the device's memory back."""
        if self._flying:
            self._flying.step.parcel.sent.wait()
        self._intake.close()
        del self.launcher, self._speculator, self._lineup, self._referee, self._flying, self._intake, self._updater
        gc.collect()
        if self.settings.device != "cpu":
            torch.get_device_module(self.settings.device).empty_cache()

    def _launch(self) -> _Flying | None:
        began = Moment(_HOST)
        running_jobs = (seat.request.job for seat in self.scheduler.running.values())
        plan = self.scheduler.schedule(deferred_ids=self._speculator.masks.start_step(running_jobs))
        agreement.check_same_plan(plan, self._ranks)
        if plan is None:
            return None
        budget = self._budget(plan) if self._ranks.rank == 0 else None
        step = self.launcher.launch(plan, SharedBudget.of(budget, self._ranks))
        self.scheduler.depart(plan, step.launched)
        return _Flying(step, budget, Moment(_HOST).seconds_since(began))

    def _budget(self, plan: Plan) -> AdaptiveBudget | FixedBudget | None:
        trees = plan.trees
        if not self._lineup.drafters or not any(tree.job.speculate for tree in trees):
            return None
        if self.planner is None:
            rows = self.launcher.verifier.ops.row_bucket(len(trees)) * self._lineup.width
            return FixedBudget(self.settings.speculative_eagle_topk, rows)
        if self.planner.rests(len(trees)) and not plan.constrained:
            return None
        return self.planner.budget(plan)

    def _land(self, flying: _Flying, overlapped: bool) -> list[Update]:
        step, budget, launch_seconds = flying
        if overlapped:
            step.parcel.sent.wait()  # so that only the host's own work is counted
        began = Moment(_HOST)
        report, trace = step.wait()
        self._referee.judge(report)
        if isinstance(budget, AdaptiveBudget):
            budget.learn(trace)
        if self.planner and trace.stages:
            # Overlap hides the host's work only as long as the device's lasts.
            timed = sum(timing.seconds for timing in (*trace.stage_timings, trace.verify_timing))
            self.planner.note_bookkeeping(max(launch_seconds + Moment(_HOST).seconds_since(began) - timed, 0))
        return self.scheduler.land(report.results(self._lineup.voter_names))
