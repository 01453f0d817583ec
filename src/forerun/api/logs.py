"""Where the engine's log goes."""

import logging
from collections.abc import Mapping
from typing import Any

from forerun.config.given import convert


def start_logging(given: Mapping[str, Any], default: str) -> None:
    """Log to standard error, unless the application has handlers of its own."""
    logger = logging.getLogger("forerun")
    logger.setLevel(convert("log_level", given.get("log_level") or default).upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
