"""Compiles the parse tree of Python's `re` to an NFA. Repeats use counters, so its size is linear in the pattern's."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from forerun.api.regex_charsets import CHARACTER_OPCODES, CharSet, ParsedItem, build_charset, get_case_variants

UNBOUNDED = int(_parser.MAXREPEAT)

# For each anchor: a character set, and a test on whether the previous and the next character exist and are in it.
_ANCHORS: dict[str, tuple[str, Callable[[bool, bool], bool]]] = {
    "AT_BEGINNING_STRING": (r"[\s\S]", lambda before, after: not before),
    "AT_END_STRING": (r"[\s\S]", lambda before, after: not after),
    "AT_BEGINNING": (r"[^\n]", lambda before, after: not before),
    "AT_END": (r"[^\n]", lambda before, after: not after),
    "AT_BOUNDARY": (r"\w", lambda before, after: before != after),
    "AT_NON_BOUNDARY": (r"\w", lambda before, after: before == after),
}


class Node:
    """Nodes are hashed by identity."""


@dataclass(eq=False)
class End(Node):
    """The end of a pattern, a lookaround or an atomic group. A thread that has another goal continues to `next`."""

    next: Node | None = None


@dataclass(eq=False)
class Char(Node):
    bit: int  # of its character set, in the result of `NFA.classify_char`
    open_slots: tuple[int, ...]  # the captures to which the character is appended
    next: Node


@dataclass(eq=False)
class Split(Node):
    first: Node
    second: Node
    atomic_end: End | None  # of the innermost enclosing atomic group


@dataclass(eq=False)
class Loop(Node):
    min_count: int
    max_count: int
    greedy: bool
    atomic_end: End | None
    prunable: bool  # whether a thread matches whenever one with a lower count does
    body: Node
    next: Node


@dataclass(eq=False)
class PushCounter(Node):
    next: Loop


@dataclass(eq=False)
class Anchor(Node):
    bit: int
    test: Callable[[bool, bool], bool]
    next: Node


@dataclass(eq=False)
class Lookaround(Node):
    behind: bool
    negated: bool
    start: Node
    end: End
    next: Node


@dataclass(eq=False)
class OpenGroup(Node):
    slot: int
    next: Node


@dataclass(eq=False)
class MatchCapture(Node):
    """Consumes the text in capture slot 0."""

    flags: int
    open_slots: tuple[int, ...]
    next: Node


@dataclass(eq=False)
class Backreference(Node):
    """Copies `slot` to capture slot 0."""

    slot: int
    next: MatchCapture


@dataclass(eq=False)
class Conditional(Node):
    slot: int
    if_set: Node
    if_unset: Node


@dataclass(frozen=True)
class _Scope:
    flags: int
    open_slots: tuple[int, ...] = ()
    atomic_end: End | None = None
    lookaround_ends: tuple[End, ...] = ()
    in_lookbehind: bool = False


def parse_regex(source: str) -> Any:
    """Return a sequence of ParsedItem, with the global flags in `.state.flags`."""
    return _parser.parse(source)


class NFA:
    """Raises ValueError for an unsupported pattern.

    Items are compiled from right to left, so a group's references are known when the group is reached.
    """

    def __init__(self, tree: Any) -> None:
        self.lookbehinds: list[Lookaround] = []  # inner before outer
        self.anchor_mask = 0  # the bits of the previous character that anchors read
        self.classify_cost = 1  # in steps of the work budget
        self._bits: dict[CharSet | str, int] = {}
        self._charset_bits: list[tuple[CharSet, int]] = []
        self._literal_masks: defaultdict[str, int] = defaultdict(int)
        self._slots: dict[int, int] = {}  # by group number. Only referenced groups capture.
        self._reference_scopes: defaultdict[int, list[_Scope]] = defaultdict(list)
        self._compiled_groups: set[int] = set()
        self._anchors: dict[tuple[str, int], Anchor | Lookaround] = {}  # by name and flags
        self.end = End()
        # The extra node makes a thread reach `end` only in the step after its last character.
        self._last_node = End(self.end)
        self.start = self._compile_sequence(tree, _Scope(tree.state.flags), self._last_node)
        self.slot_count = len(self._slots) + 1 if self._slots else 0

    def classify_char(self, char: str) -> int:
        """Return the bits of the character sets that contain `char`."""
        mask = self._literal_masks.get(char, 0)
        for charset, bit in self._charset_bits:
            if char in charset:
                mask |= bit
        return mask

    def _compile_sequence(self, items: Any, scope: _Scope, successor: Node) -> Node:
        for item in reversed(list(items)):
            successor = self._compile_item(item, scope, successor)
        return successor

    def _compile_item(self, item: ParsedItem, scope: _Scope, successor: Node) -> Node:
        opcode, argument = item
        match opcode.name:
            case name if name in CHARACTER_OPCODES:
                return Char(self._assign_bit(item, scope.flags), scope.open_slots, successor)
            case "BRANCH":
                node, *earlier = (self._compile_sequence(items, scope, successor) for items in reversed(argument[1]))
                for alternative in earlier:
                    node = Split(alternative, node, scope.atomic_end)
                return node
            case "SUBPATTERN":
                return self._compile_group(argument, scope, successor)
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._compile_repeat(argument, opcode.name == "MAX_REPEAT", scope, successor)
            case "POSSESSIVE_REPEAT":
                # `re` makes each iteration atomic, as well as the whole repeat.
                min_count, max_count, body = argument
                body = body if is_single_char(body) else [(_parser.ATOMIC_GROUP, body)]
                end = End(successor)
                return self._compile_repeat((min_count, max_count, body), True, replace(scope, atomic_end=end), end)
            case "ATOMIC_GROUP":
                end = End(successor)
                return self._compile_sequence(argument, replace(scope, atomic_end=end), end)
            case "AT":
                key = (argument.name, scope.flags)
                if key not in self._anchors:
                    self._anchors[key] = self._compile_anchor(*key)
                return replace(self._anchors[key], next=successor)
            case "ASSERT" | "ASSERT_NOT":
                return self._compile_lookaround(argument, opcode.name == "ASSERT_NOT", scope, successor)
            case "FAILURE":
                return Char(0, (), successor)
            case "GROUPREF":
                slot = self._assign_slot(argument, scope)
                return Backreference(slot, MatchCapture(scope.flags, scope.open_slots, successor))
            case "GROUPREF_EXISTS":
                group, if_set, if_unset = argument
                unset_node = self._compile_sequence(if_unset or (), scope, successor)
                set_node = self._compile_sequence(if_set, scope, successor)
                return Conditional(self._assign_slot(group, scope), set_node, unset_node)
        raise ValueError(f"the construct {opcode.name} is not supported")

    def _compile_group(self, argument: Any, scope: _Scope, successor: Node) -> Node:
        group, added_flags, removed_flags, body = argument
        flags = scope.flags & ~int(re.ASCII) if added_flags & re.UNICODE else scope.flags
        scope = replace(scope, flags=(flags | added_flags) & ~removed_flags)
        self._compiled_groups.add(group)
        if (slot := self._slots.get(group)) is None:
            return self._compile_sequence(body, scope, successor)
        depth = len(scope.lookaround_ends)
        if any(
            reference.lookaround_ends[:depth] != scope.lookaround_ends for reference in self._reference_scopes[group]
        ):
            raise ValueError(f"a reference to group {group} from outside its lookaround is not supported")
        scope = replace(scope, open_slots=(*scope.open_slots, slot))
        return OpenGroup(slot, self._compile_sequence(body, scope, successor))

    def _compile_repeat(self, argument: Any, greedy: bool, scope: _Scope, successor: Node) -> Node:
        min_count, max_count, body = argument
        is_monotonic = successor is self._last_node or (max_count == UNBOUNDED and (greedy or not scope.atomic_end))
        prunable = min_count > 1 and is_monotonic and is_single_char(body)
        loop = Loop(min_count, max_count, greedy, scope.atomic_end, prunable, successor, successor)
        loop.body = self._compile_sequence(body, scope, loop)
        return PushCounter(loop)

    def _compile_anchor(self, name: str, flags: int) -> Anchor | Lookaround:
        """Return a node to copy for each use of the anchor. Its `next` is a placeholder."""
        if name == "AT_BEGINNING" and not flags & re.MULTILINE:
            name = "AT_BEGINNING_STRING"
        if name == "AT_END" and not flags & re.MULTILINE:
            end = End()
            start = self._compile_sequence(parse_regex(r"\n?\Z"), _Scope(flags), end)
            return Lookaround(behind=False, negated=False, start=start, end=end, next=self.end)
        charset_source, test = _ANCHORS[name]
        bit = self._assign_bit(parse_regex(charset_source)[0], flags)
        self.anchor_mask |= bit
        return Anchor(bit, test, self.end)

    def _compile_lookaround(self, argument: Any, negated: bool, scope: _Scope, successor: Node) -> Node:
        direction, body = argument
        behind, end = direction < 0, End()
        if behind and len(set(body.getwidth())) > 1:
            raise ValueError("look-behind requires fixed-width pattern")
        scope = _Scope(scope.flags, (), None, (*scope.lookaround_ends, end), scope.in_lookbehind or behind)
        start = self._compile_sequence(body, scope, End(end) if behind else end)
        node = Lookaround(behind, negated, start, end, successor)
        if behind:
            self.lookbehinds.append(node)
        return node

    def _assign_slot(self, group: int, scope: _Scope) -> int:
        if scope.in_lookbehind:
            raise ValueError(f"a reference to group {group} inside a lookbehind is not supported")
        if group in self._compiled_groups:
            raise ValueError(f"a reference to group {group} before the end of that group is not supported")
        self._reference_scopes[group].append(scope)
        return self._slots.setdefault(group, len(self._slots) + 1)

    def _assign_bit(self, item: ParsedItem, flags: int) -> int:
        key = get_case_variants(chr(item[1]), flags) if item[0].name == "LITERAL" else build_charset(item, flags)
        if key not in self._bits:
            bit = self._bits[key] = 1 << len(self._bits)
            if isinstance(key, str):
                for char in key:
                    self._literal_masks[char] |= bit
            else:
                self._charset_bits.append((key, bit))
                self.classify_cost += 1 + len(key.ranges) // 4
        return self._bits[key]


def is_single_char(items: Any) -> bool:
    return len(items) == 1 and items[0][0].name in CHARACTER_OPCODES
