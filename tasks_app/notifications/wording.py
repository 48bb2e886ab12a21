"""The text of notifications. It is written while a task is settled, so no setting for mail may matter."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from tasks_app.core import codec, encryption, masking
from tasks_app.core.notation import time_with_zone
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import Notification
from tasks_app.notifications.subjects import Subject, type_scope

Kind = Notification.Kind

OUTPUT_EDGE = 10_000
ERRORS_IN_DIGEST = 10
TITLES_IN_OVERFLOW = 50

FAILURE_BODY = """{name} has failed: {error}

Command: {cmd}
Exit code: {returnvalue}
Started: {starttime}
Ended: {endtime}

Output:
{output}"""


class Event(NamedTuple):
    kind: Notification.Kind
    scope: str
    subject: Subject
    error: str  # Masked. For a recovery, what to say if it is no success.
    outcome: Outcome | None = None
    lasts: bool = False  # A warning that is given once, until its recovery.

    @property
    def subject_key(self) -> str:
        return f"{self.scope}:{self.subject.key}".removesuffix(":")


def alert(event: Event, now: datetime) -> Notification:
    facts = _facts(event, now)
    if event.kind == Kind.WARNING:
        return _about(event, now, Kind.WARNING, "Scheduler Warning", facts["error"])
    notification = _about(event, now, Kind.FAILURE, "Scheduler Run Failed", FAILURE_BODY.format_map(facts))
    notification.facts = facts
    return notification


def digest(events: list[Event], earlier: Notification | None, now: datetime) -> Notification:
    """Return a digest of the events and of all that the earlier one stands for."""
    count = len(events) + (earlier.count if earlier else 0)
    since = earlier.facts["since"] if earlier else time_with_zone(now)
    errors = Counter[str](earlier.facts["errors"] if earlier else {})
    for event in events:
        _count_error(errors, event.error)
    lines = _by_frequency(errors, count)
    amount = f"{count:,} more alert{'' if count == 1 else 's'}"
    headline = f"{events[-1].subject.name} had {amount} from {since} to {time_with_zone(now)}."
    body = "\n".join([headline, "", *lines])
    notification = _about(events[-1], now, Kind.DIGEST, f"Scheduler Digest, {amount}", body)
    notification.count, notification.facts = count, {"since": since, "errors": errors}
    return notification


def add_to_overflow(overflow: Notification, withheld: list[Notification], now: datetime) -> None:
    """Extend a recipient's digest of the mails that went past the hourly limit."""
    facts = overflow.facts or {"since": time_with_zone(now), "kinds": {}, "errors": {}, "titles": []}
    kinds, errors = Counter[str](facts["kinds"]), Counter[str](facts["errors"])
    for each in withheld:
        kinds[str(each.kind)] += 1
        if each.kind == Kind.FAILURE:
            _count_error(errors, each.facts.get("error", ""))
    titles = [*dict.fromkeys([*facts["titles"], *(each.title for each in withheld)])][:TITLES_IN_OVERFLOW]
    amount = f"{kinds.total():,} more notification{'' if kinds.total() == 1 else 's'}"
    period = f"From {facts['since']} to {time_with_zone(now)}"
    paragraphs = (
        [f"{period} there was too much to mail. See the admin's inbox."],
        [f"{kind.capitalize()}: {times:,}" for kind, times in kinds.most_common()],
        _by_frequency(errors, kinds[Kind.FAILURE]),
        ["The first of them:", *titles],
    )
    overflow.title = f"Scheduler Digest, {amount}"
    overflow.body = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
    overflow.facts = {**facts, "kinds": kinds, "errors": errors, "titles": titles}


def _count_error(errors: Counter[str], error: str) -> None:
    line = error.partition("\n")[0][:200]
    if line in errors or len(errors) < ERRORS_IN_DIGEST:
        errors[line] += 1


def _by_frequency(errors: Counter[str], total: int) -> list[str]:
    lines = [f"{times:,} times: {line}" for line, times in errors.most_common()]
    if others := total - errors.total():
        lines.append(f"{others:,} times: other errors")
    return lines


def recovery(event: Event, now: datetime) -> Notification:
    if event.error:
        return _about(event, now, Kind.RECOVERY, "Scheduler Recovered", event.error)
    body = f"{event.subject.name} has succeeded again, at {time_with_zone(now)}."
    return _about(event, now, Kind.RECOVERY, "Scheduler Run Recovered", body)


def _about(event: Event, now: datetime, kind: Notification.Kind, heading: str, body: str) -> Notification:
    subject = event.subject
    notification = Notification(
        kind=kind,
        subject_key=event.subject_key,
        tenant_id=subject.tenant_id,
        title=f"{heading}: {subject.name}",
        body=body,
        extra_recipients=subject.recipients,
        send_after=now,
    )
    if subject.run:
        notification.run_model, notification.run_id = str(subject.run._meta.model_name), str(subject.run.pk)
    elif event.outcome:
        notification.run_model, notification.run_id = "taskrun", str(event.outcome.run_id)
    return notification


def _facts(event: Event, now: datetime) -> dict[str, str]:
    subject = event.subject
    key, command, started, exit_code, output = subject.key, subject.command, subject.started_at, None, ""
    if outcome := event.outcome:
        task = outcome.task
        key, exit_code = task.id if event.scope == type_scope(task.type) else key, task.exit_code
        arguments = masking.inputs_json(task.type, task.data, task.stored_headers)
        shown = masking.shown_json(task.type, task.data, task.stored_headers)
        command = command or f"{task.type} {masking.preview(shown, stored_arguments=arguments)}".removesuffix(
            " {}"
        )
        traceback = encryption.shown(outcome.traceback) or ""
        output = traceback if task.output is None else masking.masked_text(task.output, arguments)
        if started is None and outcome.started:
            started = datetime.fromtimestamp(outcome.started, UTC)
    return {
        "id": str(key),
        "name": subject.name,
        "cmd": command or "none",
        "returnvalue": "none" if exit_code is None else str(exit_code),
        "error": event.error,
        "output": codec.storable(output or event.error, OUTPUT_EDGE),
        "starttime": time_with_zone(started) if started else "unknown",
        "endtime": time_with_zone(now),
    }
