"""Prometheus metrics, under SGLang's names, so that its dashboards work."""

import time
from collections import Counter as Tally
from collections import deque
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from forerun.api.answer import Answer
from forerun.api.frontend import Frontend
from forerun.api.native import speculation_info

WINDOW_SECONDS = 10  # of the gauges that are rates or ratios

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished answers.",
    "generation_tokens": "Generated tokens.",
    "cached_tokens": "Prompt tokens of finished answers that came from the prefix cache.",
    "num_requests": "Finished answers, aborted ones included.",
    "num_aborted_requests": "Aborted answers.",
    "num_retracted_requests": "Preemptions of finished answers.",
    "spec_verify_calls": "Verify steps of finished answers.",
}
_GAUGES = {
    "num_running_reqs": "Answers that are running.",
    "num_queue_reqs": "Answers that are waiting.",
    "num_used_tokens": "KV tokens that running answers hold.",
    "max_total_num_tokens": "KV tokens in the pool.",
    "token_usage": "The share of the KV pool that running answers hold.",
    "gen_throughput": "Recent generated tokens a second.",
    "cache_hit_rate": "The share of prompt tokens that came from the cache, in recently finished answers.",
    "spec_accept_length": "Tokens a verify step, in recently finished answers.",
    "spec_accept_rate": "The share of guesses that were accepted, in recently finished answers.",
    "spec_num_steps": "The most levels of a tree.",
    "spec_num_draft_tokens": "The most rows of a tree.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From an answer's arrival to its first token.",
    "inter_token_latency_seconds": "For each later token, its step's time over that step's tokens.",
    "e2e_request_latency_seconds": "From an answer's arrival to its finish.",
}
_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]


class Metrics:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._registry = CollectorRegistry()
        labels = {"model_name": frontend.settings["served_model_name"], "engine_type": "unified"}

        def make(kind: Any, helps: dict[str, str], **more: Any) -> dict[str, Any]:
            return {
                name: kind(f"sglang:{name}", text, list(labels), registry=self._registry, **more).labels(**labels)
                for name, text in helps.items()
            }

        self._counters = make(Counter, _COUNTERS)
        self._gauges = make(Gauge, _GAUGES)
        self._histograms = make(Histogram, _HISTOGRAMS, buckets=_BUCKETS)
        # Each second's counts.
        self._recent: deque[tuple[int, Tally[str]]] = deque(maxlen=WINDOW_SECONDS + 1)

    def advanced(self, tokens: int, seconds: float, first: bool) -> None:
        self._count(generation_tokens=tokens)
        if first:
            self._histograms["time_to_first_token_seconds"].observe(seconds)
        else:
            for _ in range(tokens):
                self._histograms["inter_token_latency_seconds"].observe(seconds / tokens)

    def retired(self, answer: Answer) -> None:
        aborted = answer.finish is not None and answer.finish["type"] == "abort"
        speculation = speculation_info(self._frontend, answer)
        self._count(
            prompt_tokens=len(answer.job.prompt),
            cached_tokens=answer.cached_tokens,
            num_requests=1,
            num_aborted_requests=aborted,
            num_retracted_requests=answer.preemptions,
            spec_verify_calls=speculation.get("spec_verify_ct", 0),
            proposed=speculation.get("spec_num_proposed_drafts", 0),
            accepted=speculation.get("spec_num_correct_drafts", 0),
            verified_tokens=answer.completion_tokens - 1 if speculation else 0,
        )
        if not aborted:
            self._histograms["e2e_request_latency_seconds"].observe(answer.seconds)

    def exposition(self, stats: dict[str, Any]) -> bytes:
        now = time.monotonic()
        since = int(now) - WINDOW_SECONDS
        recent: Tally[str] = Tally()
        for second, counts in list(self._recent):
            if second >= since:
                recent.update(dict(counts))  # A copy, since another thread adds to it.
        settings, pool = self._frontend.settings, self._frontend.ready.pool_tokens
        speculating = bool(settings["speculative_drafters"])
        values = {
            "num_running_reqs": stats["num_running_reqs"],
            "num_queue_reqs": stats["num_waiting_reqs"],
            "num_used_tokens": stats["num_used_tokens"],
            "max_total_num_tokens": pool,
            "token_usage": stats["num_used_tokens"] / pool,
            "gen_throughput": recent["generation_tokens"] / (now - since),
            "cache_hit_rate": recent["cached_tokens"] / (recent["prompt_tokens"] or 1),
            "spec_accept_length": recent["verified_tokens"] / (recent["spec_verify_calls"] or 1),
            "spec_accept_rate": recent["accepted"] / (recent["proposed"] or 1),
            "spec_num_steps": speculating and settings["speculative_num_steps"],
            "spec_num_draft_tokens": speculating and settings["speculative_num_draft_tokens"],
        }
        for name, gauge in self._gauges.items():
            gauge.set(values[name] or 0)
        return generate_latest(self._registry)

    def _count(self, **amounts: int) -> None:
        second = int(time.monotonic())
        if not self._recent or self._recent[-1][0] != second:
            self._recent.append((second, Tally()))
        for name, amount in amounts.items():
            self._recent[-1][1][name] += amount
            if name in self._counters:
                self._counters[name].inc(amount)
