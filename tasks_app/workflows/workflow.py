"""The short way: a workflow as a list of functions."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Unpack

from django.db import transaction

from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.options import OptionArguments, checked_label
from tasks_app.workflows import messages, store
from tasks_app.workflows.handle import WorkflowHandle
from tasks_app.workflows.messages import PRIORITIES, Message
from tasks_app.workflows.progress import progressing
from tasks_app.workflows.steps import Plan, Step, StepFunction

START_ROWS = 1000


class Workflow:
    """Named steps that run in order. Its task options hold for every step that does not set its own."""

    def __init__(
        self, name: str, steps: Sequence[Step | StepFunction], **options: Unpack[OptionArguments]
    ) -> None:
        self.name = name
        Plan(name, [step if isinstance(step, Step) else Step(step) for step in steps], options).register()

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"

    def start(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        key: str | int | None = None,
        priority: str | None = None,
        user: Any = None,
        account: Any = None,
        session: Any = None,
    ) -> WorkflowHandle:
        """Start a run, as part of the caller's transaction if there is one. A `key` starts only once."""
        if priority not in (None, *PRIORITIES):
            raise InvalidInput(f"The priority of a run is 'high' or 'low', not {priority!r}.")
        message = self._message(options, priority=priority, user=user, account=account, session=session)
        with progressing() as progress:
            run, is_new = store.create(store.default(), self._id_for(key), message)
            if is_new:
                progress.advance(run)
        return WorkflowHandle.of(run)

    def start_many(self, each_options: Iterable[Mapping[str, Any]]) -> list[WorkflowHandle]:
        """Start a run for each mapping: all of them, or none."""
        handles = []
        remaining = iter(each_options)
        with transaction.atomic():
            while chunk := {
                self._id_for(None): self._message(each) for each in islice(remaining, START_ROWS)
            }:
                with progressing() as progress:
                    for run in store.create_all(store.default(), chunk):
                        progress.advance(run)
                        handles.append(WorkflowHandle.of(run))
        return handles

    def get(self, key: str | int) -> WorkflowHandle:
        """Return the run that was started with this key, or that has this id."""
        for candidate in (self._id_for(key), key):
            if run := store.named(store.default(), candidate).filter(workflow=self.name).first():
                return WorkflowHandle.of(run)
        raise NotFound(f"The workflow {self.name!r} has no run {key!r}.")

    def _id_for(self, key: str | int | None) -> str:
        if key is None:
            return secrets.token_hex(16)
        return messages.digest(self.name, checked_label("key", str(key)))

    def _message(self, options: Mapping[str, Any] | None, **meta: Any) -> Message:
        if not isinstance(options, Mapping | None):
            raise InvalidInput(f"The options of a run must be a mapping, not {type(options).__name__}.")
        given = {name: value for name, value in meta.items() if value is not None}
        data = {"command": self.name, "options": dict(options or {})}
        return messages.checked({"meta": {"workflow": self.name, **given}, "data": data})
