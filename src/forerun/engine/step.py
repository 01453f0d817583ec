"""Launching a plan on the device, without waiting for it."""

from dataclasses import dataclass
from functools import partial

from forerun.cache.pool import PagePool
from forerun.engine.budget import Budget, Stage, Timing, Trace
from forerun.engine.plan import Launched, Plan
from forerun.engine.report import Report
from forerun.engine.speculator import Proposed, Span
from forerun.engine.state import adjusts_logits, filters_logits, has_processed_logprobs
from forerun.engine.verifier import Verifier, Wants
from forerun.ops.records import MAX_TOP, Shape
from forerun.runtime.graphs import Graphs, GraphSize, entry_bucket
from forerun.runtime.transfer import Moment, Parcel


@dataclass(frozen=True)
class Step:
    """A step in flight."""

    plan: Plan
    shape: Shape
    stages: list[Stage]
    spans: list[Span]  # of the stages, and then of verification
    parcel: Parcel

    @property
    def launched(self) -> Launched:
        most_advance = self.shape.depth + 1 if self.shape.width > 1 else 1
        return Launched(self._tree_rows, most_advance, any(stage.catches_up for stage in self.stages))

    def wait(self) -> tuple[Report, Trace]:
        report = Report(self.plan, self.shape.trees, self.parcel.open(), self.stages)
        *drafting, verifying = (Timing(end.seconds_since(start), typical) for start, end, typical in self.spans)
        history = report.history if self.stages else None
        return report, Trace(self.stages, drafting, history, self._tree_rows, verifying, report.tree_tokens)

    @property
    def _tree_rows(self) -> int:
        return self.shape.samples - self.shape.chunks


@dataclass(frozen=True)
class Launcher:
    verifier: Verifier
    graphs: Graphs
    pool: PagePool
    always_filtered: bool  # the sampler pays only for the rows that have filters, so one graph can serve all

    def launch(self, plan: Plan, budget: Budget | None) -> Step:
        verifier, ops, speculator = self.verifier, self.verifier.ops, self.verifier.speculator
        trees = entry_bucket(len(plan.trees))
        verifier.state.apply(plan, trees, budget.weights if budget else None, self.pool)
        verifier.state.follow(plan.orders, verifier.cache, self.pool)
        for admission in plan.admissions:
            speculator.admit(admission)

        ends = [tree.length + tree.slack for tree in plan.trees] + [chunk.length + chunk.size for chunk in plan.chunks]
        positions = verifier.state.tables.slots.shape[1]
        context = min(ops.context_bucket(max(ends) + speculator.lineup.lookahead), positions)
        proposed = speculator.propose(plan, trees, context, budget)
        wants = self._wants(plan, trees, proposed)
        shape_of = partial(self._shape, plan, trees, proposed.planted, context)

        def ready(rows: int) -> bool:
            return bool(plan.chunks) or self.graphs.ready((shape_of(rows), wants), GraphSize(trees, rows))

        rows = budget.rows(proposed.forest, ready) if budget and proposed.planted else ops.row_bucket(len(plan.trees))
        if plan.constrained:
            speculator.masks.prepare(plan, proposed.forest if proposed.corrected else None, rows)
        if verifier.simulation and proposed.planted:
            verifier.simulation.draw(verifier.ranks)

        shape, typical, start = shape_of(rows), not plan.chunks and ready(rows), Moment(ops.device)
        work = partial(verifier.run, shape, wants)
        size = GraphSize(entry_bucket(len(plan.entries)), shape.rows, has_prefill=bool(plan.chunks))
        manifest = work() if wants.scored else self.graphs.run((shape, wants), size, work)
        parcel = verifier.outbox.send(manifest)
        return Step(plan, shape, proposed.stages, [*proposed.spans, Span(start, parcel.sent, typical)], parcel)

    def _shape(self, plan: Plan, trees: int, planted: bool, context: int, tree_rows: int) -> Shape:
        lineup = self.verifier.speculator.lineup
        # No tree needs far more than its even share, and narrow trees make for lighter kernels.
        width = min(_power_of_two(4 * tree_rows // trees), lineup.width, tree_rows) if planted else 1
        sizes = [chunk.size for chunk in plan.chunks]
        chunks, span = entry_bucket(len(sizes)), _power_of_two(max(sizes, default=1))
        rows = self.verifier.ops.row_bucket(tree_rows + sum(sizes)) if sizes else tree_rows
        return Shape(trees, width, lineup.depth if width > 1 else 1, chunks, span, rows, tree_rows + chunks, context)

    def _wants(self, plan: Plan, trees: int, proposed: Proposed) -> Wants:
        jobs = [entry.job for entry in plan.entries]
        top = max((max(job.top_logprobs, 1) for job in jobs if job.top_logprobs is not None), default=0)
        vocabulary = self.verifier.model.sizes.vocabulary
        return Wants(
            drafted=proposed.planted,
            adjusted=any(adjusts_logits(job.sampling) for job in jobs),
            filtered=self.always_filtered or any(filters_logits(job.sampling) for job in jobs),
            masked=plan.constrained,
            top_logprobs=top and min(next(k for k in (1, 5, MAX_TOP) if k >= top), vocabulary),
            processed_logprobs=bool(top) and any(map(has_processed_logprobs, jobs)),
            watched=MAX_TOP * any(job.watched_tokens for job in jobs),
            scored=tuple((entry, chunk.scored) for entry, chunk in enumerate(plan.chunks, trees) if chunk.scored),
        )


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
