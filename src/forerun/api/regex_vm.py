"""One step of a Pike VM: advances NFA threads over a character, in the order in which `re` would try them.

A lookahead that the text has not yet decided travels with its thread as a condition. Atomic groups use conditions
too: a thread takes the second choice at a branch on condition that the first does not reach the end of the group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.api import regex_nfa as nfa
from forerun.api.regex_budget import WorkBudget
from forerun.api.regex_charsets import lowercase_char

Counts = tuple[int, ...]  # iterations of each enclosing loop, innermost last
Captures = tuple[str | None, ...]
Conditions = frozenset["Condition"]
Thread = tuple[nfa.Node, Counts, Captures, Conditions]
Threads = tuple[Thread, ...]

# A thread between two characters, with a bit for each enclosing loop whose optional iteration is still empty.
_Path = tuple[nfa.Node, Counts, Captures, Conditions, int]

NO_CONDITIONS: Conditions = frozenset()
_CONDITION_STEPS = 4
_COPIED_CHARS_PER_STEP = 1024
_CHARS_PER_CACHE_ENTRY = 64


@dataclass(eq=False, slots=True)
class Condition:
    """Holds if one of `threads` reaches `goal`, or with `negated`, if none does. Interned, and hashed by identity."""

    goal: nfa.End
    threads: Threads
    negated: bool


ConditionTable = dict[tuple[nfa.End, Threads, bool], Condition]


class Step:
    """`char` is empty at the end of the text, where every condition is decided. The masks are from `classify_char`.

    Methods that return `Conditions | None` return None for false, and otherwise the conditions that remain undecided.
    """

    def __init__(self, previous_mask: int, char: str, mask: int, table: ConditionTable, budget: WorkBudget) -> None:
        self.entry_count = 0  # the memory of the threads made so far, in cache entries
        self._previous_mask = previous_mask
        self._char = char
        self._mask = mask
        self._table = table
        self._budget = budget
        self._results: dict[Condition | nfa.Lookaround | tuple[nfa.End, _Path, bool], Conditions | None] = {}

    def advance_lookbehind(self, node: nfa.Lookaround, threads: Threads) -> Threads:
        """A lookbehind starts at every position, and holds where it ends. Call this before advancing its users."""
        advanced = self.advance_threads((*threads, (node.start, (), (), NO_CONDITIONS)), node.end, exhaustive=True)
        finished = tuple(thread for thread in advanced if thread[0] is node.end)
        self._results[node] = self._make_condition(node.end, finished, node.negated)
        return tuple(thread for thread in advanced if thread[0] is not node.end)

    def advance_threads(
        self, threads: Sequence[Thread], goal: nfa.End, empty_loops: int = 0, exhaustive: bool = False
    ) -> Threads:
        """Return the successors of `threads`, in priority order.

        Threads stay at `goal`. Unless `exhaustive`, one that is there without conditions discards those after it.
        """
        advanced: dict[Thread, None] = {}
        visited: set[_Path] = set()
        for node, counts, captures, previous_conditions in threads:
            conditions = self._advance_conditions(previous_conditions) if previous_conditions else NO_CONDITIONS
            stack: list[_Path] = [] if conditions is None else [(node, counts, captures, conditions, empty_loops)]
            while stack:
                node, counts, captures, conditions, _ = path = stack.pop()
                weight = 1 + (len(counts) + len(captures) + len(conditions)) // 4
                self._budget.spend_steps(weight)
                if path in visited:
                    continue
                visited.add(path)
                if isinstance(node, nfa.Char):
                    if self._mask & node.bit:
                        captures = self._append_char(captures, node.open_slots) if node.open_slots else captures
                        advanced.setdefault((node.next, counts, captures, conditions))
                        self.entry_count += weight
                elif isinstance(node, nfa.Loop):
                    stack += self._follow_loop(node, path, goal)
                elif node is goal:
                    advanced.setdefault((goal, (), (), conditions))
                    self.entry_count += weight
                    if not conditions and not exhaustive:
                        return tuple(advanced)
                elif isinstance(node, nfa.MatchCapture) and (expected := captures[0]):
                    if self._char and lowercase_char(self._char, node.flags) == lowercase_char(expected[0], node.flags):
                        captures = self._append_char((expected[1:], *captures[1:]), node.open_slots)
                        advanced.setdefault((node, counts, captures, conditions))
                        self.entry_count += weight
                else:
                    stack += self._follow_epsilon(path, goal)
        return tuple(advanced)

    def _follow_loop(self, loop: nfa.Loop, path: _Path, goal: nfa.End) -> list[_Path]:
        """Return the successors of `path`, the preferred one last. As in `re`, an empty iteration ends the loop."""
        _, counts, captures, conditions, empty_loops = path
        outer_counts, count, bit = counts[:-1], counts[-1], 1 << len(counts)
        if count < loop.min_count:
            return [(loop.body, (*outer_counts, count + 1), captures, conditions, empty_loops)]
        exit_path = (loop.next, outer_counts, captures, conditions, empty_loops & ~bit)
        if count == loop.max_count or empty_loops & bit:
            return [exit_path]
        if loop.max_count != nfa.UNBOUNDED:
            counts = (*outer_counts, count + 1)
        body_path = (loop.body, counts, captures, conditions, empty_loops | bit)
        first, second = (body_path, exit_path) if loop.greedy else (exit_path, body_path)
        return self._follow_branch(first, second, loop.atomic_end, goal)

    def _follow_epsilon(self, path: _Path, goal: nfa.End) -> list[_Path]:
        """Return the successors of a `path` that consumes nothing, the preferred one last."""
        node, counts, captures, conditions, empty_loops = path
        successor: nfa.Node | None = None
        if isinstance(node, nfa.Split):
            return self._follow_branch((node.first, *path[1:]), (node.second, *path[1:]), node.atomic_end, goal)
        if isinstance(node, nfa.PushCounter):
            successor, counts = node.next, (*counts, 0)
        elif isinstance(node, nfa.Anchor):
            if node.test(bool(self._previous_mask & node.bit), bool(self._mask & node.bit)):
                successor = node.next
        elif isinstance(node, nfa.OpenGroup):
            successor, captures = node.next, (*captures[: node.slot], "", *captures[node.slot + 1 :])
        elif isinstance(node, nfa.Backreference):
            if captures[node.slot] is not None:
                successor, captures = node.next, (captures[node.slot], *captures[1:])
        elif isinstance(node, nfa.Lookaround):
            start = (node.start, (), captures, NO_CONDITIONS, 0)
            added = self._results[node] if node.behind else self._start_condition(node.end, start, node.negated)
            if added is not None:
                successor, conditions = node.next, conditions | added
        elif isinstance(node, nfa.Conditional):
            successor = node.if_unset if captures[node.slot] is None else node.if_set
        elif isinstance(node, nfa.End | nfa.MatchCapture):
            successor = node.next
        return [(successor, counts, captures, conditions, empty_loops)] if successor else []

    def _follow_branch(self, first: _Path, second: _Path, atomic_end: nfa.End | None, goal: nfa.End) -> list[_Path]:
        if atomic_end is None or atomic_end is goal:
            return [second, first]
        added = self._start_condition(atomic_end, (*first[:3], NO_CONDITIONS, first[4]), negated=True)
        return [first] if added is None else [(*second[:3], second[3] | added, second[4]), first]

    def _append_char(self, captures: Captures, slots: tuple[int, ...]) -> Captures:
        updated = list(captures)
        copied_length = len(captures[0] or "")
        for slot in slots:
            text = updated[slot] = f"{captures[slot]}{self._char}"
            copied_length += len(text)
        self._budget.spend_steps(1 + len(slots) // 2 + copied_length // _COPIED_CHARS_PER_STEP)
        self.entry_count += len(slots) // 2 + copied_length // _CHARS_PER_CACHE_ENTRY
        return tuple(updated)

    def _start_condition(self, goal: nfa.End, start: _Path, negated: bool) -> Conditions | None:
        key = (goal, start, negated)
        if key not in self._results:
            threads = self.advance_threads([start[:4]], goal, start[4])
            self._results[key] = self._make_condition(goal, threads, negated)
        return self._results[key]

    def _advance_conditions(self, conditions: Conditions) -> Conditions | None:
        # No early exit: the work must not depend on the iteration order of the set.
        self._budget.spend_steps(1 + len(conditions) // 2)
        remaining: list[Condition] = []
        failed = False
        for condition in conditions:
            if condition not in self._results:
                threads = self.advance_threads(condition.threads, condition.goal)
                self._results[condition] = self._make_condition(condition.goal, threads, condition.negated)
            result = self._results[condition]
            failed |= result is None
            remaining += result or ()
        return None if failed else frozenset(remaining)

    def _make_condition(self, goal: nfa.End, threads: Threads, negated: bool) -> Conditions | None:
        self._budget.spend_steps(_CONDITION_STEPS)
        matched = (goal, (), (), NO_CONDITIONS) in threads
        if matched or not threads:
            return NO_CONDITIONS if matched != negated else None
        self.entry_count += 2
        return frozenset([self._table.setdefault((goal, threads, negated), Condition(goal, threads, negated))])
