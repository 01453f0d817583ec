"""The errors that users see. Each message names its cause."""


class LaunchError(ValueError):
    """The engine cannot start with these settings, files or this much memory."""


class RequestError(ValueError):
    """One request is invalid. No other request is affected."""


class NonFiniteLogitsError(RequestError):
    """The model's logits for one request are NaN or infinite. Over HTTP this is a 500."""


class QueueFullError(RuntimeError):
    """More requests are waiting than `max_queued_requests` allows. Try again later."""


class EngineError(RuntimeError):
    """The engine has stopped, so no request can finish."""
