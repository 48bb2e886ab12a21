"""Events, sleeps and children. The run is parked for them just as it is after a step of a list.

Its document names the record that it waits for. The next pass begins by giving that record its answer, since
new code might wait for something else before it comes to that call.
"""

from collections.abc import Callable
from typing import NoReturn

from tasks_app.batches import waiting
from tasks_app.core import codec
from tasks_app.engine import db
from tasks_app.exceptions import InvalidInput
from tasks_app.models import RunStatus, TaskBatch
from tasks_app.workflows.functions.replay import Replay
from tasks_app.workflows.recorded import Kind, Record, Status

AWAITED = "awaited"  # In `meta`: the record's name and number, which wait for it this is, and `on_deadline`.


def park(replay: Replay, record: Record, ask: Callable[[], None], on_deadline: str = "fail") -> NoReturn:
    """`ask` tells the document what to wait for. It raises if that is not valid."""
    if record.status == Status.FATAL:
        record.error_name = record.error = ""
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
    if record.kind in (Kind.CALL, Kind.MAP):
        record.batch_id = response.get("result")
        _take_results(record)
    elif record.kind == Kind.EVENT and response.get("event") is not None:
        record.result = codec.encode(response["event"], "event")
    elif record.kind == Kind.EVENT and on_deadline == "fail":
        record.error_name, record.error = "WaitTimeout", "It did not come before its deadline."
    replay.save(record, Status.FAILED if record.error_name else Status.SUCCEEDED)


def _take_results(record: Record) -> None:
    batch = db.persistently(lambda: TaskBatch.objects.get(pk=record.batch_id or 0))
    if batch.status != TaskBatch.Status.SUCCEEDED:
        unsuccessful = batch.member_runs.exclude(status=RunStatus.SUCCEEDED).order_by("owner_step")
        status, error = db.persistently(unsuccessful.values_list("status", "error").first) or (None, "")
        record.error_name, record.error = _name_and_text(status, error)
        return
    results = db.persistently(lambda: waiting.results_of(batch))
    try:
        record.result = codec.encode(results if record.kind == Kind.MAP else results[0], "result")
    except InvalidInput as refusal:
        record.error_name, record.error = type(refusal).__name__, str(refusal)


def _name_and_text(status: str | None, error: str) -> tuple[str, str]:
    """A task's record has its exception as Python prints it, unless Belfry wrote the error itself."""
    name, _, text = error.partition(": ")
    if status == RunStatus.FAILED and all(part.isidentifier() for part in name.split(".")):
        return name.rpartition(".")[2], text
    names: dict[str | None, str] = {
        RunStatus.FAILED: "TaskFailed",
        RunStatus.TIMED_OUT: "TimeoutError",
        RunStatus.LOST: "WorkerLost",
    }
    return names.get(status, "TaskCancelled"), error or "Cancelled."
