"""Putting the job, session, user and account in front of every log line that a step writes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

_LABELS = {"job": "id", "session": "session", "user": "user", "account": "account"}

_meta: ContextVar[Mapping[str, Any] | None] = ContextVar("meta", default=None)


def prefix(meta: Mapping[str, Any]) -> str:
    known = {label: str(meta[key]) for label, key in _LABELS.items() if meta.get(key) is not None}
    return "".join(f"{label}={text if text.isprintable() else repr(text)} " for label, text in known.items())


@contextmanager
def about(meta: Mapping[str, Any]) -> Iterator[None]:
    _wrap_record_factory()
    token = _meta.set(meta)
    try:
        yield
    finally:
        _meta.reset(token)


@cache
def _wrap_record_factory() -> None:
    # A filter would see only the records of one logger or handler, and a format is the project's to choose.
    make_record = logging.getLogRecordFactory()

    def make_record_about_job(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        # Structured loggers pass a mapping, which their formatters expect to get back.
        if (meta := _meta.get()) and not isinstance(record.msg, Mapping):
            text = prefix(meta)
            record.msg = f"{text.replace('%', '%%') if record.args else text}{record.msg}"
        return record

    logging.setLogRecordFactory(make_record_about_job)
