"""A lazy DFA: caches the steps of the Pike VM, so that a character usually costs two dictionary lookups."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter

from forerun.api.regex_budget import WorkBudget
from forerun.api.regex_nfa import NFA, Loop
from forerun.api.regex_vm import NO_CONDITIONS, ConditionTable, Step, Thread, Threads

Span = tuple[int, int]

# The start and the end of each thread's match, as positions in the text. The end is valid once the thread has matched.
Registers = tuple[int, ...]

# Characters with the same symbol have the same transitions: the mask, or with captures, the character itself.
Symbol = int | str

_TRANSITION_STEPS = 8
_THREAD_MISS_STEPS = 3
_CACHED_THREADS_PER_STEP = 4
_REGISTERS_PER_STEP = 128
_STATE_ENTRIES = 4
_THREAD_REFERENCES_PER_ENTRY = 4


@dataclass(eq=False, slots=True)
class InternedThread:
    """It is redundant after a thread with the same `family` and at least the same `count`."""

    thread: Thread
    family: int
    count: int
    at_end: bool
    matched: bool  # at the end, without conditions


@dataclass(eq=False, slots=True)
class State:
    threads: tuple[InternedThread, ...]  # in priority order, so by ascending start
    lookbehind_threads: tuple[Threads, ...]
    previous_mask: int
    transitions: dict[Symbol, "Transition"] = field(default_factory=dict)


# The next state, and what selects its registers from the previous ones followed by the current position.
Transition = tuple[State, Callable[[Registers], Registers] | None]

_Successors = dict[InternedThread, list[InternedThread]]


class LazyDFA:
    """The sequences of a request share one. It is not thread-safe.

    The successors of each thread are cached too, since patterns such as `.{500}x` have many states of similar threads.
    """

    def __init__(self, nfa: NFA) -> None:
        self.initial_state = State((), ((),) * len(nfa.lookbehinds), 0)
        self.symbols: dict[str, Symbol] = {}
        self._nfa = nfa
        self._states: dict[tuple[tuple[InternedThread, ...], tuple[Threads, ...], int], State] = {}
        self._expanded_states: set[State] = set()
        self._successors: dict[tuple[Symbol, tuple[Threads, ...], int], _Successors] = {}
        self._threads: dict[Thread, InternedThread] = {}
        self._families: dict[Thread, int] = {}
        self._conditions: ConditionTable = {}
        self._start_thread = self._intern_thread((nfa.start, (), (None,) * nfa.slot_count, NO_CONDITIONS))

    def create_search(self, budget: WorkBudget) -> "DFASearch":
        return DFASearch(self, budget)

    def compute_transition(self, state: State, char: str, budget: WorkBudget) -> Transition:
        """An empty `char` is the end of the text, after which only a thread that has matched remains."""
        budget.spend_steps(self._nfa.classify_cost)
        budget.reserve_cache(1, self._clear_cache)
        mask = self._nfa.classify_char(char) if char else 0
        symbol = self.symbols[char] = mask if char and not self._nfa.slot_count else char
        if transition := state.transitions.get(symbol):
            return transition

        budget.spend_steps(_TRANSITION_STEPS)
        step = Step(state.previous_mask, char, mask, self._conditions, budget)
        lookbehind_threads = tuple(map(step.advance_lookbehind, self._nfa.lookbehinds, state.lookbehind_threads))
        successors = self._successors.setdefault((symbol, state.lookbehind_threads, state.previous_mask), {})
        threads, indices = self._advance_threads(state, step, successors, budget)

        entry_count = _STATE_ENTRIES + step.entry_count + len(threads) // _THREAD_REFERENCES_PER_ENTRY
        budget.reserve_cache(entry_count, self._clear_cache)
        key = (tuple(threads), lookbehind_threads, mask & self._nfa.anchor_mask)
        transition = self._states.setdefault(key, State(*key)), itemgetter(*indices) if indices else None
        state.transitions[symbol] = transition
        self._expanded_states.add(state)
        return transition

    def _advance_threads(
        self, state: State, step: Step, successors: _Successors, budget: WorkBudget
    ) -> tuple[list[InternedThread], list[int]]:
        """Return the next state's threads, and the index from which each of their registers is copied."""
        threads: list[InternedThread] = []
        indices: list[int] = []
        highest_counts: dict[int, int] = {}
        origins = (*state.threads, self._start_thread)
        for origin in origins:
            if origin not in successors:
                advanced = step.advance_threads([origin.thread], self._nfa.end)
                budget.spend_steps(_THREAD_MISS_STEPS + len(advanced))
                step.entry_count += 1 + len(advanced)
                successors[origin] = list(map(self._intern_thread, advanced))
        successor_lists = list(map(successors.__getitem__, origins))
        budget.spend_steps((len(origins) + sum(map(len, successor_lists))) // (2 * _CACHED_THREADS_PER_STEP))
        position_index = 2 * len(state.threads)
        for index, origin, candidates in zip(itertools.count(0, 2), origins, successor_lists):
            for thread in candidates:
                if highest_counts.get(thread.family, -1) < thread.count:
                    highest_counts[thread.family] = thread.count
                    threads.append(thread)
                    indices += (index, index + 1 if origin.at_end else position_index)
                    if thread.matched:
                        return threads, indices
        return threads, indices

    def _intern_thread(self, thread: Thread) -> InternedThread:
        if (interned := self._threads.get(thread)) is None:
            node, counts, captures, conditions = thread
            count = 0
            if isinstance(node, Loop) and node.prunable:
                counts, count = counts[:-1], counts[-1]
            family = self._families.setdefault((node, counts, captures, conditions), len(self._families))
            at_end = node is self._nfa.end
            interned = self._threads[thread] = InternedThread(thread, family, count, at_end, at_end and not conditions)
        return interned

    def _clear_cache(self) -> None:
        for state in self._expanded_states:
            state.transitions.clear()
        for cache in (self.symbols, self._states, self._successors, self._threads, self._families, self._conditions):
            cache.clear()
        self._expanded_states.clear()


class DFASearch:
    """The search of one sequence's text."""

    def __init__(self, dfa: LazyDFA, budget: WorkBudget) -> None:
        self.partial_start = 0  # No future match starts before this position.
        self._dfa = dfa
        self._budget = budget
        self._state = dfa.initial_state
        self._registers: Registers = ()
        self._length = 0

    def feed_text(self, text: str) -> Span | None:
        """Append `text`, and return the span that `re.search` finds in the whole text."""
        dfa, symbols, budget = self._dfa, self._dfa.symbols, self._budget
        state, registers, position = self._state, self._registers, self._length
        for char in text:
            state, select = state.transitions.get(symbols.get(char, -1)) or dfa.compute_transition(state, char, budget)
            if select:
                registers = select((*registers, position))
                budget.spend_steps(1 + len(registers) // _REGISTERS_PER_STEP)
            else:
                registers = ()
            position += 1
        self._state, self._registers, self._length = state, registers, position
        self.partial_start = registers[0] if registers else position
        _, select = state.transitions.get("") or dfa.compute_transition(state, "", budget)
        if not select:
            return None
        start, end = select((*registers, position))
        return start, end
