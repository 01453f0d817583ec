"""Rejecting engine settings that a command parses but cannot apply."""

from collections.abc import Mapping
from typing import Any

from forerun.config.settings import flag
from forerun.errors import LaunchError


def reject_settings(settings: Mapping[str, Any], context: str, reasons: Mapping[str, str]) -> None:
    """Raise LaunchError if `settings` sets a key of `reasons`. A switch that is off or an empty object sets nothing."""
    for name, reason in reasons.items():
        if name in settings and settings[name] is not False and settings[name] != {}:
            raise LaunchError(f"{flag(name)} is not supported by {context}: {reason}.")


def reject_model_sampling_defaults(settings: Mapping[str, Any], context: str) -> None:
    """`--sampling-defaults openai` is accepted, because it applies no filter or penalty."""
    if settings.get("sampling_defaults") == "model":
        raise LaunchError(f"--sampling-defaults model is not supported by {context}: its own flags set the sampling.")
