"""The generic agent: a stored rule that finds rows of a model and acts on each."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from django.apps import apps
from django.db import DatabaseError, DataError, IntegrityError, router, transaction
from django.db.models import Model, Q, QuerySet

from tasks_app import conf
from tasks_app.api.context import current_task
from tasks_app.api.tasks import Task
from tasks_app.core.notation import first_line
from tasks_app.engine.database import db, db_errors
from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.jobs.steps import criteria as stored
from tasks_app.jobs.steps.base import Arguments, Step, StepFailed
from tasks_app.jobs.steps.context import current_run
from tasks_app.models import AgentCursor


@dataclass(frozen=True)
class Preview:
    count: int
    rows: list[Model]


@dataclass(frozen=True)
class GenericAgent(Step, type="belfry.generic_agent"):
    """Update or delete the rows of a model that match criteria, or enqueue a task for each."""

    privileged = True

    model: str = field(metadata={"help": "Such as shop.Order."})
    criteria: stored.Criteria = field(
        metadata={"help": 'Lookups that must all hold: {"status": "open", "created": "older than 30 days"}.'}
    )
    action: Literal["update", "delete", "call"] = field(metadata={"help": "What to do with each match."})
    exclude: stored.Criteria = field(
        default_factory=dict, metadata={"help": "A row for which any of these lookups holds is spared."}
    )
    changes: stored.Changes = field(
        default_factory=dict, metadata={"help": 'For update: {"status": "closed", "closed_at": "now"}.'}
    )
    task: str = field(default="", metadata={"help": "For call: a task type. It gets the row's key as pk."})
    arguments: Arguments = field(default_factory=dict, metadata={"help": "For call: further arguments."})
    limit: conf.Positive = field(default=4000, metadata={"help": "The most matches that one run handles."})
    chunk_size: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = field(
        default=500, metadata={"help": "The matches in one transaction."}
    )
    pause: Annotated[float, msgspec.Meta(ge=0, le=3600)] = field(
        default=0.0, metadata={"help": "Seconds between two matches. With a pause they go one by one."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.criteria:
            raise InvalidInput("A generic agent with no criteria would match every row, so it is refused.")
        if bool(self.changes) != (self.action == "update"):
            raise InvalidInput("The action 'update' needs `changes`, and no other action takes them.")
        if bool(self.task) != (self.action == "call") or (self.arguments and not self.task):
            raise InvalidInput("The action 'call' needs a `task`, and no other action takes one.")
        if "pk" in self.arguments:
            raise InvalidInput("`arguments` cannot hold 'pk', which is the key of the matching row.")

    def check(self) -> None:
        now = db.now()
        stored.assignments(self.matches(now).model, self.changes, now)
        if self.task:
            Task.named(self.task).task_type.encode({**self.arguments, "pk": 0})

    def check_code(self) -> None:
        stored.check_names(self._model(), [*self.criteria, *self.exclude, *self.changes])
        if self.task:
            Task.named(self.task).task_type.check_names({**self.arguments, "pk": 0}.keys())

    def describe(self) -> str:
        return f"{f'Call {self.task} for' if self.task else self.action.title()} matching {self.model} rows"

    def matches(self, now: datetime | None = None) -> QuerySet[Any]:
        """Return every row that matches, each once, in the order of their keys."""
        model, now = self._model(), now or db.now()
        rows = model._default_manager.using(router.db_for_write(model))
        found = rows.filter(*stored.lookups(model, self.criteria, now))
        for lookup in stored.lookups(model, self.exclude, now):
            found = found.exclude(Q(lookup))
        if len(found.query.alias_map) > 1:  # A join can repeat a row.
            found = rows.filter(pk__in=found.values("pk"))
        return found.order_by("pk")

    def preview(self, limit: int = 20) -> Preview:
        """Return the number of matches and the first few. Nothing changes."""
        matches = self.matches()
        try:
            with stored.savepoint(matches.db):
                return Preview(matches.count(), list(matches[:limit]))
        except (DatabaseError, OverflowError, ValueError) as error:  # The last two are the drivers'.
            if isinstance(error, DatabaseError) and db_errors.is_transient(error):
                raise
            raise InvalidInput(f"The database refuses these criteria: {first_line(error)}") from None

    def run(self) -> dict[str, int]:
        self.check()
        run = _AgentRun(self)
        run.run()
        current_task().output = f"Handled {run.handled:,} of the matching rows.\n" + (
            "" if run.is_complete else "The next run goes on with the others.\n"
        )
        if run.refused:
            raise StepFailed(f"The database refused {run.refused:,} of the rows. {run.first_refusal}")
        return {"handled": run.handled}

    def _model(self) -> type[Model]:
        try:
            model = apps.get_model(self.model)
        except (LookupError, ValueError):
            hint = did_you_mean(self.model, [each._meta.label for each in apps.get_models()])
            raise InvalidInput(
                f"There is no model {self.model!r}.{hint or ' Write it as app.Model.'}"
            ) from None
        if model._meta.is_composite_pk:
            raise InvalidInput(f"{self.model} has a composite primary key, which an agent cannot follow.")
        return model


class _AgentRun:
    """One run. It begins after the row at which the last one stopped, and goes round at most once."""

    def __init__(self, agent: GenericAgent) -> None:
        now, run = db.now(), current_run()
        self._agent = agent
        self._matches = agent.matches(now)
        self._changes = stored.assignments(self._matches.model, agent.changes, now)
        self._job_id = run.job_id if run else None
        identity = msgspec.json.encode([self._job_id, agent.data], order="sorted")
        self._key = hashlib.sha256(identity).hexdigest()
        self.handled = self.refused = 0
        self.first_refusal = ""
        self.is_complete = False

    def run(self) -> None:
        room = self._agent.limit
        for keys in self._chunks():
            if room <= 0:
                return
            if room < self._agent.limit:
                time.sleep(self._agent.pause)
            self._handle(keys[:room])
            room -= len(keys)
        if room >= 0:
            AgentCursor.objects.filter(key=self._key).delete()
            self.is_complete = True

    def _chunks(self) -> Iterator[list[Any]]:
        size = 1 if self._agent.pause else self._agent.chunk_size
        cursor = AgentCursor.objects.filter(key=self._key).first()
        for part in [Q(pk__gt=cursor.position), Q(pk__lte=cursor.position)] if cursor else [Q()]:
            ahead = remaining = self._matches.filter(part).values_list("pk", flat=True)
            while keys := list(remaining[:size]):
                yield keys
                remaining = ahead.filter(pk__gt=keys[-1])

    def _handle(self, keys: list[Any]) -> None:
        """A row that cannot be changed, such as a protected one, holds up no other."""
        try:
            with transaction.atomic(), transaction.atomic(self._matches.db, savepoint=False):
                handled = self._act(keys)
                self._advance(keys[-1])
            self.handled += handled
        except (IntegrityError, DataError) as error:
            if len(keys) > 1:
                for key in keys:
                    self._handle([key])
                return
            self.refused += 1
            self.first_refusal = self.first_refusal or f"The first is {keys[0]}: {error.args[0]}"
            self._advance(keys[0])

    def _act(self, keys: list[Any]) -> int:
        agent, rows = self._agent, self._matches.model._base_manager.using(self._matches.db)
        # A row may have changed since it was found, so it is locked and then held against the criteria again.
        list(rows.filter(pk__in=keys).order_by("pk").select_for_update().values_list("pk"))
        keys = list(self._matches.filter(pk__in=keys).values_list("pk", flat=True))
        if agent.action == "update":
            rows.filter(pk__in=keys).update(**self._changes)
        elif agent.action == "delete":
            rows.filter(pk__in=keys).delete()
        else:
            calls = [{**agent.arguments, "pk": key if isinstance(key, int) else str(key)} for key in keys]
            Task.named(agent.task).enqueue_many(calls)
        return len(keys)

    def _advance(self, key: Any) -> None:
        cursor = AgentCursor(key=self._key, job_id=self._job_id, position=str(key))
        AgentCursor.objects.bulk_create(
            [cursor], update_conflicts=True, unique_fields=["key"], update_fields=["position"]
        )
