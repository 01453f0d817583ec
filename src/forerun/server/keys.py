"""Which key opens which route."""

import ipaddress
import logging
from dataclasses import dataclass, field

HEALTH_PATHS = ("/health", "/health_generate", "/ready")
MANAGEMENT_PATHS = ("/flush_cache", "/abort_request", "/update_weights_from_disk")

logger = logging.getLogger("forerun")


@dataclass(frozen=True)
class Keys:
    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    def opening(self, path: str) -> str | None:
        """The key that a path takes. Without one, it is open."""
        return None if path in HEALTH_PATHS else (path in MANAGEMENT_PATHS and self.admin) or self.api

    def warn_if_exposed(self, address: str) -> None:
        """`address` is the IP address that the server is bound to."""
        if self.api is None and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Listening on %s without --api-key: any host that can reach it can use the model", address)
