r"""Patterns such as `([^.]+\.)\s*\1\s*\1$`: any group, copies of it with separators, and an optional anchor.

The Pike VM needs a thread for each start of such a group. When that drains the work budget, the search switches to
finding repeated text with string methods, and runs the VM only from the start of each repetition.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forerun.api.regex_budget import BURST_STEPS, WorkBudget
from forerun.api.regex_charsets import CHARACTER_OPCODES, CharSet, ParsedItem, build_charset, lowercase_char
from forerun.api.regex_dfa import DFASearch, LazyDFA, Span
from forerun.api.regex_nfa import NFA, is_single_char, parse_regex
from forerun.api.regex_repetition import (
    MAX_NEEDLE_LENGTH,
    MAX_REPETITION_LENGTH,
    REPEAT_OPCODES,
    SCANNED_CHARS_PER_STEP,
)

SWITCH_STEPS = BURST_STEPS // 2  # A search switches to the prefilter when fewer steps than this remain.


@dataclass(frozen=True)
class SeparatedRepetition:
    dfa: LazyDFA
    anchored_dfa: LazyDFA  # matches only at the start of the text
    last_charset: CharSet | None  # of the group's last character, if that is known
    separators: frozenset[CharSet]
    max_gap: int  # an upper bound on the separators between two copies
    min_period: int
    max_period: int
    copy_count: int  # the required minimum
    has_anchor: bool
    flags: int

    def create_search(self, budget: WorkBudget) -> "PrefilteredSearch":
        return PrefilteredSearch(self, budget)


def detect_separated_repetition(tree: Any) -> SeparatedRepetition | None:
    """Return None if the parse tree has another form."""
    has_anchor = len(tree) > 2 and tree[-1][0].name == "AT"
    if len(tree) < 2 or tree[0][0].name != "SUBPATTERN":
        return None
    (_, (group, _, _, body)), *items = tree[:-1] if has_anchor else tree
    flags, repeat_count, repeated_items = tree.state.flags, 1, items[-1:]
    if items[-1][0].name in REPEAT_OPCODES:
        repeat_count, _, repeated_items = items[-1][1]
        if len(repeated_items) == 1 and repeated_items[0][0].name == "SUBPATTERN" and repeated_items[0][1][0]:
            repeated_items = repeated_items[0][1][3]
    min_period, max_period = body.getwidth()
    if group != 1 or not (min_period and repeat_count and repeated_items and _is_context_independent(body)):
        return None
    reference, separators, max_gap = repeated_items[-1], set(), 0
    if (reference[0].name, reference[1]) != ("GROUPREF", 1):
        return None
    for item in (*items[:-1], *repeated_items):
        if item != reference:
            _, max_count, unit = item[1] if item[0].name in REPEAT_OPCODES else (1, 1, [item])
            if not is_single_char(unit):
                return None
            separators.add(build_charset(unit[0], flags))
            max_gap += max_count
    copy_count = items[:-1].count(reference) + repeat_count * list(repeated_items).count(reference)
    max_period = min(max_period, MAX_REPETITION_LENGTH // (copy_count + 1))
    if min_period > max_period:
        return None
    anchored_tree = tree[:]
    anchored_tree.insert(0, parse_regex(r"\A")[0])
    last_charset = build_charset(body[-1], flags) if is_single_char(body[-1:]) else None
    dfas = LazyDFA(NFA(tree)), LazyDFA(NFA(anchored_tree))
    return SeparatedRepetition(
        *dfas, last_charset, frozenset(separators), max_gap, min_period, max_period, copy_count, has_anchor, flags
    )


def _is_context_independent(items: list[ParsedItem]) -> bool:
    """Whether `items` match a text regardless of the characters before and after it."""
    for opcode, argument in items:
        if opcode.name in (*REPEAT_OPCODES, "SUBPATTERN"):
            if not _is_context_independent(argument[-1]):
                return False
        elif opcode.name == "BRANCH":
            if not all(map(_is_context_independent, argument[1])):
                return False
        elif opcode.name not in CHARACTER_OPCODES:
            return False
    return True


class PrefilteredSearch:
    """The search of one sequence's text, with the interface of DFASearch."""

    def __init__(self, repetition: SeparatedRepetition, budget: WorkBudget) -> None:
        self.partial_start = 0
        self._repetition = repetition
        self._budget = budget
        self._dfa_search: DFASearch | None = repetition.dfa.create_search(budget)  # None after the switch
        self._steps_per_char = 1 + sum(1 + len(charset.ranges) // 4 for charset in repetition.separators)
        self._length = 0
        self._window = ""  # the end of the text
        self._folded_window = ""  # as a backreference compares it
        self._gaps = [0]  # the number of consecutive separators before each position of the window
        self._max_gap = 0

    def feed_text(self, text: str) -> Span | None:
        self._append_text(text)
        if self._dfa_search and self._budget.remaining_steps >= SWITCH_STEPS:
            span = self._dfa_search.feed_text(text)
            self.partial_start = self._dfa_search.partial_start
            return span
        self._dfa_search = None
        window, offset = self._window, self._length - len(self._window)
        # The first new character can satisfy an anchor that precedes it.
        ends = range(max(1, len(window) - len(text) + (not self._repetition.has_anchor)), len(window) + 1)
        for start in sorted({start for end in ends for start in self._iter_starts(end)}):
            self._budget.spend_steps((len(window) - start) // 4)
            if span := self._repetition.anchored_dfa.create_search(self._budget).feed_text(window[start:]):
                return offset + start, offset + start + span[1]
        self.partial_start = max(self.partial_start, self._length - MAX_REPETITION_LENGTH)
        return None

    def _append_text(self, text: str) -> None:
        repetition, gaps = self._repetition, self._gaps
        self._budget.spend_steps(len(text) * self._steps_per_char)
        dropped_length = max(0, len(self._window) - min(self._length - self.partial_start, MAX_REPETITION_LENGTH))
        del gaps[:dropped_length]
        folded_text = "".join([lowercase_char(char, repetition.flags) for char in text])
        self._window = self._window[dropped_length:] + text
        self._folded_window = self._folded_window[dropped_length:] + folded_text
        self._length += len(text)
        for char in text:
            is_separator = any(char in charset for charset in repetition.separators)
            gaps.append(min(gaps[-1] + 1, repetition.max_gap) if is_separator else 0)
            self._max_gap = max(self._max_gap, gaps[-1])

    def _iter_starts(self, end: int) -> Iterator[int]:
        """Yield each position from which a text and its required copies, with any separators, reach `end`."""
        window, gaps, last_charset = self._folded_window, self._gaps, self._repetition.last_charset
        if last_charset:
            self._budget.spend_steps(1 + len(last_charset.ranges) // 4)
            if self._window[end - 1] not in last_charset:
                return
        for period in self._find_periods(end):
            group, starts, remaining_copies = window[end - period : end], {end - period}, self._repetition.copy_count
            # With an anchor, a repetition can grow beyond its required copies before it matches.
            while starts and (remaining_copies > 0 or self._repetition.has_anchor):
                self._budget.spend_steps(sum(1 + gaps[start] // 2 for start in starts))
                copy_ends = {start - gap for start in starts for gap in range(min(gaps[start], start) + 1)}
                starts = {copy_end - period for copy_end in copy_ends if window.endswith(group, 0, copy_end)}
                remaining_copies -= 1
                if remaining_copies <= 0:
                    yield from starts

    def _find_periods(self, end: int) -> set[int]:
        """Return the lengths of suffixes of the window up to `end` that may follow a copy of themselves."""
        window, min_period, max_period = self._folded_window, self._repetition.min_period, self._repetition.max_period
        periods = set()
        distance = min_period  # between the ends of the last two copies
        while distance <= min(end - min_period, max_period + self._max_gap):
            needle = window[end - min(max(min_period, distance - self._max_gap), MAX_NEEDLE_LENGTH) : end]
            search_start = max(0, end - max_period - self._max_gap - len(needle))
            index = window.rfind(needle, search_start, end - distance)
            self._budget.spend_steps(2 + (end - distance - max(index, search_start)) // SCANNED_CHARS_PER_STEP)
            if index < 0:
                break
            period = distance = end - len(needle) - index
            while period >= min_period and self._gaps[end - period] >= distance - period:
                self._budget.spend_steps(1)
                if period <= max_period:
                    periods.add(period)
                period -= 1
            distance += 1
        return periods
