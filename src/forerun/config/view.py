"""What a pass reads, and what it returns."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from forerun.config.facts import Facts


@dataclass(frozen=True)
class Choice:
    value: Any
    reason: str
    warn: bool = False  # the user may not expect it


Choices = dict[str, Choice]


@dataclass(frozen=True)
class View:
    """The settings as they stand before one pass. A value that nobody has decided reads as its default, or None."""

    facts: Facts
    _values: Mapping[str, Any]
    _decided: frozenset[str]

    def __getitem__(self, name: str) -> Any:
        return deepcopy(self._values[name])

    def is_open(self, name: str) -> bool:
        """Whether neither the user nor an earlier pass has set it."""
        return name not in self._decided

    def fill(self, name: str, value: Any, reason: str, *, warn: bool = False) -> Choices:
        """A choice that applies only if the setting is still open."""
        return {name: Choice(value, reason, warn)} if self.is_open(name) else {}


Pass = Callable[[View], Choices]
