"""Events, sleeps and children. The run is parked for them just as it is after a step of a list.

Its document names the record that it waits for. The next pass begins by giving that record its answer, since
new code might wait for something else before it comes to that call.
"""

import re
from collections.abc import Callable
from datetime import datetime
from typing import NoReturn

from tasks_app.batches import waiting
from tasks_app.core import codec
from tasks_app.core.durations import Duration
from tasks_app.core.options import checked_moment
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput, TaskFailed
from tasks_app.models import RunStatus, TaskBatch, TaskRun
from tasks_app.workflows.functions.replay import Replay
from tasks_app.workflows.recorded import AWAITED, Kind, Record, Status

_CLASS = r"(?:[\w<>]+\.)*\w+"
_NAMES: dict[str, str] = {RunStatus.TIMED_OUT: "TimeoutError", RunStatus.LOST: "WorkerLost"}


def deadline_for(record: Record, deadline: datetime | Duration | None) -> datetime | Duration | None:
    """A run that has missed a date waits as long again when it is resumed, as a list does."""
    moment = None if deadline is None else checked_moment("The deadline", deadline)
    if not isinstance(moment, datetime):
        return deadline
    seconds_left = (moment - db.estimated_now()).total_seconds()
    if record.error_name and seconds_left <= 0:
        return record.duration or 0
    record.duration = max(seconds_left, 0)
    return deadline


def park(replay: Replay, record: Record, ask: Callable[[], None], on_deadline: str = "fail") -> NoReturn:
    """`ask` tells the document what to wait for. It raises if that is not valid."""
    if record.batch_id:  # The run has been resumed, and only the children that did not succeed are repeated.
        replay.document.wait_for_retry_of(record.batch_id)
    else:
        ask()
    record.attempts += 1
    replay.save(record, Status.WAITING)
    replay.document.meta[AWAITED] = [record.name, record.number, record.attempts, on_deadline]
    replay.unwind()


def record_ended_wait(replay: Replay) -> None:
    document = replay.document
    name, number, attempts, on_deadline = document.meta.pop(AWAITED, [None] * 4)
    record = replay.records.get((name, number))
    response = document.message.pop("response", {})
    # After a crash or a resume, the task has the same document again although its wait is on record.
    if not record or (record.status, record.attempts) != (Status.WAITING, attempts):
        return
    record.error_name = record.error = record.traceback = ""  # Those of a wait before a resume.
    if record.kind in (Kind.CALL, Kind.MAP):
        record.batch_id = response.get("result")
        _take_results(record)
    elif record.kind == Kind.EVENT and response.get("event") is not None:
        record.result, record.duration = codec.encode(response["event"], "event"), None
    elif record.kind == Kind.EVENT and on_deadline == "fail":
        record.error_name, record.error = "WaitTimeout", "It did not come before its deadline."
    replay.save(record, Status.FAILED if record.error_name else Status.SUCCEEDED)


def _take_results(record: Record) -> None:
    batch = db.retry_through_outages(lambda: TaskBatch.objects.get(pk=record.batch_id or 0))
    if batch.status != TaskBatch.Status.SUCCEEDED:
        unsuccessful = batch.member_runs.exclude(status=RunStatus.SUCCEEDED).order_by("owner_step")
        first = db.retry_through_outages(unsuccessful.only("options", "status", "error", "traceback").first)
        first = first.decrypted() if first else TaskRun(status=RunStatus.CANCELLED, error="", traceback="")
        record.traceback = first.traceback
        record.error_name, record.error = _name_and_text(first.status, first.error, first.traceback)
        return
    try:
        results = db.retry_through_outages(lambda: waiting.results_of(batch))
        record.result = codec.encode(results if record.kind == Kind.MAP else results[0], "result")
    except (InvalidInput, TaskFailed) as refusal:
        record.error_name, record.error = type(refusal).__name__, str(refusal)


def _name_and_text(status: str, error: str, traceback: str) -> tuple[str, str]:
    """A task's error is its exception as Python prints it, or only the text of a `Fail` and its like.

    That text may look like a name too, as in `Fail("Declined: no funds")`, so the traceback decides.
    """
    if status != RunStatus.FAILED:
        return _NAMES.get(status, "TaskCancelled"), error or "Cancelled."
    if before_text := re.search(rf"^({_CLASS}): {re.escape(error)}\s*\Z", traceback, re.MULTILINE):
        return before_text[1].rpartition(".")[2], error
    name, _, text = error.partition(": ")
    return (name.rpartition(".")[2], text) if re.fullmatch(_CLASS, name) else ("TaskFailed", error)
