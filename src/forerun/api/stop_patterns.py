"""`stop_regex`: finding patterns in a growing text, at a bounded cost, since every stream waits for the search."""

import re
from dataclasses import dataclass
from typing import Any

from forerun.api import checks
from forerun.api.regex_budget import BURST_STEPS, STEPS_PER_TOKEN, BudgetExceededError, WorkBudget
from forerun.api.regex_dfa import LazyDFA
from forerun.api.regex_nfa import NFA, parse_regex
from forerun.api.regex_prefilter import SeparatedRepetition, detect_separated_repetition
from forerun.api.regex_repetition import Repetition, detect_repetition
from forerun.api.stop_strings import StopMatch
from forerun.errors import RequestError

MAX_PATTERNS = 32
MAX_PATTERN_LENGTH = 256

Matcher = LazyDFA | Repetition | SeparatedRepetition


@dataclass
class StopPatterns:
    matchers: dict[str, Matcher]  # by source
    budget: WorkBudget


def read_patterns(given: Any) -> StopPatterns | None:
    sources = [given] if isinstance(given, str) else checks.items("stop_regex", given, MAX_PATTERNS)
    sources = [source for source in sources if checks.text("stop_regex", source, MAX_PATTERN_LENGTH)]
    if not sources:
        return None
    budget = WorkBudget()
    return StopPatterns({source: _compile(source, budget) for source in sources}, budget)


def _compile(source: str, budget: WorkBudget) -> Matcher:
    try:
        tree = parse_regex(source)
        matcher = detect_repetition(tree) or detect_separated_repetition(tree) or LazyDFA(NFA(tree))
        if tree.getwidth()[0] == 0 and matcher.create_search(budget).feed_text(""):
            raise ValueError("it matches the empty text")
    except (re.error, ValueError, OverflowError) as error:
        raise RequestError(f"stop_regex {checks.shown(source)} cannot be used: {error}") from None
    except BudgetExceededError:
        raise _make_budget_error(source) from None
    return matcher


def _make_budget_error(source: str) -> RequestError:
    return RequestError(
        f"stop_regex {checks.shown(source)} takes too long to match: a request's patterns may take "
        f"{STEPS_PER_TOKEN} steps for each token, and {BURST_STEPS} more in a burst"
    )


class PatternBatch:
    """Makes the prompts of a batch, each with its own sampling parameters, share matchers and one work budget."""

    def __init__(self, max_prompt_count: int) -> None:
        self._max_length = max_prompt_count * MAX_PATTERN_LENGTH
        self._length = 0
        self._shared = StopPatterns({}, WorkBudget())

    def add_patterns(self, patterns: StopPatterns | None) -> None:
        if patterns is None:
            return
        self._length += sum(map(len, patterns.matchers))
        if self._length > self._max_length:
            raise RequestError(f"stop_regex is too large: a batch's patterns may have {self._max_length} characters")
        try:
            self._shared.budget.credit_token()
            self._shared.budget.spend_steps(BURST_STEPS - patterns.budget.remaining_steps)
        except BudgetExceededError:
            raise _make_budget_error(next(iter(patterns.matchers))) from None
        patterns.budget = self._shared.budget
        for source, matcher in patterns.matchers.items():
            patterns.matchers[source] = self._shared.matchers.setdefault(source, matcher)


class PatternSearch:
    """The search of one sequence's text for all patterns, with the interface of StringSearch."""

    def __init__(self, patterns: StopPatterns) -> None:
        self.partial_start = 0
        self._budget = patterns.budget
        self._searches = [
            (source, matcher.create_search(self._budget)) for source, matcher in patterns.matchers.items()
        ]

    def feed_token(self, text: str) -> list[StopMatch]:
        self._budget.credit_token()
        matches, partial_starts = [], []
        for source, search in self._searches:
            try:
                if span := search.feed_text(text):
                    matches.append((*span, source))
            except BudgetExceededError:
                raise _make_budget_error(source) from None
            partial_starts.append(search.partial_start)
        self.partial_start = min(partial_starts)
        return matches
