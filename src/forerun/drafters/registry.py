"""Drafters by name: ours, and those that installed packages offer."""

from importlib.metadata import EntryPoint, entry_points

from forerun.drafters.contract import Drafter

GROUP = "forerun.drafters"

_BUILT_IN = {
    "NGRAM": "ngram:Ngram",
    "STANDALONE": "standalone:Standalone",
    "SELF": "self_draft:SelfDraft",
    "EAGLE": "eagle:Eagle",
    "EAGLE3": "eagle:Eagle3",
    "NEXTN": "nextn:Nextn",
    "DFLASH": "block:DFlash",
    "DSPARK": "block:DSpark",
}


def plugins() -> dict[str, EntryPoint]:
    return {point.name.upper(): point for point in entry_points(group=GROUP) if point.name.upper() not in _BUILT_IN}


def drafter_class(name: str) -> type[Drafter]:
    point = EntryPoint(name, f"forerun.drafters.{_BUILT_IN[name]}", GROUP) if name in _BUILT_IN else plugins()[name]
    return point.load()
