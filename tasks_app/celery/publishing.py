"""Catching a call at the last point before the broker, when Celery and its add-ons have done their work."""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

import msgspec
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization
from msgspec.structs import replace

from tasks_app.api import context
from tasks_app.celery import durability, messages
from tasks_app.celery.calling import encrypted_calls, ids, transactions
from tasks_app.celery.calling.collecting import current_collector
from tasks_app.celery.canvases.recording import Recorder, is_canvas
from tasks_app.celery.results import redis_outages
from tasks_app.celery.routes import belfry_priority, belfry_queue
from tasks_app.celery.tasks import OWN_OPTIONS, CeleryTaskType
from tasks_app.core import codec, encryption, masking, registry
from tasks_app.core.options import TaskOptions
from tasks_app.engine.publisher import publisher
from tasks_app.engine.tasks.new_tasks import NewTask, batch_owner, with_keys
from tasks_app.exceptions import InvalidInput

REPRS = ("argsrepr", "kwargsrepr")
# What `Producer.publish` gets that is no property of the message.
_NO_PROPERTIES = {
    *("exchange", "routing_key", "serializer", "compression", "retry", "retry_policy", "declare", "headers"),
    *("timeout", "confirm_timeout", "mandatory", "immediate", "delivery_mode"),
    *("durable", "batch", *REPRS, *OWN_OPTIONS),
}

logger = logging.getLogger("belfry")


class _Interceptor:
    """Stands in for the producer of one message."""

    def __init__(self, producer: Any, app: Any, name: str, headers: Mapping[str, Any]) -> None:
        self._producer, self._app, self._name = producer, app, name
        self._usual_reprs = [headers.get(key) for key in REPRS]
        self._is_stored = self._is_encrypted = self._is_too_large = False
        self._task: NewTask | None = None
        self._blanks: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        """Celery calls this for the task's message, and then for its task-sent event if those are on."""
        # Only the first call sets `_blanks` and `_is_stored`, so the next two cases are the event's.
        if self._blanks and (self._is_stored or durability.has_no_broker(self._app)):
            body = {**body, **{key.removesuffix("repr"): text for key, text in self._blanks.items()}}
        if self._is_stored:  # The event must not make the caller wait for the broker.
            event, options = _without_secrets(body, self._task), {**options, "retry": False}
            publisher.send(lambda _, producer: producer.publish(event, **options))
            return None
        call, headers = (body, options["headers"])
        if isinstance(body, dict):
            call, headers = _from_protocol_1(body, headers)
        if messages.hides_arguments(options["serializer"]):
            # Celery has put a readable copy of the arguments among the headers, which must not be stored.
            chosen = self._callers_reprs(headers, options)
            self._blanks = {key: text for key, text in messages.NO_REPRS.items() if key not in chosen}
        recorder = _recorder_for(headers, call[2])
        self._is_encrypted = _is_encrypted(self._name, call, headers, options)
        if sizes := redis_outages.take_unsent_sizes():
            headers = {**headers, redis_outages.CHORD_SIZES: sizes}
        if self._store(call, headers, options, recorder):
            self._is_stored = True
            return None
        if self._is_encrypted:
            raise encrypted_calls.not_for_broker(self._name)
        if sizes:  # The worker that gets the message may not have Belfry.
            redis_outages.send_sizes(self._app.backend, sizes)
        if options.get("batch") is not None:
            raise InvalidInput(f"This call of {self._name} goes to the broker, so no batch can follow it.")
        if recorder and current_collector.get():
            recorder.add_broker_call(headers, call[2])
        if self._blanks and durability.has_no_broker(self._app) and not isinstance(body, dict):
            options["headers"] = {**options["headers"], **self._blanks}
        options = {key: value for key, value in options.items() if key not in OWN_OPTIONS}
        if self._is_too_large and _is_in_callers_transaction(headers, call[2]):
            transactions.send_on_commit(self._name, str(headers["id"]), self._for_later(body, options))
            self._is_too_large = False  # The event that it was sent may follow.
            return None
        return self._producer.publish(body, **options)

    def _for_later(self, body: Any, options: codec.Object) -> Callable[[], None]:
        """The body is written now, since the caller may go on to change its arguments."""
        content_type, encoding, content = serialization.dumps(body, options["serializer"])

        def send() -> None:
            with self._app.producer_or_acquire() as producer:
                producer.publish(content, content_type=content_type, content_encoding=encoding, **options)

        return send

    def _store(
        self, body: Any, headers: codec.Object, options: codec.Object, recorder: Recorder | None
    ) -> bool:
        collector = current_collector.get()
        task_type = registry.lookup(self._name)
        if not (isinstance(task_type, CeleryTaskType) and _names_one_queue(options)):
            return False
        owner = None if options.get("batch") is None else batch_owner(options["batch"])
        is_stored_already = collector is not None and collector.continues(headers)
        if not (owner or is_stored_already or self._should_store(task_type.task, headers, options)):
            return False
        ids.check_id(headers["id"])
        ids.check_id(headers.get("group"))
        if recorder is None:  # It would check only those that it has not seen.
            ids.check_signatures(body[2].values())
        own_options = task_type.options
        if chosen := {key: options[key] for key in OWN_OPTIONS.intersection(options)}:
            task_type.check_keys(own_options := own_options.replace(**chosen))
        if self._is_encrypted:
            encryption.require_keys()
            encrypted_calls.check_backend(task_type.task, headers, body[2])
            own_options, self._blanks = replace(own_options, encrypt=True), messages.ENCRYPTED_REPRS
            if recorder:
                recorder.shared.is_encrypted = True
        elif own_options.encrypt:  # It is the retry of a task that is older than the option.
            own_options = replace(own_options, encrypt=None)
        canvas, canvas_headers = (
            recorder.add(headers, body[2], options["serializer"]) if recorder else (body[2], {})
        )
        try:
            call = self._new_task(task_type, own_options, (*body[:2], canvas), headers, options)
        except InvalidInput as error:
            if self._is_encrypted:
                raise encrypted_calls.not_for_broker(self._name, error) from None
            logger.warning("The call of %s goes to the broker. %s", self._name, error)
            self._is_too_large = True
            return False
        call.headers[messages.HEADER].update(canvas_headers)
        owner = owner or (collector.batch_for(headers, body[2]) if collector else None)
        self._task = call = replace(call, owner=owner) if owner else call
        return bool(collector and collector.take(with_keys(call), headers)) or transactions.store(
            [call], recorder
        )

    def _new_task(
        self,
        task_type: CeleryTaskType,
        own: TaskOptions,
        body: Any,
        headers: codec.Object,
        options: codec.Object,
    ) -> NewTask:
        """Raise InvalidInput if the message is more than a task can hold."""
        properties = {key: options[key] for key in options.keys() - _NO_PROPERTIES}
        hidden, headers = self._callers_reprs(headers, options), {**headers, **self._blanks}
        data, stored = messages.pack(task_type, body, headers, properties, options["serializer"], hidden)
        if own.encrypt:
            stored = {messages.HEADER: messages.encrypted_header(stored[messages.HEADER])}
        codec.encode(stored, "message")
        time_limit = (headers.get("timelimit") or [None])[0]
        routed = _routed_options(
            own, belfry_queue(options["routing_key"]), options.get("priority"), time_limit
        )
        eta = self._time(headers.get("eta"))
        return NewTask(
            task_type.name, data, routed, run_after=eta, headers=stored, external_id=str(headers["id"])
        )

    def _callers_reprs(self, headers: Mapping[str, Any], options: codec.Object) -> dict[str, str]:
        """The `argsrepr` and `kwargsrepr` that the caller has given in the place of Celery's."""
        return {
            key: str(headers.get(key))
            for key, usual in zip(REPRS, self._usual_reprs, strict=True)
            if options.get(key) is not None or headers.get(key) != usual
        }

    def _should_store(self, task: Any, headers: Mapping[str, Any], options: codec.Object) -> bool:
        is_retry = headers.get("retries") and task.request.id == headers["id"]
        if is_retry and (task.request.properties or {}).get("durable") is False:
            options.setdefault("durable", False)  # A call that opted out stays out.
        return (
            durability.is_still_on(self._app)
            and durability.is_durable(task, options.get("durable"))
            and durability.is_to_own_broker(self._producer.connection, self._app)
        )

    def _time(self, text: str | None) -> datetime | None:
        return maybe_make_aware(maybe_iso8601(text), self._app.timezone) if text else None  # type: ignore[arg-type]


def _is_encrypted(name: str, call: Any, headers: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    if (collector := current_collector.get()) and collector.continues(headers):
        return context.is_encrypted(None)  # A retry keeps its row.
    return bool(collector and collector.is_encrypted) or encrypted_calls.is_encrypted(name, options, call)


def _is_in_callers_transaction(headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
    collector = current_collector.get()
    return transactions.may_commit() and (collector is None or collector.is_callers_own(headers, canvas))


def _recorder_for(headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Recorder | None:
    if (collector := current_collector.get()) and collector.decides_canvas_of(headers, canvas):
        return collector.recorder_for(headers, canvas)
    return Recorder() if is_canvas(headers, canvas) else None


def _without_secrets(event: codec.Object, task: NewTask | None) -> codec.Object:
    """Flower shows the event's arguments. If they hold a secret, it gets them as the admin shows them."""
    if task is None or task.options.encrypt:  # The event of an encrypted call has been blanked.
        return event
    shown = masking.shown(task.type, codec.decode(task.data), task.headers)
    if masking.masked(shown) == shown:
        return event
    return {**event, "args": "()", "kwargs": masking.preview(msgspec.json.encode(shown).decode())}


def _names_one_queue(options: codec.Object) -> bool:
    """Otherwise an exchange decides who gets the message."""
    return bool(options["exchange"] == "" and options["routing_key"])


@lru_cache(maxsize=1024)
def _routed_options(
    options: TaskOptions, queue: str, priority: int | None, time_limit: float | None
) -> TaskOptions:
    return options.replace(
        queue=queue, priority=belfry_priority(priority), timeout=time_limit or options.timeout
    )


def _from_protocol_1(
    body: Mapping[str, Any], headers: Mapping[str, Any]
) -> tuple[Sequence[Any], codec.Object]:
    rest = {**body, **headers}
    canvas = {key: rest.pop(key, None) for key in ("callbacks", "errbacks", "chain", "chord")}
    return (rest.pop("args"), rest.pop("kwargs"), canvas), rest


def _send(send: Callable[..., Any], app: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
    return send(_Interceptor(producer, app, name, message[0]), name, message, **options)


def make_sender(make: Callable[..., Any], amqp: Any) -> Callable[..., Any]:
    """Return an app's `send_task_message`."""
    return partial(_send, make(amqp), amqp.app)
