"""The numbers by which limits know a call. They are made once, from its arguments, when it is enqueued."""

from functools import lru_cache
from typing import NamedTuple

import msgspec

from tasks_app.core import codec, encryption, registry
from tasks_app.core.conversions import canonical
from tasks_app.core.limits import key_value
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database.db import digest


class Keys(NamedTuple):
    """A task's columns of these names."""

    keys: str | None  # A JSON list: one for each of `limits`, then the next two if it has them.
    order_key: int | None
    unique_key: int | None
    fair_key: int | None


NO_KEYS = Keys(None, None, None, None)
decode = msgspec.json.Decoder(list[int]).decode


def encode(keys: list[int]) -> str:
    return msgspec.json.encode(keys).decode()


@lru_cache(maxsize=4096)
def running_key(task_type: str, name: str | None) -> int:
    """The key of `max_running`, which alone looks at a call's name."""
    return digest("running", task_type, name)


def of_call(task_type: str, data: str, options: TaskOptions) -> Keys:
    if not options.has_keys:
        return NO_KEYS
    known, arguments = (
        registry.lookup(task_type),
        codec.decode(encryption.decrypt(data) if options.encrypt else data),
    )
    return of_arguments(task_type, known.key_arguments(arguments) if known else arguments, options)


def of_arguments(task_type: str, arguments: codec.Object, options: TaskOptions) -> Keys:
    keys = [
        digest(name, key_value(key, arguments) if key else None) for name, key in named(task_type, options)
    ]
    order_key = unique_key = fair_key = None
    if options.ordered:
        keys.append(order_key := digest("order", task_type, _value(options.ordered, {}, arguments)))
    if options.unique:
        # With the order's key in it, a run takes no call out of another key's line.
        # Calls that are absorbed share arguments and a result, so all or none of them must be encrypted.
        kind = "unique, encrypted" if options.encrypt else "unique"
        keys.append(
            unique_key := digest(kind, task_type, order_key, _value(options.unique, arguments, arguments))
        )
    if options.fair:
        fair_key = digest("fair", options.queue, options.priority, key_value(options.fair, arguments))
    return Keys(encode(keys) if keys else None, order_key, unique_key, fair_key)


def _value(key: str | bool, if_true: codec.Object, arguments: codec.Object) -> str | bytes:
    return key_value(key, arguments) if isinstance(key, str) else canonical(if_true)


@lru_cache(maxsize=1024)
def named(task_type: str, options: TaskOptions) -> list[tuple[str, str | None]]:
    """The name and the key of each of the `limits`."""
    return [(limit.name(task_type), limit.key) for limit in options.limits]
