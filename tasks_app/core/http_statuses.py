"""What the status of an HTTP reply means for a request that Belfry has sent."""

from http import HTTPStatus


def is_temporary(status: int) -> bool:
    """Whether a request that failed with this status may succeed if it is sent again."""
    return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
