"""How well speculation went for one answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Acceptance:
    proposed: int = 0
    histogram: Counter[int] = field(default_factory=Counter)  # steps, by how many guesses they accepted
    by_drafter: Counter[str] = field(default_factory=Counter)

    def count(self, guesses: int, sources: Sequence[str | None]) -> None:
        """Add a step. `sources` covers only the tokens that the answer kept."""
        drafters = [source for source in sources if source is not None]
        self.proposed += guesses
        self.histogram[len(drafters)] += 1
        for drafter in drafters:
            self.by_drafter[drafter] += 1

    def report(self, completion_tokens: int) -> dict[str, Any]:
        """SGLang's fields and two more. There are none before the first step after the prompt."""
        steps, accepted = self.histogram.total(), self.by_drafter.total()
        if not steps:
            return {}
        histogram = [self.histogram[length] for length in range(max(self.histogram) + 1)]
        return {
            "spec_verify_ct": steps,
            "spec_accept_length": completion_tokens / steps,
            "spec_num_correct_drafts": accepted,
            "spec_num_proposed_drafts": self.proposed,
            "spec_accept_rate": accepted / self.proposed if self.proposed else 0.0,
            "spec_correct_drafts_histogram": histogram,
            "spec_accept_rate_by_depth": [sum(histogram[depth:]) / steps for depth in range(1, len(histogram))],
            "spec_correct_drafts_by_drafter": dict(self.by_drafter),
        }
