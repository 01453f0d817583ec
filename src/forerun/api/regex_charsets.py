"""Character sets with the semantics of `re`, which itself takes time in proportion to the width of each range."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

# An opcode and its argument, from `re._parser`.
ParsedItem = tuple[Any, Any]

CHARACTER_OPCODES = frozenset({"LITERAL", "NOT_LITERAL", "ANY", "IN"})

_CATEGORY_ESCAPES = {"DIGIT": "d", "NOT_DIGIT": "D", "SPACE": "s", "NOT_SPACE": "S", "WORD": "w", "NOT_WORD": "W"}
_CASED_CODE_POINT_LIMIT = 0x20000  # The higher planes have no cased characters.
_IGNORECASE, _ASCII = int(re.IGNORECASE), int(re.ASCII)  # Operators on RegexFlag are slow.


@dataclass(frozen=True)
class CharSet:
    ranges: tuple[tuple[int, int], ...] = ()  # inclusive
    categories: re.Pattern[str] | None = None
    negated: bool = False
    flags: int = 0

    def __contains__(self, char: str) -> bool:
        if self.categories and self.categories.match(char):
            return not self.negated
        for code_point in map(ord, get_case_variants(char, self.flags)):
            for low, high in self.ranges:
                if low <= code_point <= high:
                    return not self.negated
        return self.negated


def build_charset(item: ParsedItem, flags: int) -> CharSet:
    """The opcode of `item` must be one of CHARACTER_OPCODES."""
    opcode, argument = item
    if opcode.name == "ANY":
        return CharSet(() if flags & re.DOTALL else ((ord("\n"), ord("\n")),), negated=True)
    if opcode.name != "IN":
        return CharSet(((argument, argument),), negated=opcode.name == "NOT_LITERAL", flags=flags)
    ranges, escapes, negated = [], set(), False
    for kind, value in argument:
        if kind.name == "NEGATE":
            negated = True
        elif kind.name == "CATEGORY":
            escapes.add("\\" + _CATEGORY_ESCAPES[value.name.removeprefix("CATEGORY_")])
        else:
            ranges.append(value if kind.name == "RANGE" else (value, value))
    categories = re.compile("|".join(sorted(escapes)), flags & re.ASCII) if escapes else None
    return CharSet(tuple(ranges), categories, negated, flags)


def get_case_variants(char: str, flags: int) -> str:
    """Return every character that the literal `char` matches under `flags`."""
    if not flags & _IGNORECASE:
        return char
    if flags & _ASCII:
        return char + char.swapcase() if char.isascii() else char
    return _build_case_table().get(char, char)


def lowercase_char(char: str, flags: int) -> str:
    """Return the form in which a backreference compares `char` under `flags`."""
    if not flags & _IGNORECASE or (flags & _ASCII and not char.isascii()):
        return char
    return char.lower()[0]


@functools.cache
def _build_case_table() -> dict[str, str]:
    """`re` equates two characters if their lowercase forms have the same uppercase form."""
    variants: defaultdict[str, str] = defaultdict(str)
    for char in map(chr, range(_CASED_CODE_POINT_LIMIT)):
        if char.lower() != char.upper():
            variants[char.lower()[0].upper()] += char
    return {char: chars for chars in variants.values() for char in chars}
