"""Timeouts that a pause of all processes (SIGSTOP, a frozen container, system sleep) does not expire."""

_HEARTBEAT_FRACTION = 0.2  # of watchdog_timeout; a long call that holds the GIL delays a heartbeat
_MIN_HEARTBEAT_TIMEOUT_SECONDS = 2.0
_MAX_INTERVAL_SECONDS = 0.5
_MIN_INTERVAL_COUNT = 10


class WatchdogTimer:
    """Counts polling intervals instead of reading a clock, so a pause of any length counts as one interval."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.interval_seconds = min(timeout_seconds / _MIN_INTERVAL_COUNT, _MAX_INTERVAL_SECONDS)
        self._interval_count = 0

    @property
    def elapsed_seconds(self) -> float:
        return self._interval_count * self.interval_seconds

    @property
    def expired(self) -> bool:
        return self.elapsed_seconds > self.timeout_seconds

    def count_interval(self) -> None:
        """Call this after each wait of `interval_seconds`."""
        self._interval_count += 1

    def reset(self) -> None:
        self._interval_count = 0


def get_heartbeat_timeout(watchdog_timeout: float) -> float:
    """Return the seconds for which a rank or a replica may be unresponsive."""
    return max(_HEARTBEAT_FRACTION * watchdog_timeout, _MIN_HEARTBEAT_TIMEOUT_SECONDS)
