"""A workflow, and starting its runs."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Never, Self, Unpack
from uuid import UUID

from django.db import transaction

from tasks_app.api.asynchronous import async_form
from tasks_app.api.tasks import HasTask, Task
from tasks_app.core import registry
from tasks_app.core.masking import masked_text
from tasks_app.core.options import OptionArguments
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.database.forking import fork_safe
from tasks_app.exceptions import InvalidInput, NotFound, did_you_mean
from tasks_app.workflows import messages
from tasks_app.workflows.as_task import CallType
from tasks_app.workflows.handle import WorkflowHandle
from tasks_app.workflows.messages import PRIORITIES, Message
from tasks_app.workflows.running import router
from tasks_app.workflows.running.changes import changing_runs
from tasks_app.workflows.steps import Plan, Step, StepFunction, plan_of, wake_type
from tasks_app.workflows.storage import store

Key = str | int | UUID

START_ROWS = 1000

_defined: dict[str, "Workflow"] = {}


class Workflow(HasTask):
    """Named steps that run in order. Its task options hold for every step that does not set its own."""

    def __init__(
        self, name: str, steps: Sequence[Step | StepFunction], **options: Unpack[OptionArguments]
    ) -> None:
        if not isinstance(steps, Iterable) or isinstance(steps, str):
            raise InvalidInput(f"The steps of a workflow must be a list, not {type(steps).__name__}.")
        self._define(Plan(name, [step if isinstance(step, Step) else Step(step) for step in steps], options))

    @classmethod
    def of_plan(cls, plan: Plan) -> Self:
        workflow = cls.__new__(cls)
        workflow._define(plan)  # noqa: SLF001
        return workflow

    def _define(self, plan: Plan) -> None:
        self.name = name = plan.name
        self._plan = plan
        plan.register()
        # It starts a run and ends as that does, for a job's step, a batch or another workflow.
        self.task = Task(registry.register(CallType(plan)))
        registry.register(
            registry.TaskType(wake_type(name), router.wake.task_type.function, router.wake.options)
        )
        _defined[name] = self

    @staticmethod
    def named(name: str) -> "Workflow":
        return _defined[plan_of(name).name]

    @staticmethod
    def id_for(name: str, key: Key) -> str:
        """The id of the run that a workflow starts for a key."""
        return messages.digest(name, messages.identity("key", key))

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"

    @fork_safe
    def start(
        self,
        /,
        options: Mapping[str, Any] | None = None,
        *,
        key: Key | None = None,
        priority: str | None = None,
        user: Any = None,
        account: Any = None,
        session: Any = None,
        encrypt: bool | None = None,
        **misplaced: Never,
    ) -> WorkflowHandle:
        """Start a run, as part of the caller's transaction if there is one. A `key` starts only once."""
        if misplaced:
            name = min(misplaced)
            hint = did_you_mean(name, ("key", "priority", "user", "account", "session", "encrypt"))
            raise InvalidInput(
                f"start has no option {name!r}.{hint} "
                f"A workflow's own arguments go in a mapping: start({{{name!r}: ...}})."
            )
        if priority not in (None, *PRIORITIES):
            raise InvalidInput(f"The priority of a run is 'high' or 'low', not {priority!r}.")
        meta = {"priority": priority, "user": user, "account": account, "session": session}
        message = self._message(options, encrypt, **meta)
        return self._start_all({self._id_for(key): message}, key)[0]

    @fork_safe
    def start_many(self, each_options: Iterable[Mapping[str, Any]]) -> list[WorkflowHandle]:
        """Start a run for each mapping: all of them, or none."""
        if not isinstance(each_options, Iterable) or isinstance(each_options, Mapping):
            raise InvalidInput(f"start_many takes a list of mappings, not {type(each_options).__name__}.")
        handles = []
        remaining = iter(each_options)
        with transaction.atomic():
            while chunk := {
                self._id_for(None): self._message(each) for each in islice(remaining, START_ROWS)
            }:
                handles += self._start_all(chunk)
        return handles

    def get(self, key: Key) -> WorkflowHandle:
        """Return the run that was started with this key, or that has this id."""
        for candidate in (self._id_for(messages.identity("key", key)), str(key)):
            if store.named(store.default(), candidate).filter(workflow=self.name).exists():
                return WorkflowHandle(candidate)
        raise NotFound(f"The workflow {self.name!r} has no run {key!r}.")

    astart = async_form(start)
    astart_many = async_form(start_many)
    aget = async_form(get)

    def _start_all(self, by_id: Mapping[str, Message], key: Key | None = None) -> list[WorkflowHandle]:
        store_name = store.default()
        with changing_runs() as changes:
            for run in changes.create(store_name, by_id):
                if key is not None and not messages.is_encrypted(run.message):
                    run.given_key = masked_text(str(key), as_json(run.message))  # It is only ever shown.
                changes.advance(run)
        return [WorkflowHandle(run_id, store_name) for run_id in by_id]

    def _id_for(self, key: Key | None) -> str:
        return secrets.token_hex(16) if key is None else self.id_for(self.name, key)

    def _message(
        self, options: Mapping[str, Any] | None, encrypt: bool | None = None, **meta: Any
    ) -> Message:
        if not isinstance(options, Mapping | None):
            raise InvalidInput(f"The options of a run must be a mapping, not {type(options).__name__}.")
        given = {name: value for name, value in meta.items() if value is not None}
        message = self._plan.first_message(dict(options or {}))
        message["meta"] |= given
        self._plan.note_encryption(message, encrypt)
        return messages.checked(message)
