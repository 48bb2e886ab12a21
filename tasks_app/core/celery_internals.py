"""Every use of a private part of Celery, but for its pools. `private_parts` looks for them at start."""

from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from celery.app import backends
from celery.result import AsyncResult
from django.core.exceptions import ImproperlyConfigured

from tasks_app.core import codec

_state: Any = import_module("celery._state")
_serializers: Any = import_module("kombu.serialization").registry
_BaseBackend: Any = import_module("celery.backends.base").BaseBackend

# Celery makes an app of this name when something asks for the current app too early.
_STAND_IN_APP = "default"


def current_app() -> Any:
    """The app itself, for another thread or process, in which Celery's proxy would stand for another."""
    return _state.get_current_app()


def project_app() -> Any:
    """The first app that was made under Django. Any that is made later becomes the current one."""
    first = _state.default_app
    return first if first is not None and first.main != _STAND_IN_APP else _state.get_current_app()


def forget_sender() -> None:
    """Have an app that has sent a call already make its `send_task_message` again."""
    if _state.default_app is not None and "amqp" in vars(_state.default_app):
        vars(_state.default_app.amqp).pop("send_task_message", None)


def forget_backend(app: Any) -> None:
    """Have the app choose its result backend again."""
    app._backend_cache = app._local.backend = None


def decoder_of(content_type: str) -> object:
    return _serializers._decoders.get(content_type)


def serializer_of(content_type: str) -> str:
    return str(_serializers.type_to_name[content_type])


def content_type_of(serializer: str) -> str | None:
    found: str | None = _serializers.name_to_type.get(serializer)
    return found


def name_backend(name: str, path: str) -> None:
    backends.BACKEND_ALIASES[name] = path


def build_tracer(task: Any, hostname: str) -> Callable[..., Any]:
    """Looked up at each call, since monitoring libraries replace the function."""
    trace: Any = import_module("celery.app.trace")
    tracer: Callable[..., Any] = trace.build_tracer(task.name, task, hostname=hostname, app=task.app)
    return tracer


# Celery keeps the current task and its request for each thread or greenlet. A coroutine runs apart from its
# tracer, so it borrows the tracer's key, and hands that on to its asyncio tasks and synchronous calls.
# It is a list of one key, so that its lender can take it back from every copy of the context.
borrowed_stack_key: ContextVar[list[object] | None] = ContextVar("borrowed_stack_key", default=None)
_own_stack_key = import_module("celery.utils.threads").get_ident


def stack_key() -> object:
    borrowed = borrowed_stack_key.get()
    return _own_stack_key() if borrowed is None else borrowed[0]


def let_coroutines_see_requests(task: Any) -> None:
    for stack in (_state._task_stack, task.request_stack):
        if not hasattr(stack, "__ident_func__"):
            raise ImproperlyConfigured(
                f"{task.name} is `async def`, which needs USE_FAST_LOCALS to be unset."
            )
        stack.__ident_func__ = stack_key


def wrap_within_autoretry(task: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> bool:
    """Wrap the function that `autoretry_for` calls. Return False if the task does not retry by itself."""
    if has_autoretry := hasattr(task, "_orig_run"):
        task._orig_run = wrap(task._orig_run)
    return has_autoretry


def full_meta(backend: Any, result: Any, state: str, traceback: str | None, request: Any) -> codec.Object:
    """All that Celery's own backends store with a result under `result_extended`."""
    meta: codec.Object = backend._get_result_meta(result, state, traceback, request)
    return meta


def context_of(request: Any) -> Any:
    """What a task sees as `self.request`, from the worker's `Request`."""
    return request._context


def announce_revoked(request: Any, reason: str, *, terminated: bool, expired: bool) -> None:
    request._announce_revoked(reason, terminated, None, expired)


def remote_commands() -> dict[str, Callable[..., Any]]:
    """The handlers of a worker's remote-control commands, by name."""
    commands: dict[str, Callable[..., Any]] = import_module("celery.worker.control").Panel.data
    return commands


class ResultStore(_BaseBackend):  # type: ignore[misc]
    """Celery's base backend. What it leaves to its subclasses has names here that are not private."""

    def _get_task_meta_for(self, task_id: str) -> Any:
        return self.read([str(task_id)])[str(task_id)]

    def _forget(self, task_id: str) -> None:
        self.erase(str(task_id))

    def _save_group(self, group_id: str, result: Any) -> Any:
        self.write_group(str(group_id), result)
        return result

    def _restore_group(self, group_id: str) -> Any:
        return self.read_group(str(group_id))

    def _delete_group(self, group_id: str) -> None:
        self.erase_group(str(group_id))


def is_unread(result: Any) -> bool:
    """Whether it is a single result that would have to ask its backend."""
    return isinstance(result, AsyncResult) and getattr(result, "_cache", None) is None


def accept_meta(result: Any, meta: codec.Object) -> None:
    """Let an `AsyncResult` keep a final state, and call what waits for it."""
    result._maybe_set_cache(meta)
