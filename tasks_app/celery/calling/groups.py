"""Storing the members of a group in sets, although Celery sends them one by one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kombu.exceptions import OperationalError

from tasks_app.celery import durability
from tasks_app.celery.calling import encrypted_calls, ids, transactions
from tasks_app.celery.calling.collecting import CallCollector, current_collector
from tasks_app.celery.canvases.recording import Recorder, is_canvas
from tasks_app.engine.tasks.new_tasks import NewTask, Owner

GROUP_ROWS = 500


class _GroupCollector(CallCollector):
    """Stores the members of a group a set at a time, once the database has taken the first."""

    def __init__(
        self, outer: CallCollector | None, set_size: int, on_encrypted_member: Callable[[], None]
    ) -> None:
        super().__init__()
        self.is_encrypted = bool(outer and outer.is_encrypted)
        self._on_encrypted_member = on_encrypted_member
        self._outer, self._set_size = outer, set_size
        self._is_stored = False
        self._recorder: Recorder | None = None
        self._has_encrypted_member = False

    def is_callers_own(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
        return self._outer is None or self._outer.is_callers_own(headers, canvas)

    def batch_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Owner | None:
        return self._outer.batch_for(headers, canvas) if self._outer else None

    def recorder_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Recorder | None:
        if self._outer and self._outer.decides_canvas_of(headers, canvas):
            recorder = self._outer.recorder_for(headers, canvas)
        else:
            recorder = (self._recorder or Recorder()) if is_canvas(headers, canvas) else None
        if recorder and not self._recorder:
            self._recorder = recorder
            recorder.open_groups += 1
        return recorder

    def take(self, call: NewTask, headers: Mapping[str, Any]) -> bool:
        if call.options.encrypt and not self._has_encrypted_member:
            self._has_encrypted_member = True
            self._on_encrypted_member()
        if self._outer and self._outer.take(call, headers):
            return True
        if not self._is_stored or self._set_size == 1:
            self._is_stored = transactions.store([call], self._recorder)
            return self._is_stored
        self.calls.append(call)
        if len(self.calls) >= self._set_size:
            self._flush()
        return True

    def close(self, group_id: object, result: Any) -> None:
        """Store what is left. Without a result, the group has been sent only in part."""
        if recorder := self._recorder:
            recorder.open_groups -= 1
            if result is not None:
                recorder.add_group(str(group_id or result.id), result)
        self._flush()
        if recorder and self._is_stored and recorder.must_write(()):
            transactions.try_to_write("The rest of a group", recorder.save)

    def _flush(self) -> None:
        calls, self.calls = self.calls, []
        if calls and not transactions.store(calls, self._recorder):
            raise OperationalError("The database has stopped taking the calls of a group.")


def _encrypt_chord(app: Any, options: Mapping[str, Any]) -> None:
    """A chord sends its header under the id by which the result backend has its body."""
    if (group_id := options.get("task_id")) and hasattr(app.backend, "encrypt_chord"):
        app.backend.encrypt_chord(str(group_id))


def send_group(send: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    # A generator may be slow, or wait for the members that it has yielded.
    is_listed = type(group.tasks) in (list, tuple)
    app = group.app.amqp.app  # The app itself, where the group has only a proxy.
    if is_listed and durability.is_still_on(
        app
    ):  # Now, or the members before a bad one would have been sent.
        ids.check_signatures([group])
    members = _GroupCollector(
        current_collector.get(), GROUP_ROWS if is_listed else 1, partial(_encrypt_chord, app, kwargs)
    )
    members.is_encrypted |= is_listed and encrypted_calls.holds_encrypted(group.tasks)
    result, outer = None, current_collector.set(members)
    try:
        result = send(group, *args, **kwargs)
    finally:
        current_collector.reset(outer)
        members.close(kwargs.get("task_id") or group.options.get("task_id"), result)
    return result
