"""The usual reasons why a draft loads cleanly and guesses badly, and the search among them.

Each is something that the config can get wrong without changing any tensor's shape.
"""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from forerun.check.replay import Score
from forerun.config.settings import Settings, flag
from forerun.models.decoder import FINAL
from forerun.models.drafts.recognise import predicts_next
from forerun.models.drafts.source import DraftSource

OVERRIDES = "speculative_draft_override_args"

_WITH_A_CONFIG = ("EAGLE", "EAGLE3", "DFLASH", "DSPARK")
_COMMON_BASES = (1e4, 5e5, 1e6)
_POOR_RATE = 0.6  # at the first or second depth
# A change helps if it adds this share of tokens per step. Less can be chance, on a few hundred tokens.
_CLEAR_GAIN = 0.1


class Remedy(NamedTuple):
    cause: str  # remedies of one cause exclude each other
    words: str
    overrides: Mapping[str, Any]  # of the draft's config
    switches: Mapping[str, bool] = {}  # settings


class Trial(NamedTuple):
    remedies: tuple[Remedy, ...]
    score: Score


def is_poor(score: Score) -> bool:
    return min(score.rates[:2]) < _POOR_RATE


def remedies(name: str, source: DraftSource, taps: Sequence[int]) -> Iterator[Remedy]:
    settings = source.settings
    if settings.enable_multi_layer_eagle:
        chained = not settings.speculative_chain_modules
        yield Remedy("chain", f"modules {'' if chained else 'not '}chained", {}, {"speculative_chain_modules": chained})
    if name not in _WITH_A_CONFIG:
        return
    config = source.config
    for step, words in (-1, "earlier"), (1, "later"):
        moved = [tap + step for tap in taps]
        if FINAL not in taps and all(tap in range(source.target.sizes.layers + 1) for tap in moved):
            yield Remedy("taps", f"taps one layer {words}", {"taps": moved})

    own, theirs = config.architecture().rope.settings, source.target.sizes.rope.settings
    for base in sorted({*_COMMON_BASES, theirs["rope_theta"]} - {own["rope_theta"]}):
        yield Remedy("rope", f"RoPE base {base:,.0f}", {"rope_theta": base})
    if own | {"rope_theta": theirs["rope_theta"]} != theirs:
        yield Remedy("rope", "the target's RoPE scaling", {"rope_scaling": None, "rope_parameters": theirs})

    switches = {}
    if name == "EAGLE3":
        switches = {key: config.get(key, False) for key in ("norm_before_residual", "norm_output")}
    elif name != "EAGLE":
        switches = {"sample_from_anchor": predicts_next(config, name)}
    for key, value in switches.items():
        yield Remedy(key, f"{key} {'off' if value else 'on'}", {key: not value})


def search(first: Score, candidates: Sequence[Remedy], score: Callable[[tuple[Remedy, ...]], Score]) -> Trial:
    """Keep the remedy that helps most, and look again among the other causes, since a config can have two faults."""
    best = Trial((), first)
    while left := [remedy for remedy in candidates if all(remedy.cause != kept.cause for kept in best.remedies)]:
        trials = (Trial(together, score(together)) for together in ((*best.remedies, remedy) for remedy in left))
        winner = max(trials, key=lambda trial: trial.score.tokens_per_step)
        if winner.score.tokens_per_step < best.score.tokens_per_step * (1 + _CLEAR_GAIN):
            break
        best = winner
    return best


def changed_settings(settings: Settings, chosen: Sequence[Remedy]) -> dict[str, Any]:
    """The user's own overrides stay beneath the remedies'."""
    changes: dict[str, Any] = {name: value for remedy in chosen for name, value in remedy.switches.items()}
    if overrides := {key: value for remedy in chosen for key, value in remedy.overrides.items()}:
        changes[OVERRIDES] = settings.speculative_draft_override_args | overrides
    return changes


def as_flags(changes: Mapping[str, Any]) -> str:
    words = []
    for name, value in changes.items():
        words += [flag(name), json.dumps(value)] if name == OVERRIDES else [flag(name if value else f"no_{name}")]
    return shlex.join(words)
