"""The one private part of `logging` that Belfry uses. A test fails when it changes."""

import logging


def handlers() -> list[logging.Handler]:
    """The public way, a walk through every logger, would take longer than a quick step."""
    references = logging._handlerList[:]  # type: ignore[attr-defined]
    # `dictConfig`, and so `django.setup()`, empties that list but may leave the root logger its handlers.
    return [*logging.root.handlers, *(handler for reference in references if (handler := reference()))]
