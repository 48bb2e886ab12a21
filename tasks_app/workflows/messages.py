"""Messages, and how they travel: each is the data of a task, whose result says what is to follow."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import zip_longest
from typing import Annotated, Any, NewType
from uuid import UUID

import msgspec

from tasks_app.core import codec, encryption, log_context, masking
from tasks_app.core.keeping import Keep
from tasks_app.core.options import TaskOptions, checked_label, checked_queue
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.tasks.claimed import SLOT_HEADER, ClaimedTask
from tasks_app.engine.tasks.keys import Keys
from tasks_app.engine.tasks.new_tasks import NewTask, Owner, with_encryption
from tasks_app.exceptions import InvalidInput, Retry
from tasks_app.models.workflows import WORKFLOW

# Users add keys of their own to each of these.
Message = codec.Object
Meta = codec.Object
Options = codec.Object
ResultJson = NewType("ResultJson", dict[str, object])  # A `TaskResult`, as its task returns it.

ROUTER = "workflow"
MESSAGE = "message"  # The owner kind of the tasks that carry a message with no document.
WAKE = "jobqueue.workflow.wake"  # The task type that ends the wait of a job outside any workflow.
WAKE_SUFFIX = ":wait"  # A workflow has one under its own name.
CALL_SUFFIX = ":call"  # Of the task type that stands for a whole run.
CALLER = "called_by_task"  # In `meta`: the id of that task.
ENCRYPTED = "belfry_encrypted"  # In `meta`: the document is stored encrypted, and so is each task of the run.
PRIORITIES = {"high": 1, "low": -1}
DUPLICATE_WINDOW_SECONDS = 120

_LOG_LABELS = {"job": "id", "session": "session", "user": "user", "account": "account"}


class Packet(msgspec.Struct, omit_defaults=True):
    """The arguments of a task that carries a message."""

    message: Any = {}
    reply_to: str | None = None
    step: str | None = None  # If a workflow sent it.
    store: str | None = None
    revision: int | None = None  # Of the job's document when the message was sent.
    sent_at: float = 0

    @staticmethod
    def decode(data: str) -> "Packet":
        try:
            return msgspec.json.decode(encryption.decrypt(data), type=Packet)
        except msgspec.DecodeError:
            return Packet()


class Calls(msgspec.Struct, omit_defaults=True):
    """Calls of `flow.map` that differ only in their arguments, and the keys made of those."""

    like: NewTask
    arguments: list[codec.Object]
    keys: list[Keys | None] = []

    def __iter__(self) -> Iterator[NewTask]:
        for arguments, keys in zip_longest(self.arguments, self.keys):
            yield msgspec.structs.replace(self.like, data=as_json(arguments), known_keys=keys)


class TaskResult(msgspec.Struct, omit_defaults=True):
    """What a task made of its message. It takes effect in the transaction that settles the task."""

    message: Message = {}
    save_to: int | None = None  # The run, which the task must still hold.
    status: str | None = None
    reply_to: str | None = None
    stopped: bool = False
    map: list[Calls] | None = None

    def as_json(self) -> ResultJson:
        # Not by msgspec's conversion, which would let a date in the message pass as text.
        parts = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        if self.map is not None:
            parts["map"] = codec.decode(msgspec.json.encode(self.map))
        return ResultJson(parts)


class _Meta(msgspec.Struct):
    """The keys of `meta` that Belfry computes with."""

    log: list[Any] = []
    keep: Keep | None = None
    keep_failed: Keep | None = None
    wait_batch: int | None = None
    wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=10**11)] | None = None
    wait_until: Annotated[float, msgspec.Meta(le=25 * 10**10)] | None = None


def without_map(stored_result: str) -> str:
    """For the history of a run that is done. The calls of a map have records of their own."""
    if '"map":' in stored_result and isinstance(parts := codec.decode(stored_result), dict):
        return as_json({name: value for name, value in parts.items() if name != "map"})
    return stored_result


def is_wake(task_type: str) -> bool:
    return task_type == WAKE or task_type.endswith(WAKE_SUFFIX)


def is_step(task: ClaimedTask) -> bool:
    """The run of a step is answered when the step ends, whatever status is set before then."""
    return Packet.decode(task.data).step is not None


def part(message: Any, name: str) -> codec.Object:
    """Return a part that should be a mapping, or an empty one in its place."""
    found = message.get(name) if isinstance(message, dict) else None
    return found if isinstance(found, dict) else {}


def options(message: Message) -> Options:
    """Return the message's own options, to read or change. Absent ones are added."""
    data = mapping("The message's data", message.setdefault("data", {}))
    if data.get("options") is None:
        data["options"] = {}
    return mapping("The message's options", data["options"])


def mapping(what: str, value: Any) -> codec.Object:
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a mapping, not {type(value).__name__}.")
    return value


def identity(what: str, value: Any) -> str:
    """Return a key or an event's id as text. The text of other objects may be the same for two of them."""
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidInput(f"The {what} must be text, a whole number or a UUID, not {type(value).__name__}.")
    return checked_label(what, str(value))


def job_id(message: Any) -> str | None:
    found = part(message, "meta").get("id")
    return str(found) if found else None


def is_encrypted(message: Any) -> bool:
    return ENCRYPTED in part(message, "meta")


def encrypted_like(message: Any, task: NewTask) -> NewTask:
    """For a task that carries the message, or whose result becomes part of it."""
    return with_encryption(task) if is_encrypted(message) else task


def priority(message: Any) -> str | None:
    found = str(part(message, "meta").get("priority"))
    return found if found in PRIORITIES else None


def command(message: Message) -> str:
    if found := part(message, "data").get("command"):
        return checked_label("command", found)
    raise InvalidInput("The message has no command: data.command is missing or empty.")


def checked(message: Any) -> Message:
    """Return a copy of a message that is fit to be stored."""
    copy: Message = codec.decode(codec.encode(mapping("A message", message), "message"))
    check_meta(copy)
    return copy


def check_meta(message: Message) -> None:
    try:
        msgspec.convert(mapping("The message's meta", message.setdefault("meta", {})), _Meta)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"The message's meta is not valid: {error}.") from None
    if address := message["meta"].get("reply_to"):
        type_for(checked_queue(address))  # Or the run could never end, since ending sends the answer.


def digest(*parts: Any) -> str:
    return hashlib.md5(msgspec.json.encode(parts, order="sorted"), usedforsecurity=False).hexdigest()


def id_for(message: Message, epoch_seconds: float) -> str:
    """Equal data from one user and account within one fixed window is one job."""
    meta, window = message["meta"], int(epoch_seconds // DUPLICATE_WINDOW_SECONDS)
    return digest(message.get("data"), meta.get("user"), meta.get("account"), window)


def in_log_lines(meta: Meta) -> AbstractContextManager[None]:
    labels = {"job": "id"} if ENCRYPTED in meta else _LOG_LABELS
    return log_context.labelled(lambda: {label: meta.get(key) for label, key in labels.items()})


def log_worker(message: Message, worker: str) -> None:
    if not isinstance(log := message["meta"].setdefault("log", []), list):
        raise InvalidInput("The message's meta.log must be a list.")
    if log[-1:] != [worker]:
        log.append(worker)


def result(message: Any) -> Any:
    """What the last step returned."""
    return part(message, "response").get("result")


def respond(message: Message, **entries: Any) -> None:
    message["response"] = {**part(message, "response"), **entries}


def type_for(address: str) -> str:
    """The type of the tasks that carry messages to a queue, whatever their priority."""
    name, _, suffix = address.rpartition(".")
    return checked_label("task type", f"jobqueue.{name if name and suffix in PRIORITIES else address}")


def address_for(queue: str, message: Any) -> str:
    """The queue for the message's priority."""
    return f"{queue}.{level}" if (level := priority(message)) else queue


def task_for(
    task_type: str, packet: Packet, options: TaskOptions, run_id: int | None, step: int = 0
) -> NewTask:
    if level := priority(packet.message):
        options = msgspec.structs.replace(options, priority=options.priority + PRIORITIES[level])
    owner = Owner(WORKFLOW, run_id, step) if run_id else Owner(MESSAGE, 0)
    return encrypted_like(packet.message, NewTask(task_type, as_json(packet), options, owner=owner))


def from_job(task: ClaimedTask) -> Meta:
    """What a run notes of the job that starts it. Its document is kept whole, so it gets no secret."""
    if not task.slot:
        return {}
    shown = masking.masked_value(task.params)
    params = {name: value for name, value in task.params.items() if shown.get(name) == value}
    return {SLOT_HEADER: task.headers[SLOT_HEADER], **({masking.PARAMS_HEADER: params} if params else {})}


def with_slot(task: NewTask, meta: Meta) -> NewTask:
    """If a job has started the run, let the task see that job's slot and parameters."""
    headers = {name: meta[name] for name in (SLOT_HEADER, masking.PARAMS_HEADER) if meta.get(name)}
    return msgspec.structs.replace(task, headers=headers) if headers else task


def task_to(address: str, packet: Packet, run_id: int | None, via: str | None = None) -> NewTask:
    """The task that carries a message to an address, on the queue of that name unless `via` is another."""
    task_type = type_for(address)
    options = TaskOptions(atomic=task_type == type_for(ROUTER)).replace(queue=via or address)
    return task_for(task_type, packet, options, run_id)


@contextmanager
def retrying_with_options(task: ClaimedTask) -> Iterator[None]:
    """The `data` of a step's or a hook's Retry are the options for its next attempt."""
    try:
        yield
    except Retry as retry:
        if retry.data is not None:
            if not isinstance(retry.data, Mapping):
                raise InvalidInput("The data of a Retry must be a mapping of options.") from None
            packet = codec.decode(task.clear_data)
            packet["message"]["data"]["options"] = dict(retry.data)
            retry.data = packet
        raise


def with_error(message: Any, error: str) -> Message:
    return {**message, "error": error} if isinstance(message, dict) else {"error": error}
