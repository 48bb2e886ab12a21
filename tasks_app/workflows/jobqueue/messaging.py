"""`JobQueue`: a named worker that sends messages, and answers them with hooks."""

import inspect
import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from django.db import transaction

from tasks_app.api.context import current_task
from tasks_app.api.handles import TaskHandle
from tasks_app.api.waiting import checked_timeout
from tasks_app.core import codec, registry
from tasks_app.core.options import TaskOptions, checked_label, checked_queue
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.settling import pending_endings
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import InvalidInput, NotFound, Retry
from tasks_app.models import RunStatus, WorkflowRun
from tasks_app.workflows import messages
from tasks_app.workflows.jobqueue import mailbox
from tasks_app.workflows.jobqueue.documents import Documents
from tasks_app.workflows.jobqueue.tag import Tag
from tasks_app.workflows.messages import PRIORITIES, ROUTER, Message, Packet, ResultJson, TaskResult
from tasks_app.workflows.running import reporting
from tasks_app.workflows.running.router import WorkflowFailed
from tasks_app.workflows.storage import locks
from tasks_app.workflows.storage.store import Status

Hook = Callable[[Message], Any]

POLL_SECONDS = 0.1
INHERITED = ("user", "account", "session")

logger = logging.getLogger("belfry")
_hooked: dict[str, "JobQueue"] = {}


class JobQueue(Documents):
    """Its `name` is its queue, and its entry in the logs of jobs."""

    def __init__(self, name: str = "jobqueue", *, debug: bool = False) -> None:
        super().__init__(name, debug=debug)
        self.log_worker_enabled = True
        self._hooks: dict[str, Hook] = {}
        self._stopping = threading.Event()
        self._next_take_up = 0.0

    def queue(self, name: str, msg: Any, reply_queue: str | None = None, exchange: str | None = None) -> Tag:
        """Send a message, as part of the caller's transaction. Forwarding a job gives up its lock."""
        inherited = {key: self._meta[key] for key in INHERITED if key in self._meta}
        if inherited and isinstance(msg, dict) and isinstance(msg.get("meta", {}), dict):
            msg = {**msg, "meta": {**inherited, **msg.get("meta", {})}}
        codec.encode(msg, "message")
        queue = ".".join(map(checked_queue, (exchange, name) if exchange else (name,)))
        address, reply_to = messages.address_for(queue, msg), reply_queue or None
        if reply_queue and reply_queue != ROUTER:  # Such a reply is acted on at once, and passes no queue.
            reply_to = checked_queue(messages.address_for(checked_queue(reply_queue), msg))
        packet = Packet(msg, reply_to, store=self.jobqueue_db, sent_at=time.time())
        key = messages.job_id(msg)
        with transaction.atomic() if key else nullcontext():
            if key:
                self._unlock(key)
            if run := self._named(key).only("key", "revision").first():
                packet.revision = self._state.revisions.get(run.key, run.revision)
            task_id = enqueue(messages.task_to(address, packet, run.pk if run else None))
        state = self._state
        if run and state.packet.step and run.key == messages.job_id(state.packet.message):
            state.forwarded = True
            state.stopped |= ROUTER in (name, reply_queue)  # Or the router would hear of this step twice.
        return Tag(TaskHandle(task_id), self.jobqueue_db)

    def start_job(
        self, workflow: str | None = None, options: Message | None = None, priority: str | None = None
    ) -> None:
        """Ask the router to start a workflow."""
        if not workflow:
            logger.warning("No job was started, because no workflow was named.")
            return
        data = {"command": checked_label("name of a workflow", workflow), "options": options}
        meta = {"lang": "en", "user": messages.options({"data": data}).get("user_id")}
        if parent := self._meta.get("id"):
            meta["created_by"] = parent
        if str(priority) in PRIORITIES:
            meta["priority"] = priority
        self.queue(ROUTER, {"meta": meta, "data": data})

    def hooks(self, **table: Hook) -> dict[str, Hook]:
        """Replace the table from command to hook. Every Celery worker that imports this call runs them."""
        if table:
            if wrong := [command for command, hook in table.items() if not callable(hook)]:
                raise InvalidInput(f"The hook for {wrong[0]!r} is not callable.")
            # The same commands again are one file imported twice, as a script is.
            if (other := _hooked.get(self.name, self)) is not self and other._hooks.keys() != table.keys():  # noqa: SLF001
                raise InvalidInput(
                    f"Another JobQueue has the hooks of {self.name!r}. Use it, or another name."
                )
            options = TaskOptions(queue=self.name)
            registry.register(registry.TaskType(messages.type_for(self.name), self._run_on_worker, options))
            self._hooks, _hooked[self.name] = table, self
        return self._hooks

    def log_worker(self, msg: Message) -> Message:
        if messages.job_id(msg):
            messages.log_worker(msg, msg["meta"].get("worker") or self.name)
        return msg

    def dont_log_worker(self) -> None:
        self.log_worker_enabled = False

    def stop_here(self) -> None:
        """Send no reply to the current job, so that its workflow goes no further."""
        if self._meta.get("id"):
            self._state.stopped = True

    def dequeue(self, tag: Tag | None = None, timeout: float | None = None) -> Message | None:
        """Wait for a message, make it current and lock it; or, with a tag, only wait for that answer.

        Return None if no message has come after `timeout` seconds, or if `stop` was called meanwhile.
        """
        if isinstance(tag, Tag):
            return tag.wait(timeout)
        if tag is not None:
            raise InvalidInput(f"A tag is what `queue` returns, not {type(tag).__name__}.")
        timeout = checked_timeout(timeout)
        self._stopping.clear()
        return self._next_message(timeout)

    def ack(self) -> None:
        """Be done with the current message, saving nothing."""
        self._acknowledge(None)

    def start(self, callback: Hook | None = None) -> None:
        """Handle messages in this process, with the callback or else the hooks, until `stop` is called."""
        self._stopping.clear()
        if callback is not None and not callable(callback):
            logger.error("%s cannot start: the callback %r is not callable.", self.name, callback)
            self.stop()
        self._state.in_loop = True
        try:
            while (message := self._next_message(None)) is not None:
                self._process_here(message, callback)
        finally:
            self._state.in_loop = False
            self._put_down()

    def stop(self) -> None:
        """Give up what this thread holds. A loop in `start` ends after the message that it is handling."""
        self._stopping.set()
        if not self._state.in_loop:
            self._put_down()

    def _next_message(self, timeout: float | None) -> Message | None:
        if unacknowledged := self._state.delivery:
            unacknowledged.drop()
        self._state.clear()
        began = time.monotonic()
        while not self._stopping.is_set():
            if time.monotonic() >= self._next_take_up:  # There may be no worker whose upkeep does.
                self._next_take_up = time.monotonic() + pending_endings.REDELIVER_SECONDS
                db.retry_through_outages(pending_endings.redeliver)
            if delivery := db.retry_through_outages(lambda: mailbox.receive(self.name)):
                self._state.delivery = delivery
                with suppress(Retry):
                    return db.retry_through_outages(lambda: self._accept(delivery.task))
                delivery.requeue(locks.REQUEUE_DELAY)
                self._state.clear()
            elif timeout is not None and time.monotonic() - began >= timeout:
                break
            else:
                self._stopping.wait(POLL_SECONDS)
        return None

    def _accept(self, task: ClaimedTask) -> Message:
        """Make a task's message current. Raise Retry if it is a job whose lock another has."""
        self._state.packet = Packet.decode(task.data)
        message = self._state.packet.message
        if not isinstance(message, dict):
            message = {"error": f"A message must be a mapping, not {type(message).__name__}."}
        key = messages.job_id(message)
        if key and not self._lock(key, or_retry=True) and self._named(key).exists():
            raise Retry(locks.REQUEUE_DELAY)
        self.job = {"message": message}
        return message

    def _run_on_worker(self, **_: Any) -> ResultJson | None:
        self._state.clear()
        try:
            message = self._accept(task := current_task())
            with messages.retrying_with_options(task):
                return self._process(message, None)
        finally:
            self._state.clear()

    def _process_here(self, message: Message, callback: Hook | None) -> None:
        delivery = self._state.delivery
        try:
            with messages.retrying_with_options(delivery.task) if delivery else nullcontext():
                self._process(message, callback)
        except Exception as error:
            if delivery := self._state.delivery:  # The hook may have acknowledged it.
                delivery.fail(error)
            self._state.clear()

    def _process(self, message: Message, callback: Hook | None) -> ResultJson | None:
        if not isinstance(self._state.packet.message, dict):
            raise InvalidInput(message["error"])
        with messages.in_log_lines(self._meta):
            if message.get("error"):
                return self._finish_processing(message)
            command = messages.command(message)
            if command != "graph":
                self.log(f"[{command}]")
            if not (hook := callback or self._hooks.get(command) or self._hooks.get("default")):
                raise NotFound(f"{self.name} has no hook for the command {command!r}.")
            if inspect.iscoroutine(returned := hook(message)):
                returned.close()
                raise InvalidInput(f"The hook for {command!r} is async. Only a workflow's functions may be.")
            return self._finish_processing(returned)

    def _finish_processing(self, msg: Any) -> ResultJson | None:
        """Save, unlock, reply and acknowledge, all in the transaction that ends the message's task."""
        state = self._state
        step, reply_to = state.packet.step, state.packet.reply_to
        key = messages.job_id(msg)
        if not isinstance(msg, dict) or (step and not (key and key == messages.job_id(state.packet.message))):
            if step and not (state.forwarded or state.stopped or self._stored_status() in WorkflowRun.OVER):
                raise WorkflowFailed(
                    f"The hook of the step {step!r} neither returned the message nor stopped."
                )
            return self._acknowledge(None)
        if msg.get("error"):
            self.log(f"ERROR: {msg['error']}")
        if (awaited := messages.part(msg, "meta").get("wait_for")) and (state.stopped or not reply_to):
            self.log(f"waiting for {awaited}")
        status = msg.pop("status", None)
        run_id = state.locked.get(key or "")
        if step:
            if Status.FAILED in (status, self._stored_status()) or (msg.get("error") and not state.stopped):
                status = Status.FAILED  # The step stays out of the log, so that resuming repeats it.
                msg["error"] = msg.get("error") or reporting.NO_REASON
            else:
                messages.log_worker(msg, step)  # The router goes by the log, whatever this worker's habits.
        elif run_id and self._is_overtaken(run_id):
            logger.warning("The message was not saved: its workflow has moved on since it was sent.")
            run_id, reply_to = None, None if reply_to == ROUTER else reply_to
        elif run_id and self.log_worker_enabled:
            self.log_worker(msg)
        else:
            run_id = None
        message = messages.checked(msg) if run_id else msg
        return self._acknowledge(TaskResult(message, run_id, status and str(status), reply_to, state.stopped))

    def _is_overtaken(self, run_id: int) -> bool:
        """Whether saving the message would turn a workflow back to where it was when the message was sent."""
        state = self._state
        known = state.revisions.get(messages.job_id(state.packet.message) or "", state.packet.revision)
        received = self._named(messages.job_id(state.packet.message)).filter(pk=run_id)
        return known is not None and received.exclude(workflow="").exclude(revision=known).exists()

    def _stored_status(self) -> str | None:
        """The status of the job that was received, which its hook may have set."""
        received = self._named(messages.job_id(self._state.packet.message))
        return received.values_list("status", flat=True).first()

    def _acknowledge(self, result: TaskResult | None) -> ResultJson | None:
        value = result.as_json() if result else None
        if delivery := self._state.delivery:
            encoded = None if value is None else codec.encode(value, "result")
            delivery.settle(Outcome(delivery.task, RunStatus.SUCCEEDED, encoded))
        self._state.clear()
        return value

    def _put_down(self) -> None:
        for key in list(self._state.locked):
            self._unlock(key)
        if delivery := self._state.delivery:
            delivery.requeue()
        self._state.clear()
