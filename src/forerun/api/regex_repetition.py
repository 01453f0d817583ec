r"""Patterns such as `(.+)\1{3}` and `(.+\n)\1\1`, which stop loops. The Pike VM would need a thread for each start."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from forerun.api.regex_budget import WorkBudget
from forerun.api.regex_charsets import CharSet, build_charset
from forerun.api.regex_dfa import Span
from forerun.api.regex_nfa import is_single_char

MAX_REPETITION_LENGTH = 1024  # of the group and its required copies together

REPEAT_OPCODES = ("MAX_REPEAT", "MIN_REPEAT")
MAX_NEEDLE_LENGTH = 16  # `str.rfind` can take the product of its arguments' lengths.
SCANNED_CHARS_PER_STEP = 128


@dataclass(frozen=True)
class Repetition:
    """A group of `min_period` to `max_period` characters, followed by copies of itself.

    The group is a run of `charset`, and then one character for each set in `suffix`.
    """

    charset: CharSet
    suffix: tuple[CharSet, ...]
    min_period: int
    max_period: int
    greedy_period: bool
    min_copies: int
    max_copies: int

    def create_search(self, budget: WorkBudget) -> "RepetitionSearch":
        return RepetitionSearch(self, budget)


def detect_repetition(tree: Any) -> Repetition | None:
    """Return None if the parse tree has another form."""
    flags = tree.state.flags
    if len(tree) < 2 or tree[0][0].name != "SUBPATTERN" or flags & re.IGNORECASE:
        return None
    (_, (group, _, _, body)), *references = tree
    if group != 1 or not body or body[0][0].name not in REPEAT_OPCODES:
        return None
    (period_opcode, (min_run, max_run, unit)), *suffix_items = body
    min_copies = max_copies = len(references)
    opcode, argument = references[-1]
    if opcode.name in REPEAT_OPCODES and len(argument[2]) == 1:
        min_copies += argument[0] - 1
        max_copies += argument[1 if opcode.name == "MAX_REPEAT" else 0] - 1
        references[-1] = argument[2][0]
    if any(opcode.name != "GROUPREF" for opcode, _ in references):
        return None
    if not is_single_char(unit) or not all(is_single_char([item]) for item in suffix_items):
        return None
    min_period = min_run + len(suffix_items)
    max_period = min(max_run + len(suffix_items), MAX_REPETITION_LENGTH // (min_copies + 1))
    if not min_copies or not 0 < min_period <= max_period:
        return None
    greedy_period = period_opcode.name == "MAX_REPEAT"
    charset, *suffix = (build_charset(item, flags) for item in (unit[0], *suffix_items))
    return Repetition(charset, tuple(suffix), min_period, max_period, greedy_period, min_copies, max_copies)


class RepetitionSearch:
    """The search of one sequence's text, with the interface of DFASearch."""

    def __init__(self, repetition: Repetition, budget: WorkBudget) -> None:
        self.partial_start = 0
        self._repetition = repetition
        self._budget = budget
        self._window = ""  # the text from `partial_start` on
        # The positions after the latest characters outside `charset`: one more than a match can contain.
        self._run_starts = deque([0], maxlen=len(repetition.suffix) * (repetition.min_copies + 1) + 1)
        self._steps_per_char = 1 + sum(
            1 + len(charset.ranges) // 4 for charset in (repetition.charset, *repetition.suffix)
        )

    def feed_text(self, text: str) -> Span | None:
        repetition = self._repetition
        self._budget.spend_steps(len(text) * self._steps_per_char)
        window = self._window + text
        candidates = []
        for end, char in enumerate(text, len(self._window) + 1):
            if char not in repetition.charset:
                self._run_starts.append(self.partial_start + end)
            for period in self._find_periods(window, end):
                start = end - period * (repetition.min_copies + 1)
                candidates.append((start, -period if repetition.greedy_period else period, end))
        if candidates:
            start, signed_period, end = min(candidates)
            group = window[start : start + abs(signed_period)]
            while end - start < len(group) * (repetition.max_copies + 1) and window.startswith(group, end):
                end += len(group)
            return self.partial_start + start, self.partial_start + end
        max_length = repetition.max_period * (repetition.min_copies + 1)
        dropped_length = max(0, self._run_starts[0] - self.partial_start, len(window) + 1 - max_length)
        self._window = window[dropped_length:]
        self.partial_start += dropped_length
        return None

    def _find_periods(self, window: str, end: int) -> list[int]:
        """Return the length of each group that ends `window[:end]` together with its required copies."""
        suffix, copy_count, period = self._repetition.suffix, self._repetition.min_copies, self._repetition.min_period
        run_end = end - len(suffix)
        if run_end < 0 or not all(map(CharSet.__contains__, suffix, window[run_end:end])):
            return []
        run_starts = (start - self.partial_start for start in reversed(self._run_starts))
        run_start = next(start for start in run_starts if start <= run_end)
        max_period = min(self._repetition.max_period, end - run_start, end // (copy_count + 1))
        periods = []
        while period <= max_period:
            # For any period from this one on, the needle also occurs one period earlier.
            needle = window[end - min(period * copy_count, MAX_NEEDLE_LENGTH) : end]
            self._budget.spend_steps(2 + (max_period - period) // SCANNED_CHARS_PER_STEP)
            index = window.rfind(needle, end - max_period - len(needle), end - period)
            if index < 0:
                break
            period = end - len(needle) - index
            if window.endswith(window[end - period * copy_count : end], 0, end - period):
                periods.append(period)
            period += 1
        return periods
