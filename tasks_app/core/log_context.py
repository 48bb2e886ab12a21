"""Putting what a thread or coroutine is working on in front of every line that it logs."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

Labels = Callable[[], Mapping[str, object]]

_labels: ContextVar[Labels | None] = ContextVar("log labels", default=None)


@contextmanager
def labelled(labels: Labels) -> Iterator[None]:
    """Begin each line with `name=value` for the labels that are not None. They are read for each line."""
    # A logger's filter misses the records of its children, and a format is the project's to choose.
    for handler in _handlers():
        handler.addFilter(_add_prefix)
    token = _labels.set(labels)
    try:
        yield
    finally:
        _labels.reset(token)


def _handlers() -> list[logging.Handler]:
    """The public way, a walk through every logger, would take longer than a quick step."""
    references = logging._handlerList[:]  # type: ignore[attr-defined]
    return [handler for reference in references if (handler := reference())]


def _add_prefix(record: logging.LogRecord) -> bool:
    is_new = not hasattr(record, "_labelled")  # It passes each handler, and some pass it on later.
    record._labelled = True
    # Structured loggers pass a mapping, which their formatters expect to get back.
    if is_new and (labels := _labels.get()) and not isinstance(record.msg, Mapping):
        known = {name: str(value) for name, value in labels().items() if value is not None}
        prefix = "".join(
            f"{name}={text if text.isprintable() else repr(text)} " for name, text in known.items()
        )
        record.msg = f"{prefix.replace('%', '%%') if record.args else prefix}{record.msg}"
    return True
