"""A task that has yet to be stored, and whom it works for."""

from typing import NamedTuple, Protocol

import msgspec

from tasks_app.core import codec, encryption
from tasks_app.core.notation import parse_id
from tasks_app.core.options import Moment, TaskOptions
from tasks_app.engine.tasks import keys
from tasks_app.exceptions import InvalidInput
from tasks_app.models.tasks import BATCH


class Owner(NamedTuple):
    """Whom a task works for, such as a step of a job's run. See `owners`."""

    kind: str
    id: int
    step: int | None = 0  # None for a task that stands alone, and so may be retried alone.


class NewTask(msgspec.Struct, frozen=True):
    """A task whose parts have been checked. `data` is a JSON object, from `TaskType.encode`.

    It holds only what JSON can, since a start mark may have to store it.
    """

    type: str
    data: str = "{}"
    options: TaskOptions = TaskOptions()
    name: str | None = None
    run_after: Moment | None = None
    owner: Owner | None = None
    headers: codec.Object = {}
    external_id: str | None = None
    known_keys: keys.Keys | None = None
    has_met_middleware: bool = False  # Where it was made, which is far from where it is stored.

    def keys_for(self, data: str) -> keys.Keys:
        return self.known_keys or keys.of_call(self.type, data, self.options)

    def stored(self, data: str) -> str:
        """Return arguments as the column `data` holds them."""
        return encryption.encrypt_once(data) if self.options.encrypt else data


class _Batch(Protocol):
    @property
    def owner(self) -> Owner: ...


BatchReference = _Batch | int


def batch_owner(batch: object) -> Owner:
    """The owner for a member of a `Batch`, which may be given by its id."""
    if isinstance(owner := getattr(batch, "owner", None), Owner):
        return owner
    if (batch_id := parse_id(str(batch))) is None:
        raise InvalidInput(f"Expected a Batch or its id, not {batch!r}.")
    return Owner(BATCH, batch_id, None)


def with_encryption(task: NewTask) -> NewTask:
    """Give the task the option `encrypt`. Its arguments are encrypted when it is stored."""
    return msgspec.structs.replace(task, options=msgspec.structs.replace(task.options, encrypt=True))


def encrypted_now(task: NewTask) -> NewTask:
    """For a task that is stored later. A start mark may hold it until then, and no caller hears of errors."""
    if not task.options.encrypt:
        return task
    return msgspec.structs.replace(with_keys(task), data=task.stored(task.data))


def with_keys(task: NewTask) -> NewTask:
    """Make the task's keys now, for one that is stored later, where a key that fails could tell nobody."""
    if not task.options.has_keys:
        return task
    return msgspec.structs.replace(task, known_keys=task.keys_for(task.data))
