"""A project's own Celery tasks as task types."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from itertools import takewhile
from typing import Any

from celery import Task
from celery.utils.time import rate
from kombu.utils import json as celery_json

from tasks_app.api.context import current_task
from tasks_app.celery import attempts, tracer
from tasks_app.celery.messages import FORMAT_1_KEY, HEADER, Message, stored_places, tagged
from tasks_app.celery.routes import all_tasks, route, usual_route
from tasks_app.celery.running import coroutines
from tasks_app.celery.running.worker_settings import this_worker
from tasks_app.core import codec, registry
from tasks_app.core.options import OPTION_NAMES, TaskOptions
from tasks_app.exceptions import InvalidInput

# Celery has a meaning of its own for the first three, and `time_limit` for the last.
OWN_OPTIONS = frozenset(OPTION_NAMES) - {"queue", "priority", "expires", "timeout"}


class CeleryTaskType(registry.TaskType):
    has_router = runs_in_celerys_tracer = True

    def __init__(self, task: Any) -> None:
        self.task = task
        self._tracer = tracer.Tracer(task)
        if (per_second := rate(task.rate_limit)) and not task.app.conf.worker_disable_rate_limits:
            self.interval = timedelta(seconds=1 / per_second)
        # Only what the decorator was given, and only if a base class has no meaning of its own for it.
        given, base = vars(task.__class__) if hasattr(task, "__wrapped__") else {}, task.__class__.__base__
        chosen = {name: given[name] for name in OWN_OPTIONS.intersection(given) if not hasattr(base, name)}
        usual = {"timeout": task.time_limit or None, "on_crash": "rerun" if task.acks_late else "fail"}
        try:
            options = TaskOptions().replace(**usual_route(task), **usual | chosen)
        except InvalidInput as error:
            raise InvalidInput(f"The Celery task {task.name}: {error}") from None
        super().__init__(task.name, task.run, options)
        self.is_coroutine = coroutines.is_async(task)
        # The class has the function as it was written. Retries and SDKs wrap it later, and pass all on.
        kind = task.__class__
        is_decorated, has_own_call = hasattr(kind.run, "__wrapped__"), kind.__call__ is not Task.__call__
        self.signature_may_mislead = is_decorated or has_own_call or not task.typing
        self.check_keys(options)
        options.check_retries(chosen, task.name)

    @property
    def origin(self) -> str:
        return f"a Celery task in {self.task.__module__}"

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.options.on_crash == "rerun" or self.options.atomic

    @property
    def default_timeout(self) -> float | None:
        return self.task.time_limit or this_worker.time_limit

    def encode(self, data: Any) -> str:
        return super().encode(tagged(data) if isinstance(data, Mapping) else data)

    def arguments_in(self, data: codec.Object) -> codec.Object:
        kwargs = codec.untagged(data)
        return self.name_arguments(kwargs.pop(FORMAT_1_KEY, {}).get("args", ()), kwargs)

    def result_in(self, stored: Any) -> Any:
        return codec.untagged(stored)

    def misfit(self, data: codec.Object, task: registry.StoredCall) -> str | None:
        places = stored_places(task.stored_headers)
        return None if places is None or FORMAT_1_KEY in data else self.misfit_of_split_call(data, places)

    def without_expiry(self, headers: codec.Object) -> codec.Object:
        headers.get(HEADER, {}).get("headers", {}).pop("expires", None)
        return headers

    def route(self, data: str, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
        if "queue" in chosen:
            return chosen
        args, kwargs = self.place_arguments(celery_json.loads(data))
        # A call is kept by name, and a router may look for an argument either by name or by position.
        args = args or [kwargs[name] for name in takewhile(kwargs.__contains__, self.signature.parameters)]
        try:
            found = route(self.task, args, kwargs)
        except Exception as error:
            raise InvalidInput(
                f"Celery's router cannot place this call of {self.name}: {error!r}."
            ) from error
        if found is None:
            raise InvalidInput(f"Celery routes {self.name} to an exchange. Give it the option `queue`.")
        return {**found, **chosen}

    def call(self, data: codec.Object) -> Any:
        claimed = current_task()
        attempt = attempts.Attempt(self.task, claimed, Message.of(claimed, self, data))
        if self.is_coroutine:
            return coroutines.run(partial(attempt.run, self._tracer.current))
        return attempt.run(self._tracer.current)


def is_celery_task(name: str) -> bool:
    return isinstance(registry.lookup(name), CeleryTaskType)


def _offer() -> dict[str, Callable[[], registry.TaskType]]:
    return {name: partial(CeleryTaskType, task) for name, task in all_tasks().items()}


registry.adopters.append(_offer)
