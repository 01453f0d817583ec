"""From what a user gave to frozen settings, with a record of who decided each value and why."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from forerun.config import passes, speculation
from forerun.config.facts import Facts
from forerun.config.given import check_given, field_name
from forerun.config.overrides import OVERRIDES, Override
from forerun.config.settings import KEYS, NAMES, OPTIONS, Settings, flag
from forerun.config.sglang_flags import FOREIGN
from forerun.config.view import Choice, Pass, View

__all__ = ["Decision", "Resolved", "check_given", "resolve"]

USER, DEFAULT = "user", "default"

PASSES: tuple[Pass, ...] = (
    passes.names,
    passes.tokenizer,
    passes.context,
    passes.device,
    passes.precision,
    passes.quantization,
    passes.kernels,
    passes.limit_cpu_cache,
    passes.memory,
    passes.recurrent_state,
    passes.batching,
    passes.overlap,
    passes.streaming,
    passes.read_logprob_environment,
    passes.default_sampler,
    passes.deterministic_mode,
    passes.check_sampler,
    speculation.drafters,
    speculation.draft_weights,
    speculation.multi_layer,
    speculation.block,
    speculation.shape,
    speculation.simulation_environment,
    speculation.simulation,
)


@dataclass(frozen=True)
class Decision:
    name: str
    value: Any
    source: str  # "default", "user", "override ARCHITECTURE" or "pass NAME"
    reason: str = ""
    warn: bool = False


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    given: Mapping[str, Any]  # exactly as it came, less any keys
    trail: tuple[Decision, ...]  # oldest first
    no_effect: Mapping[str, str]  # SGLang flags that were given, and why each does nothing here

    @property
    def decisions(self) -> dict[str, Decision]:
        """The last word on each setting."""
        return {decision.name: decision for decision in self.trail}

    @property
    def warnings(self) -> list[str]:
        """Lines for the log: surprising decisions, then flags without effect."""
        surprises = [f"{flag(d.name)} is {d.value}: {d.reason}" for d in self.trail if d.warn]
        return surprises + [f"{flag(name)} has no effect: {why}" for name, why in self.no_effect.items()]


def resolve(
    given: Mapping[str, Any],
    facts: Facts,
    *,
    overrides: Mapping[str, Override] = OVERRIDES,
    pipeline: Sequence[Pass] = PASSES,
) -> Resolved:
    checked = check_given(given)
    trail = [Decision(name, deepcopy(OPTIONS[name].default) if name in OPTIONS else None, DEFAULT) for name in NAMES]
    trail += [Decision(name, value, USER) for name, value in checked.items() if name in OPTIONS]

    override = overrides.get(facts.model.architecture, Override())
    whitelist = [name for name, option in OPTIONS.items() if option.overridable]
    for function in (lambda _: override.constants, *override.functions):
        decisions = _decisions(function(_view(facts, trail)), f"override {facts.model.architecture}", whitelist)
        trail += [decision for decision in decisions if decision.name not in checked]
    for function in pipeline:
        trail += _decisions(function(_view(facts, trail)), f"pass {function.__name__}", NAMES)

    return Resolved(
        Settings(**{decision.name: decision.value for decision in trail}),
        MappingProxyType({key: deepcopy(value) for key, value in given.items() if field_name(key) not in KEYS}),
        tuple(trail),
        MappingProxyType({name: FOREIGN[name].why for name in checked if name in FOREIGN}),
    )


def _view(facts: Facts, trail: list[Decision]) -> View:
    values = MappingProxyType({decision.name: decision.value for decision in trail})
    return View(facts, values, frozenset(decision.name for decision in trail if decision.source != DEFAULT))


def _decisions(choices: object, source: str, allowed: Sequence[str]) -> list[Decision]:
    if not isinstance(choices, Mapping) or not all(isinstance(choice, Choice) for choice in choices.values()):
        raise TypeError(f"{source} must return a mapping of field names to choices, not {choices!r}")
    if forbidden := [name for name in choices if name not in allowed]:
        raise TypeError(f"{source} may not set {', '.join(forbidden)}")
    return [Decision(name, choice.value, source, choice.reason, choice.warn) for name, choice in choices.items()]
