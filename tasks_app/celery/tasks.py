"""A project's own Celery tasks as task types. They run in Celery's tracer, with their hooks and signals."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from importlib import import_module
from itertools import takewhile
from types import FrameType
from typing import Any, ClassVar
from uuid import NAMESPACE_OID, uuid5

from celery import exceptions
from celery.utils.saferepr import saferepr
from celery.utils.time import maybe_make_aware, rate
from kombu.utils import json as celery_json

from tasks_app.api.context import current_task
from tasks_app.celery.routes import own_tasks, route, usual_route
from tasks_app.core import codec, registry
from tasks_app.core.options import TaskOptions
from tasks_app.exceptions import InvalidInput, Retry

# In a task's data, this key holds what a Celery message has besides keyword arguments.
MESSAGE = "__celery__"
PAUSE_AFTER_REJECT = timedelta(seconds=1)
SHOWN_RESULT_LENGTH = 1024


class CeleryTaskType(registry.TaskType):
    # The `--time-limit` and `--soft-time-limit` of this worker, for tasks that have none.
    worker_time_limit: ClassVar[float | None] = None
    worker_soft_time_limit: ClassVar[float | None] = None

    has_router = True

    def __init__(self, task: Any) -> None:
        self.task = task
        if (per_second := rate(task.rate_limit)) and not task.app.conf.worker_disable_rate_limits:
            self.interval = timedelta(seconds=1 / per_second)
        options = TaskOptions().replace(
            **usual_route(task),
            timeout=task.time_limit or None,
            on_crash="rerun" if task.acks_late else "fail",
        )
        super().__init__(task.name, task.run, options)

    @property
    def origin(self) -> str:
        return f"a Celery task in {self.task.__module__}"

    @property
    def is_safe_to_repeat(self) -> bool:
        return bool(self.task.acks_late)

    @property
    def default_timeout(self) -> float | None:
        return self.task.time_limit or self.worker_time_limit

    @property
    def _soft_time_limit(self) -> float | None:
        return self.task.soft_time_limit or self.worker_soft_time_limit

    def encode(self, data: Any) -> str:
        return super().encode(tagged(data) if isinstance(data, Mapping) else data)

    def arguments_in(self, data: dict[str, Any]) -> dict[str, Any]:
        kwargs = untagged(data)
        return self.name_arguments(kwargs.pop(MESSAGE, {}).get("args", ()), kwargs)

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

    def call(self, data: dict[str, Any]) -> Any:
        kwargs = untagged(data)
        message = kwargs.pop(MESSAGE, {})
        args, kwargs = (message["args"], kwargs) if message else self.place_arguments(kwargs)
        request = self._request(message.get("headers", {}))
        with self._quiet_retries() as retries, self._real_replace(), _soft_time_limit(self._soft_time_limit):
            result, trouble, *_ = self._tracer(request["id"], args, kwargs, request)
        error = trouble.retval if trouble else None
        if isinstance(retry := next(iter(retries), error), exceptions.Retry):
            raise _postponement(retry, request["headers"]) from retry.exc
        if isinstance(error, exceptions.Reject) and error.requeue:  # type: ignore[attr-defined]
            raise Retry(PAUSE_AFTER_REJECT) from error
        if isinstance(error, exceptions.Ignore):
            return None
        if error is not None:
            raise error
        return _storable(result)

    @cached_property
    def _tracer(self) -> Callable[..., Any]:
        trace: Any = import_module("celery.app.trace")
        tracer: Callable[..., Any] = trace.build_tracer(self.name, self.task, app=self.task.app)
        return tracer

    def _request(self, headers: Mapping[str, Any]) -> dict[str, Any]:
        running = current_task()
        request_id = str(uuid5(NAMESPACE_OID, f"{running.type}#{running.id}"))
        return {
            **headers,
            "headers": dict(headers),
            "id": request_id,
            "root_id": request_id,
            "task": self.name,
            "retries": running.attempt - 1,
            "hostname": socket.gethostname(),
            "timelimit": (running.options.timeout or self.default_timeout, self._soft_time_limit),
            "ignore_result": self.task.ignore_result,
            "delivery_info": {"exchange": "", "routing_key": running.options.queue},
            # So `retry` publishes nothing, and Celery leaves the database connection open.
            "is_eager": True,
        }

    @contextmanager
    def _quiet_retries(self) -> Iterator[list[exceptions.Retry]]:
        """Collect the retries that are asked for with `throw=False`, which the tracer never sees."""
        retries: list[exceptions.Retry] = []
        retry = self.task.retry

        def noting(*args: Any, **kwargs: Any) -> exceptions.Retry:
            retries.append(retry(*args, **kwargs))
            return retries[-1]

        self.task.retry = noting
        try:
            yield retries
        finally:
            self.task.retry = retry

    @contextmanager
    def _real_replace(self) -> Iterator[None]:
        """Have `replace` publish its signature. An eager one would run it here and then fail."""
        replace = self.task.replace

        def publishing(*args: Any, **kwargs: Any) -> Any:
            request = self.task.request
            request.is_eager = False
            try:
                return replace(*args, **kwargs)
            finally:
                request.is_eager = True

        self.task.replace = publishing
        try:
            yield
        finally:
            self.task.replace = replace


def message_data(args: Sequence[Any], kwargs: Mapping[str, Any], headers: Mapping[str, Any]) -> Any:
    """Return the data for a call whose arguments reach the task exactly as a Celery message would."""
    return {**kwargs, MESSAGE: {"args": args, "headers": headers}}


def tagged(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments as plain JSON values, with Celery's tags on a datetime, a Decimal or a UUID."""
    plain = {}
    for name, value in data.items():
        try:
            plain[name] = celery_json.loads(celery_json.dumps(value), object_hook=dict)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"Celery cannot serialize the argument {name!r}: {error}.") from None
    return plain


def untagged(data: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = celery_json.loads(celery_json.dumps(data))
    return values


def _postponement(retry: Any, headers: Mapping[str, Any]) -> Retry:
    if isinstance(retry.when, datetime):
        when: datetime | timedelta = maybe_make_aware(retry.when, UTC)
    else:
        when = timedelta(seconds=retry.when or 0)
    return Retry(when, data=retry.sig and tagged(message_data(retry.sig.args, retry.sig.kwargs, headers)))


def _storable(result: Any) -> Any:
    """A task whose result Celery ignores may return anything, which must not turn it into a failure."""
    with suppress(InvalidInput):
        return codec.decode(codec.encode(tagged({"result": result})["result"]))
    return codec.storable(saferepr(result, SHOWN_RESULT_LENGTH))


@contextmanager
def _soft_time_limit(seconds: float | None) -> Iterator[None]:
    """Celery's pool would time a whole turn of tasks. This sends the same signal for one of them."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(signal_number: int, frame: FrameType | None) -> None:
        if not is_over:
            raise exceptions.SoftTimeLimitExceeded

    is_over = False
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    earlier = signal.signal(signal.SIGUSR1, interrupt)
    timer.start()
    try:
        yield
    finally:
        is_over = True
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, earlier)


def _offer() -> dict[str, Callable[[], registry.TaskType]]:
    return {name: partial(CeleryTaskType, task) for name, task in own_tasks().items()}


registry.adopters.append(_offer)
