"""Checking what a writer says about a job, and turning it into the values of its columns."""

import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unicodedata import normalize
from uuid import UUID

import msgspec
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db.models import TextChoices

from tasks_app.core import accounts, codec, registry
from tasks_app.core.durations import LONGEST_DURATION, to_seconds
from tasks_app.core.options import MAX_LABEL_LENGTH, OPTION_NAMES, checked_label
from tasks_app.exceptions import InvalidInput, NotFound, did_you_mean
from tasks_app.jobs import params
from tasks_app.jobs.monitoring import pings
from tasks_app.jobs.steps import launch
from tasks_app.jobs.steps.base import Step, StoredStep, checked_options
from tasks_app.models import Tenant
from tasks_app.models.jobs import ChangeReason, Columns, Definition, Missed, Overlap
from tasks_app.schedules import Cron, Every, Manual, Schedule
from tasks_app.schedules.base import StoredSchedule

MAX_STEPS = 1000
LONGEST_SPREAD = timedelta(days=31)
SYSTEM = "system"


NAMES = [field.name for field in Definition._meta.fields]


def defaults() -> Columns:
    by_model = {field.name: field.get_default() for field in Definition._meta.fields}
    return {**by_model, "schedule": Manual().to_json()}


def checked(given: Mapping[str, object]) -> Columns:
    """Return the columns for the given fields. Task options may stand among them, and become `options`."""
    columns = {}
    for key, value in given.items():
        if key in _CHECKS:
            columns[key] = _CHECKS[key](value)
        elif key not in OPTION_NAMES:
            raise InvalidInput(f"A job has no field {key!r}.{did_you_mean(key, [*NAMES, *OPTION_NAMES])}")
    if options := {key: value for key, value in given.items() if key in OPTION_NAMES}:
        columns["options"] = checked_options({**columns.get("options", {}), **options})
    if "steps" in columns:
        launch.check_keys(columns["steps"], columns.get("options", {}))
    return columns


def name(value: object) -> str:
    return checked_label("job's name", value).strip()


def spellings(name: str) -> list[str]:
    """The name as given, and then as it may be stored: an accent is one code point or two."""
    return [*dict.fromkeys((name, normalize("NFC", name), normalize("NFD", name)))]


def _schedule(value: object) -> StoredSchedule:
    match value:
        case str():
            schedule: Schedule = Cron(value)
        case timedelta():
            schedule = Every(value)
        case dict() | None:
            schedule = Schedule.from_json(value) if value else Manual()
        case Schedule():  # A subclass becomes its stored kind, whose constructor takes a zone.
            schedule = value if "kind" in vars(type(value)) else Schedule.from_json(value.to_json())
        case _:
            raise InvalidInput(
                "A schedule is a cron expression, a timedelta or one of tasks_app.schedules, "
                f"not {value!r:.80}."
            )
    return schedule.with_default_zone(settings.TIME_ZONE).to_json()


def _spread(value: object) -> float | None:
    seconds = 0 if value is None else to_seconds("The spread", value)
    if not 0 <= seconds <= LONGEST_SPREAD.total_seconds():
        raise InvalidInput(f"The spread is from 0 to {LONGEST_SPREAD.days} days, not {value!r:.80}.")
    return float(seconds) or None


def _expectation(value: object) -> float | None:
    seconds = None if value is None else float(to_seconds("expect_success_every", value))
    if seconds is not None and not 0 < seconds <= LONGEST_DURATION.total_seconds():
        raise InvalidInput(f"expect_success_every is more than 0 and at most 100 years, not {value!r:.80}.")
    return seconds


def _steps(value: object) -> list[StoredStep]:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_STEPS:
        raise InvalidInput(f"A job needs a list of 1 to {MAX_STEPS:,} steps, such as [jobs.Shell('date')].")
    return [_step(step) for step in value]


def _step(step: object) -> StoredStep:
    if not isinstance(step, Step | dict):
        raise InvalidInput(f"{step!r} is not a step. Use jobs.Call(task, ...), jobs.Shell(...) or the like.")
    stored = (step if isinstance(step, Step) else Step.from_json(step)).to_json()
    return {**stored, "data": codec.decode(registry.require(stored["type"]).encode(stored["data"]))}


def _addresses(value: Any) -> list[str]:
    listed = value.replace(";", ",").split(",") if isinstance(value, str) else value or []
    addresses = [address.strip() for address in _typed("notify", list[str], listed) if address.strip()]
    for address in addresses:
        try:
            validate_email(address)
        except ValidationError:
            raise InvalidInput(f"{address!r} is not a mail address.") from None
    return addresses


def _text(what: str, value: object) -> str:
    text: str = _typed(what, Annotated[str, msgspec.Meta(max_length=100_000)], value)
    if codec.storable(text, edge=len(text) + 1) != text:
        raise InvalidInput(f"The {what} holds a NUL or a lone surrogate, which a database cannot store.")
    return text


def choice(what: str, choices: type[TextChoices], value: object) -> str:
    if value not in choices.values:
        raise InvalidInput(f"{what} cannot be {value!r}: it is one of {', '.join(choices.values)}.")
    return str(value)


def _typed(what: str, kind: Any, value: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"A job's {what} cannot be {value!r:.80}: {error}.") from None


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "name": name,
    "description": partial(_text, "description"),
    "schedule": _schedule,
    "steps": _steps,
    "options": lambda value: checked_options(_typed("options", codec.Object, value)),
    "params": params.checked_defaults,
    "is_active": partial(_typed, "is_active", bool),
    "missed": partial(choice, "missed", Missed),
    "overlap": partial(choice, "overlap", Overlap),
    "max_parallel_runs": partial(_typed, "max_parallel_runs", Annotated[int, msgspec.Meta(ge=1, le=10**9)]),
    "spread": _spread,
    "expect_success_every": _expectation,
    "ping_urls": pings.checked_urls,
    "notify": _addresses,
    "party_id": partial(_typed, "party_id", UUID | None),
    "origin": partial(_text, "origin"),
    "metadata": lambda value: codec.decode(codec.encode(_typed("metadata", codec.Object, value))),
}


def uuid(value: object) -> UUID | None:
    given: UUID | None = _typed("UUID", UUID | None, value)
    if given is not None and given.int == 0:
        raise InvalidInput("A job's UUID cannot be nil.")
    return given


def version(value: object) -> int | None:
    given: int | None = _typed("expected version", Annotated[int, msgspec.Meta(ge=0)] | None, value)
    return given


def number(what: str, value: object) -> int:
    """Accept digits too, as they come from a URL."""
    try:
        return msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        raise InvalidInput(f"{what} is a whole number, not {value!r:.80}.") from None


class Audit(NamedTuple):
    """Who changes a job (a user or a username; None for the system), and why."""

    by: Any = None
    reason: str | None = None
    comment: str = ""

    def columns(self, usual_reason: ChangeReason) -> dict[str, str]:
        return {
            "modified_by": username(self.by),
            "performed_by": " ".join(Path(word).name for word in sys.argv[:1])[:MAX_LABEL_LENGTH] or "python",
            "change_reason_code": choice("The reason", ChangeReason, self.reason or usual_reason),
            "change_commentary": _text("commentary", self.comment),
        }


def username(account: Any) -> str:
    if account is None or account == SYSTEM:
        return SYSTEM
    if hasattr(account, "get_username"):
        return str(account.get_username())[:MAX_LABEL_LENGTH]
    if not accounts.exist():
        raise InvalidInput(accounts.NONE)
    users = get_user_model()
    if not users._default_manager.filter(
        **{users.USERNAME_FIELD: checked_label("account", account)}
    ).exists():
        raise InvalidInput(f"There is no account {account!r}.")
    return str(account)


def tenant_id(tenant: Tenant | str | int | None) -> int | None:
    """Accept a tenant, its name or its id. None stands for the system."""
    if tenant is None or isinstance(tenant, Tenant):
        return tenant.pk if tenant else None
    if not isinstance(tenant, int):
        checked_label("tenant", tenant)
    found = Tenant.objects.filter(**{"name" if isinstance(tenant, str) else "pk": tenant}).first()
    if found is None:
        raise NotFound(f"There is no tenant {tenant!r}.")
    return found.pk
