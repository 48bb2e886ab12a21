"""Finding the failures and the recoveries among final outcomes. This is on the hot path."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from tasks_app.core.masking import masked_text
from tasks_app.engine.database import bulk, db
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import AlertCounter, Notification, RunStatus
from tasks_app.models.runs import FAILURES
from tasks_app.models.tasks import BATCH
from tasks_app.notifications import alerts
from tasks_app.notifications.subjects import Subject, describers, type_scope
from tasks_app.notifications.wording import Event

Kind = Notification.Kind
Notice = tuple[Subject, str]

NO_VERDICT = frozenset({RunStatus.CANCELLED, RunStatus.FORWARDED})


def report_failure(owner_kind: str, subject: Subject, error: str) -> None:
    """Report a failure that is no task's outcome, in the caller's transaction."""
    alerts.record([Event(Kind.FAILURE, owner_kind, subject, masked_text(error))])


def report_warning(owner_kind: str, subject: Subject, text: str) -> None:
    """Like `report_failure`, for trouble that no recovery notice follows."""
    report_warnings(owner_kind, [(subject, text)])


def report_warnings(owner_kind: str, notices: Iterable[Notice]) -> None:
    alerts.record([Event(Kind.WARNING, owner_kind, subject, masked_text(text)) for subject, text in notices])


def ongoing(scope: str) -> set[str]:
    """The keys of the subjects whose lasting trouble has been reported, and its end not yet."""
    keys = AlertCounter.objects.filter(scope=scope, failing=True).values_list("pk", flat=True)
    return {key.removeprefix(scope).removeprefix(":") for key in keys}


def report_lasting(scope: str, begun: Iterable[Notice], over: Iterable[Notice]) -> None:
    """Report the start and the end of trouble that lasts: each once, however many workers notice it."""
    events = [Event(Kind.WARNING, scope, subject, text, lasts=True) for subject, text in begun]
    if events := events + [Event(Kind.RECOVERY, scope, subject, text) for subject, text in over]:
        with db.transaction():
            alerts.record(events)


@owners.reporter
@owners.observer("notifications", last=True)
def _observe(endings: list[Outcome]) -> None:
    by_origin = defaultdict(list)
    for ending in endings:
        # The run that absorbed a call speaks for it, unless the call's job or workflow has its own story.
        is_echo = ending.task.absorbed_by and ending.task.owner_kind not in describers
        # A step's failure ends its run, however expected the error was. A call of a map is no step.
        is_step = ending.task.owner_step is not None and ending.task.owner_kind != BATCH
        is_expected = ending.task.failed_as_expected and not is_step
        if ending.status not in NO_VERDICT and not (is_echo or is_expected):
            by_origin[ending.task.owner_kind, ending.task.type].append(ending)
    by_scope: dict[str, list[Outcome]] = defaultdict(list)
    for (owner_kind, task_type), group in by_origin.items():
        by_scope[owner_kind if owner_kind and owner_kind in describers else type_scope(task_type)] += group
    troubled = {scope for scope, group in by_scope.items() if FAILURES & {each.status for each in group}}
    troubled |= _failing(by_scope.keys() - troubled)
    if events := [event for scope in troubled for event in _events(scope, by_scope[scope])]:
        alerts.record(events)


def _failing(scopes: Collection[str]) -> set[str]:
    """Return the scopes in which a success could be a recovery. This is all that successes cost."""
    if not scopes:
        return set()
    given, parameters = bulk.select_values({"scope": ("text", [*scopes])})
    failing = f"SELECT 1 FROM {AlertCounter._meta.db_table} WHERE failing AND scope = seen.scope LIMIT 1"
    statement = f"SELECT scope FROM ({given}) AS seen WHERE ({failing}) IS NOT NULL"
    return {row[0] for row in db.query(db.Preparable(statement), **parameters)}


def _events(scope: str, endings: list[Outcome]) -> list[Event]:
    described = describers[scope](endings) if scope in describers else {}
    by_type = {task_type: Subject("", task_type) for task_type in {ending.task.type for ending in endings}}
    events = []
    for ending in endings:
        subject = described.get(ending.task.id) or by_type[ending.task.type]
        if ending.status in FAILURES:
            events.append(Event(Kind.FAILURE, scope, subject, ending.error, ending))
        elif subject.run_succeeded:
            events.append(Event(Kind.RECOVERY, scope, subject, "", ending))
    return events
