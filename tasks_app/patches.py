"""Everything that Belfry changes in Celery and Django for the whole process, and why.

A method is listed here only if the library has no signal, setting or subclass for the job. Each wrapper gets
the original method and then all its arguments. It is imported when the method is first called, so a process
loads only what it uses.

A few things are changed elsewhere. `celery/cli` extends the command `celery purge`, and `tasks_app` itself
names the transport `belfry://` to kombu: both are needed before Django is set up.
`worker/lifecycle` adjusts the objects of the one worker that it joins, such as its pool. Where tasks run,
`celery/tracer` and `celery/running/coroutines` wrap the `run` and the hooks of the task objects, and
`observability/logs` adds filters to the log's handlers.
"""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from pkgutil import resolve_name
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.core import celery_internals, private_parts

# Each method's wrapper, by its name within `tasks_app`.
IN_EVERY_PROCESS = {
    # A call is stored in the place of being published, and the members of a group are stored together.
    "celery.app.amqp:AMQP._create_task_sender": "celery.publishing:make_sender",
    "celery.canvas:group.apply_async": "celery.calling.groups:send_group",
    # A project with no result backend gets Belfry's.
    "celery.app.base:Celery._get_backend": "celery.backend:choose",
    # A project with no Celery app gets one that reads its settings.
    "celery.app.base:Celery.on_init": "celery.default_app:on_init",
    # A stored call does not wait for a Redis result backend that is down.
    "celery.backends.asynchronous:BaseResultConsumer.__init__": "celery.results.redis_results:guard",
    # To wait for a call inside the transaction that made it would never end, so that raises.
    # So does getting a result that was not stored.
    "celery.result:AsyncResult.get": "celery.results.unstored:wait",
    "celery.result:AsyncResult.wait": "celery.results.unstored:wait",
    "celery.result:ResultSet.join_native": "celery.results.unstored:wait",
    "celery.result:ResultSet.iter_native": "celery.calling.transactions:wait_unless_uncommitted",
    "celery.result:AsyncResult._get_task_meta": "celery.calling.transactions:read_state",
    # Revoking and purging reach stored calls, even while no worker runs.
    "celery.app.control:Control.revoke": "celery.controlling.control:revoke",
    "celery.app.control:Control.revoke_by_stamped_headers": "celery.controlling.control:revoke_by_stamps",
    "celery.app.control:Control.purge": "celery.controlling.control:purge",
    "celery.app.control:Control.discard_all": "celery.controlling.control:purge",
    # What a task's ending sends is stored before anybody can see its result. Tests run tasks too.
    "celery.backends.base:Backend.mark_as_done": "celery.tracer:mark_as_done",
    "celery.backends.base:Backend.mark_as_failure": "celery.tracer:mark_as_failure",
    # Celery closes the connections around each task, which would end an atomic task's transaction.
    "celery.fixups.django:DjangoWorkerFixup.close_database": "celery.running.fixup:close_database",
    # A task that is `async def` is awaited, whether it is stored, sent through the broker or called eagerly.
    "celery.app.trace:build_tracer": "celery.running.coroutines:build_tracer",
    # What a task says of its state is its progress.
    "celery.app.task:Task.update_state": "celery.running.progress:update_state",
}
IN_WORKERS = {
    # A worker's heartbeat counts the stored tasks too.
    "celery.events.dispatcher:EventDispatcher.send": "worker.remote_control:with_our_counts",
    # The consumer may have imported this function by name before it was wrapped.
    "celery.worker.consumer.consumer:build_tracer": "celery.running.coroutines:build_tracer",
}
_ON_RESULTS = ("get", "ready", "successful", "failed", "revoke", "forget")
# These methods and properties get an async twin, whose name begins with an "a", unless Celery has one.
WITH_ASYNC_FORMS = {
    "celery.app.base:Celery": ("send_task",),
    "celery.app.task:Task": ("delay", "apply_async", "update_state", "replace"),
    "celery.canvas:Signature": ("delay", "apply_async"),
    "celery.result:AsyncResult": (*_ON_RESULTS, "state", "info"),
    "celery.result:ResultSet": (*_ON_RESULTS, "completed_count"),
}


@cache
def install() -> None:
    _wrap_all(IN_EVERY_PROCESS)
    _add_async_forms()
    if early_app := resolve_name("celery._state:default_app"):  # Another app's models may have needed one.
        _ours("celery.default_app:adopt")(early_app)
    celery_internals.forget_sender()
    celery_internals.name_backend("belfry", "tasks_app.celery.backend:Backend")
    _let_sqlite_transactions_wait()


@cache
def install_in_worker() -> None:
    _wrap_all(IN_WORKERS)
    # Commands such as `inspect active` and `revoke` cover the stored tasks.
    _ours("worker.remote_control:extend")(celery_internals.remote_commands())


def _wrap_all(wrappers: Mapping[str, str]) -> None:
    private_parts.require(wrappers)
    for method, wrapper in wrappers.items():
        owner, _, name = method.rpartition("." if "." in method.partition(":")[2] else ":")
        setattr(resolve_name(owner), name, _wrapped(resolve_name(method), wrapper))


def _wrapped(original: Callable[..., Any], wrapper: str) -> Callable[..., Any]:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return _ours(wrapper)(original, *args, **kwargs)

    return method


def _add_async_forms() -> None:
    for path, verbs in WITH_ASYNC_FORMS.items():
        for verb in verbs:
            if not hasattr(owner := resolve_name(path), f"a{verb}"):
                setattr(owner, f"a{verb}", _async_form(verb))


def _async_form(verb: str) -> Callable[..., Any]:
    async def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if verb == "get":  # It alone waits, which must take no thread.
            return await _ours("celery.results.awaiting:aget")(self, *args, **kwargs)
        if isinstance(getattr(type(self), verb), property):
            return await _ours("api.asynchronous:call")(getattr, self, verb)
        return await _ours("api.asynchronous:call")(getattr(self, verb), *args, **kwargs)

    return method


@cache
def _ours(name: str) -> Any:
    return resolve_name(f"tasks_app.{name}")


def _let_sqlite_transactions_wait() -> None:
    """In SQLite's default mode, one that reads and then enqueues fails at once while a worker is writing."""
    if (connection := connections[DEFAULT_DB_ALIAS]).vendor == "sqlite":
        connection.settings_dict["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")
