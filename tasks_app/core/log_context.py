"""Putting what a thread or coroutine is working on in front of every line that it logs."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from tasks_app.core import logging_internals

Labels = Callable[[], Mapping[str, object]]

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["{\[\]]|\[[-\d][^]]*\]\s*$)')

_labels: ContextVar[Labels | None] = ContextVar("log labels", default=None)


@contextmanager
def labelled(labels: Labels) -> Iterator[None]:
    """Begin each line with `name=value` for the labels that are not None. They are read for each line."""
    # A logger's filter misses the records of its children, and a format is the project's to choose.
    for handler in logging_internals.handlers():
        handler.addFilter(_add_labels)
    token = _labels.set(labels)
    try:
        yield
    finally:
        _labels.reset(token)


def is_first_sight(record: logging.LogRecord, mark: str) -> bool:
    """A record passes each handler, and some pass it on later."""
    is_new = not hasattr(record, mark)
    setattr(record, mark, True)
    return is_new


def prepend(record: logging.LogRecord, labels: Mapping[str, object]) -> None:
    """The labels go in as an argument, since error trackers group lines by their template."""
    if not _is_plain_text(record):
        return
    known = {name: str(value) for name, value in labels.items() if value is not None}
    prefix = "".join(f"{name}={text if text.isprintable() else repr(text)} " for name, text in known.items())
    message, arguments = str(record.msg), record.args
    if isinstance(arguments, Mapping) and ("%(" in message or "%" not in message.replace("%%", "")):
        name = f"labels {len(arguments)}"
        record.msg, record.args = f"%({name})s{message}", {**arguments, name: prefix}
    elif isinstance(arguments, Mapping):
        record.msg, record.args = f"%s{message}", (prefix, arguments)
    elif arguments:
        record.msg, record.args = f"%s{message}", (prefix, *arguments)
    else:
        record.msg, record.args = f"%s{message.replace('%', '%%')}", (prefix,)


def _is_plain_text(record: logging.LogRecord) -> bool:
    """A formatter may count on any other message staying as it is: a mapping, an object or JSON."""
    # A project's own class of record may fill in its arguments otherwise, as with `str.format`.
    if type(record).getMessage is not logging.LogRecord.getMessage:
        return False
    return isinstance(record.msg, str | Exception) and not _JSON_START.match(record.getMessage())


def _add_labels(record: logging.LogRecord) -> bool:
    if is_first_sight(record, "_labelled") and (labels := _labels.get()):
        with suppress(Exception):  # A filter's error would reach whoever logs. The handler reports it.
            prepend(record, labels())
    return True
