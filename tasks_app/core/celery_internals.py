"""Every private part of Celery that adopting its tasks relies on. A test fails when one of them changes."""

from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from importlib import import_module
from typing import Any

import celery
from celery.app import amqp, backends
from celery.app.utils import Settings
from celery.result import AsyncResult
from celery.utils.collections import DictAttribute

from tasks_app.core import codec
from tasks_app.core.django_internals import plain_settings

_state: Any = import_module("celery._state")
_BaseBackend: Any = import_module("celery.backends.base").BaseBackend

# Celery makes an app of this name when something asks for the current app too early.
_STAND_IN_APP = "default"


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around a method. It gets the original, and then all the arguments."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, update_wrapper(method, original))


def current_app() -> Any:
    """The app itself, for another thread or process, in which Celery's proxy would stand for another."""
    return _state.get_current_app()


def project_app() -> Any:
    """The first app that was made under Django. Any that is made later becomes the current one."""
    first = _state.default_app
    return first if first is not None and first.main != _STAND_IN_APP else _state.get_current_app()


def read_settings_quickly() -> None:
    """Celery tries four spellings of a setting in each source, and Django answers each with an exception.

    That is a third of the cost of `delay()`. This finds the same value, and remembers none.
    """
    read = Settings.__getitem__
    spellings: dict[tuple[object, ...], tuple[str, ...]] = {}

    def quickly(conf: Any, key: str) -> Any:
        if (names := spellings.get(asked := (key, conf.prefix, *(conf._keys or ())))) is None:
            names = spellings[asked] = conf._to_keys(key)
        for source in conf.maps if conf.key_t is None else ():
            kind = type(source)
            present = (
                source if kind is dict else plain_settings(source.obj) if kind is DictAttribute else None
            )
            if present is None:
                break
            for name in names:
                if name in present:
                    return source[name]
        return read(conf, key)

    def quickly_by_spelling(conf: Any, key: str) -> Any:
        sources = [
            each if type(each) is dict else plain_settings(getattr(each, "obj", None)) for each in conf.maps
        ]
        if conf.key_t is None and None not in sources:
            for name in conf._to_keys(key):
                for source, present in zip(conf.maps, sources, strict=True):
                    if name in present:  # type: ignore[operator]
                        return source[name]
        return read(conf, key)

    # Celery 5.5 tries each spelling in every source before it tries the next spelling.
    is_by_source = read(Settings({"key": True}, [{"A_KEY": False}], prefix="A"), "key")
    Settings.__getitem__ = quickly if is_by_source else quickly_by_spelling  # type: ignore[method-assign]


def trace_quickly() -> None:
    """Spare each task two things that Celery's tracer works out anew, which are a fifth of its cost."""
    trace: Any = import_module("celery.app.trace")
    context: Any = trace.Context
    find, describe = context._get_custom_headers, trace.saferepr

    @lru_cache(maxsize=256)
    def custom_names(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(find(None, dict.fromkeys(names)) or ())

    def custom_headers(_: object, *args: Any, **kwargs: Any) -> codec.Object | None:
        given = dict(*args, **kwargs)
        return {name: given[name] for name in custom_names(tuple(given))} or None

    context._get_custom_headers = custom_headers
    trace.saferepr = lambda value, *args, **kwargs: (
        "None" if value is None else describe(value, *args, **kwargs)
    )


def around_sending(wrapper: Callable[..., Any]) -> None:
    """Wrap each app's `send_task_message`. `wrapper` gets the original, the app, and the arguments."""
    wrap(amqp.AMQP, "_create_task_sender", lambda create, self: partial(wrapper, create(self), self.app))
    if _state.default_app is not None and "amqp" in vars(_state.default_app):
        vars(_state.default_app.amqp).pop("send_task_message", None)


def around_choosing_backend(wrapper: Callable[..., Any]) -> None:
    wrap(celery.Celery, "_get_backend", wrapper)


def forget_backend(app: Any) -> None:
    """Have the app choose its result backend again."""
    app._backend_cache = app._local.backend = None


def around_reading_state(wrapper: Callable[..., Any]) -> None:
    """Wrap what `state`, `ready()` and their like read."""
    wrap(AsyncResult, "_get_task_meta", wrapper)


def around_closing(database: Callable[..., Any], caches: Callable[..., Any]) -> None:
    """Wrap what Celery's Django fixup does around each task."""
    fixup = import_module("celery.fixups.django").DjangoWorkerFixup
    wrap(fixup, "close_database", database)
    wrap(fixup, "close_cache", caches)


def decoder_of(content_type: str) -> object:
    return import_module("kombu.serialization").registry._decoders.get(content_type)


def name_backend(name: str, path: str) -> None:
    backends.BACKEND_ALIASES[name] = path


def build_tracer(task: Any, hostname: str) -> Callable[..., Any]:
    """Looked up at each call, since monitoring libraries replace the function."""
    trace: Any = import_module("celery.app.trace")
    tracer: Callable[..., Any] = trace.build_tracer(task.name, task, hostname=hostname, app=task.app)
    return tracer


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
