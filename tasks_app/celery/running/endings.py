"""Telling Celery of the endings that its tracer never saw: a time limit, a lost worker, a cancel, an expiry.

They reach the result backend, the hooks and the errbacks. That is users' code, so it runs as a task, which
is stored in the transaction that settles them. It also brings Redis the results that it missed while down.
"""

import logging
from collections import defaultdict
from typing import Any

import msgspec
from billiard.einfo import ExceptionInfo
from celery import exceptions, states
from celery.app.task import Context
from django.db.models.functions import Now
from msgspec.structs import replace

from tasks_app.api.context import current_task
from tasks_app.api.tasks import task
from tasks_app.celery.calling.collecting import SuccessorCollector, collecting_calls, context_in
from tasks_app.celery.messages import Message
from tasks_app.celery.results import redis_outages
from tasks_app.celery.results.reports import TELL_CELERY, Report
from tasks_app.celery.routes import app, served_queue
from tasks_app.celery.running.worker_settings import worker_request
from tasks_app.celery.serialized import from_text
from tasks_app.celery.tasks import CeleryTaskType, is_celery_task
from tasks_app.core import celery_internals, codec, registry
from tasks_app.engine import control
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.settling import history, owners
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import TaskFailed, WrongState
from tasks_app.models import RunStatus, TaskRun, Worker
from tasks_app.models.runs import SUCCEEDED

BEFORE_ALL_ELSE = 10**9
RUNS_PER_TASK = 100
BESIDE_COROUTINES = 2
_TRACE_HEADERS = ("sentry", "opentelemetry")
_DECIDED_BY_BELFRY = (RunStatus.TIMED_OUT, RunStatus.LOST, RunStatus.CANCELLED)

logger = logging.getLogger("belfry")


@owners.observer("Celery")
def _observe(endings: list[Outcome]) -> None:
    alike = defaultdict(list)
    for ending in endings:
        if ending.task.type == TELL_CELERY and ending.status is SUCCEEDED:
            _trim_absorbed(ending)
        is_unknown = (ending.status is not SUCCEEDED or ending.task.absorbed_by) and _is_unknown_to_celery(
            ending
        )
        if is_unknown or _is_unsent(ending.task.external_result):
            options = ending.task.options
            kind = options.queue, options.encrypt, _per_process_for(ending), _context_of(ending)
            alike[kind].append(ending.run_id)
        if ending.task.failed_as_expected and not is_unknown:
            TaskRun.objects.filter(pk=ending.run_id or 0).update(dismissed_at=Now())
    if alike:
        workers, calls = list(Worker.objects.alive()), []
        for (queue, encrypt, per_process, context), ids in alike.items():
            placed = tell_celery.using(
                queue=served_queue(queue, workers), per_process=per_process, encrypt=encrypt
            )
            for start in range(0, len(ids), RUNS_PER_TASK):
                call = placed.call_for({"run_ids": ids[start : start + RUNS_PER_TASK]})
                calls.append(replace(call, headers=codec.decode(context), has_met_middleware=True))
        enqueue_all(calls)


def _trim_absorbed(telling: Outcome) -> None:
    """Trim the runs of absorbed calls, which were kept whole until what follows them had been stored.

    A later attempt of `tell_celery` names only the runs that failed before, so the ids come from its first.
    """
    attempts = TaskRun.objects.filter(task_id=telling.task.id).order_by("id")
    run_ids = attempts.only("data", "options")[0].decrypted().data["run_ids"]
    told = TaskRun.objects.filter(id__in=run_ids, status=SUCCEEDED, absorbed_by__isnull=False)
    history.trim([*told.values_list("id", flat=True)])


def _per_process_for(ending: Outcome) -> int:
    """A coroutine's hooks need no main thread, which is free only once the other coroutines have ended."""
    known = registry.lookup(ending.task.type)
    return BESIDE_COROUTINES if known and known.is_coroutine else 1


def _context_of(ending: Outcome) -> str:
    """Hooks and errbacks run in their task's context. Its trace is left out, or no two would share a task."""
    context = context_in(ending.task.headers)
    return as_json({name: value for name, value in context.items() if name not in _TRACE_HEADERS})


def _is_unknown_to_celery(ending: Outcome) -> bool:
    ended = ending.task
    if ended.absorbed_by:
        return bool(ended.external_id)
    if ending.status in _DECIDED_BY_BELFRY or (
        ending.status is RunStatus.FAILED and not ended.external_result
    ):
        return bool(ended.external_id) or is_celery_task(ended.type)
    return False


def _is_unsent(report: str | None) -> bool:
    return report is not None and report.endswith('"is_unsent":true}')


@task(type=TELL_CELERY, priority=BEFORE_ALL_ELSE, attempts=10)
def tell_celery(run_ids: list[int]) -> None:
    """The errbacks and links that it sends are stored with its own ending, so a repeat sends none twice."""
    failed, sends, last_error = [], [], None
    for run in TaskRun.objects.filter(id__in=run_ids).order_by("id"):
        try:
            sends += _tell(run)
        except Exception as error:
            logger.exception("Cannot tell Celery how task %s ended.", run.task_id)
            failed.append(run.pk)
            last_error = error
    current_task().sends = sends
    if last_error:
        outcome = outcomes.failed(current_task(), last_error)
        if outcome.next_attempt:
            outcome.next_attempt.data = codec.encode({"run_ids": failed})
        raise outcomes.Ended(outcome)


def _tell(run: TaskRun) -> list[NewTask]:
    """Return the calls that Celery sends on hearing of the run."""
    if _has_been_retried(run):
        return []
    message = Message.of_row(run)
    message.decode_if_possible(app)
    if redis_outages.is_down(app.backend):
        raise ConnectionError("The result backend does not answer.")
    if _is_unsent(run.external_result) and run.status not in _DECIDED_BY_BELFRY:
        _send_result(msgspec.json.decode(run.external_result or "", type=Report), message)
        return []
    redis_outages.send_sizes(app.backend, message.headers.get(redis_outages.CHORD_SIZES))
    with collecting_calls(successors := SuccessorCollector(message)):
        successors.recorder.is_sending_errbacks = run.status != RunStatus.SUCCEEDED
        _announce(run, message)
    return successors.pop_calls()


def _has_been_retried(run: TaskRun) -> bool:
    """Whether the call has been retried under the same id, as when a canvas is cancelled and resumed at once.

    The news would make the retry look revoked, fail its chord, and might replace its result.
    """
    return bool(run.retried_as and run.external_id and control.id_for(run.external_id) != run.task_id)


def _send_result(report: Report, message: Message) -> None:
    meta = app.backend.decode(from_text(report.meta or ""))
    result = meta["result"]
    if report.state in states.EXCEPTION_STATES:
        result = app.backend.exception_to_python(result)
    request = Context(message.request(""))
    app.backend.store_result(request.id, result, report.state, meta["traceback"], request=request)


def _announce(run: TaskRun, message: Message) -> None:
    known = registry.lookup(run.type)
    if not isinstance(known, CeleryTaskType):
        _tell_of_unknown(run, message)
        return
    requeued: list[bool] = []
    request = worker_request(known.task, message, on_reject=lambda *args: requeued.append(args[-1]))
    if run.status == RunStatus.SUCCEEDED:
        _share_result(
            known.task, celery_internals.context_of(request), codec.untagged(run.decrypted().result)
        )
    elif run.status == RunStatus.CANCELLED:
        is_expired = run.error == outcomes.EXPIRED
        terminated = bool(run.traceback)  # Of where it was interrupted.
        reason = "expired" if is_expired else "terminated" if terminated else "revoked"
        celery_internals.announce_revoked(request, reason, terminated=terminated, expired=is_expired)
    elif run.status == RunStatus.TIMED_OUT:
        request.on_timeout(False, run.options.get("timeout") or known.default_timeout)
    else:
        error = (exceptions.WorkerLostError if run.status == RunStatus.LOST else TaskFailed)(run.error)
        request.on_failure(_info(error))
        if any(requeued):  # Celery would try for ever, and so has stored nothing.
            context = celery_internals.context_of(request)
            known.task.backend.mark_as_failure(
                request.id, error, request=context, store_result=request.store_errors
            )


def _share_result(absorbed: Any, context: Any, result: Any) -> None:
    """A call that `unique` has absorbed goes on with the result of the one that ran for it."""
    if reason := codec.why_not_stored(result):
        error = WrongState(f"A call with the same `unique` key has succeeded, but left no result. {reason}")
        absorbed.backend.mark_as_failure(context.id, error, request=context)
        return
    family = {"parent_id": context.id, "root_id": context.root_id}
    for callback in context.callbacks or ():
        app.signature(callback).apply_async((result,), **family)
    if context.chain:
        app.signature(context.chain[-1]).apply_async((result,), chain=context.chain[:-1], **family)
    absorbed.backend.mark_as_done(context.id, result, context, not context.ignore_result)


def _tell_of_unknown(run: TaskRun, message: Message) -> None:
    context = Context({**message.headers, **message.payload[2], "delivery_info": message.delivery_info})
    if run.status == RunStatus.CANCELLED:
        app.backend.mark_as_revoked(context.id, "revoked", request=context)
    else:
        app.backend.mark_as_failure(context.id, exceptions.NotRegistered(run.type), request=context)


def _info(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()
