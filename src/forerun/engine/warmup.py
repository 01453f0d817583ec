"""Steps run at launch, to compile the kernels and to measure what the planner must know."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import inf
from random import Random
from statistics import median

from forerun.config.settings import Settings
from forerun.engine.budget import FixedBudget, Timing, Trace
from forerun.engine.costs import LADDER, CostModel
from forerun.engine.messages import Job, Sampling
from forerun.engine.planner import Costs, Planner
from forerun.engine.scheduler import Scheduler
from forerun.engine.step import Launcher
from forerun.ops.records import MAX_TOP
from forerun.runtime.graphs import entry_bucket
from forerun.runtime.ranks import Ranks

_GREEDY = Sampling(seed=0)
_FILTERED = Sampling(seed=0, temperature=1.0, top_p=0.9)
_EVERYTHING = Sampling(seed=0, temperature=1.0, top_p=0.9, presence_penalty=0.1)
# Once a step takes this many times the least, arithmetic is its limit, and larger ones follow by proportion.
_COMPUTE_BOUND = 2.2
# Graphs are recorded at launch for up to so many requests and rows, if a step is at least this quick.
_SMALL_BATCH, _FEW_ROWS, _QUICK_SECONDS = 16, 32, 0.025


@dataclass(frozen=True)
class Warmup:
    settings: Settings
    scheduler: Scheduler
    launcher: Launcher
    context_length: int
    ranks: Ranks

    def compile(self) -> None:
        settings = self.settings
        full = FixedBudget(settings.speculative_eagle_topk, min(self._width, 8), levels=2)
        self._run(1, 4, [full, None], _EVERYTHING, 0)
        if settings.kernel_backend != "triton":
            return
        self._run(1, 2, [None], Sampling(seed=0, temperature=1.0), 5)
        self._run(1, 2, [None], top=MAX_TOP)
        # Triton compiles a kernel for each tile, and the tile follows the row count. The largest go first, so that
        # the rest reuse their memory.
        for size in reversed(_doublings(settings.chunked_prefill_size)):
            self._run(1, size, [replace(full, total_rows=min(size, self._width))])
        for size in 2, 4, 8, 16, 32, 64:  # short prompts take the same attention as trees, without their logits
            self._run(max(settings.chunked_prefill_size // size, 1), size, [None])
        for requests in reversed(_doublings(settings.max_running_requests)):
            # A pinned shape runs in full, so that too little memory for its logits shows now.
            width = min(self._width, 4) if settings.speculative_adaptive else self._width
            self._run(requests, 1, [replace(full, total_rows=requests * width)])

    def record(self, planner: Planner | None) -> None:
        """A quick step's graph takes longer to record than to run, so record those of small batches now."""
        timings = [trace.verify_timing.seconds for trace in self._run(1, 1, [None] * 2)]
        if self.settings.disable_cuda_graph or self.ranks.decide("slow", min(timings, default=inf) > _QUICK_SECONDS):
            return
        for sampling in [_GREEDY] if self.launcher.always_filtered else [_GREEDY, _FILTERED]:
            for requests in range(1, min(self.settings.max_running_requests, _SMALL_BATCH) + 1):
                budgets: list[FixedBudget | None] = [None]
                if planner and requests == entry_bucket(requests):
                    breadth = self.ranks.decide("breadth", planner.breadth(requests))
                    most = min(requests * self._width, _FEW_ROWS)
                    budgets += [
                        FixedBudget(breadth, int(rows), 1, 1) for rows in planner.ladder if requests <= rows <= most
                    ]
                    budgets += [FixedBudget(breadth, requests, levels=2)]
                self._run(requests, 1, budgets, sampling)

    def measure(self) -> Planner:
        verifier, breadth = self.launcher.verifier, self.settings.speculative_eagle_topk
        sizes = verifier.model.sizes
        verify: dict[int, float] = {}
        recordings = []
        for rows in (1, *(rows for rows in _doublings(int(LADDER[-1])) if rows >= 4)):
            budget = FixedBudget(1, rows, levels=1, drafters=1) if rows > 1 else None
            # Rows that are padding all choose the same experts, so with experts each row is a request.
            traces = self._run(rows if sizes.mixture else -(-rows // self._width), 1, [budget] * 2)
            for trace in traces:
                _keep_least(verify, trace.rows, trace.verify_timing)
            if [trace.verify_timing.typical for trace in traces] == [False, True]:
                recordings.append(max(traces[0].verify_timing.seconds - traces[1].verify_timing.seconds, 0))
            bound = bool(verify) and max(verify.values()) > _COMPUTE_BOUND * min(verify.values())
            if self.ranks.decide("compute-bound", bound):
                break

        stages: dict[Hashable, dict[int, float]] = defaultdict(dict)
        for rows in breadth, max(verify, default=1):
            requests = min(-(-rows // breadth), self.settings.max_running_requests)
            for trace in self._run(requests, 1, [FixedBudget(breadth, requests, levels=2)] * 2):
                for stage, timing in zip(trace.stages, trace.stage_timings, strict=True):
                    _keep_least(stages[stage.kind], requests * breadth, timing)

        # Both shares are of all ranks together.
        attending, parameters = sizes.kv_shape.layers * sizes.head_size, sizes.active_parameters
        key_share = 2 * attending * max(sizes.kv_heads, self.ranks.size) / parameters
        pair_share = 4 * attending * sizes.heads / parameters

        def model(measured: dict[int, float]) -> CostModel:
            # A context of a few tokens leaves no step to time. Then the first real steps correct this guess.
            return CostModel(measured or {1: 1e-3}, key_share, pair_share)

        kinds = {stage.kind for stage in verifier.speculator.lineup.stages}
        costs = Costs(model(verify), {kind: model(stages[kind]) for kind in kinds}, median(recordings or [0]))
        return Planner(costs, self._width, breadth, verifier.ops.row_bucket)

    @property
    def _width(self) -> int:
        return self.launcher.verifier.speculator.lineup.width

    def _run(
        self,
        requests: int,
        prompt: int,
        budgets: list[FixedBudget | None],
        sampling: Sampling = _GREEDY,
        top: int | None = None,
    ) -> list[Trace]:
        """Prefill some requests, and then trace a step in which they all decode for each budget."""
        scheduler, prompt = self.scheduler, max(min(prompt, self.context_length - len(budgets) - 1), 1)
        requests = min(requests, self.settings.max_running_requests)
        cap = min(self.context_length - prompt, len(budgets) * self._width + requests + 1)
        vocabulary = range(self.launcher.verifier.model.sizes.vocabulary)
        for index in range(requests):
            tokens = Random(index).choices(vocabulary, k=prompt)  # varied, like the experts that real text chooses
            scheduler.submit(Job(index, tokens, cap, sampling, top_logprobs=top, cache_salt=str(index)))
        traces: list[Trace] = []
        while len(traces) < len(budgets) and (plan := scheduler.schedule()):
            decoding = not plan.chunks
            step = self.launcher.launch(plan, budgets[len(traces)] if decoding else None)
            scheduler.depart(plan, step.launched)
            report, trace = step.wait()
            scheduler.land(report.results(self.launcher.verifier.speculator.lineup.voter_names))
            traces += [trace] * decoding
        for index in range(requests):
            scheduler.abort(index)
        scheduler.flush()
        return traces


def _doublings(most: int) -> list[int]:
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]


def _keep_least(measured: dict[int, float], rows: int, timing: Timing) -> None:
    if timing.typical:
        measured[rows] = min(timing.seconds, measured.get(rows, inf))
