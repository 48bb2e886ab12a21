"""Reading arguments as the original takes them, where a number may come as text and 0 means none."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from django.utils import timezone

from tasks_app.core import codec, registry
from tasks_app.core.options import TaskOptions, checked_label, checked_moment
from tasks_app.engine.database import db
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.errors import shown
from tasks_app.schedules.parsing import parse_time
from tasks_app.schedules.wallclock import first_instant

# Epoch seconds, text such as "2027-03-01 09:00:00", or a datetime. With no zone, it is in the configured one.
Moment = datetime | str | float

_SHOWN_FORM = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


def identifier(what: str, value: object) -> int:
    """Any whole number, such as the -1 of a full limit. One out of range becomes 0, which no row has."""
    if (number := whole(value)) is None:
        raise InvalidInput(f"{what} must be a whole number, not {shown(value)}.")
    return number if 0 < number < 2**63 else 0


def positive(what: str, value: object, highest: int) -> int:
    number = whole(value)
    if not isinstance(number, int) or not 0 < number <= highest:
        raise InvalidInput(f"{what} must be a whole number from 1 to {highest}, not {shown(value)}.")
    return number


def whole(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,100}", value.strip()):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def seconds(what: str, value: object) -> float:
    if isinstance(value, int | float | str):
        with suppress(ValueError, OverflowError):
            if 0 <= (number := float(value)) < math.inf:
                return number
    raise InvalidInput(f"{what} must be a number of seconds, not {shown(value)}.")


def lock_key(node_id: object, pid: object) -> int:
    return task_locks.lock_key(positive("node_id", node_id, 999), positive("pid", pid, 99_999_999))


def of_type(type: str | None) -> dict[str, str]:
    """The filter of a list."""
    return {"type": checked_label("type", type)} if type else {}


def new_task(
    type: str,
    data: Mapping[str, Any],
    name: str | None,
    attempts: object,
    limit: object,
    more: Mapping[str, Any] = {},
) -> NewTask:
    """Any type will do, since a worker may know it. One that is known here lends its checks and options."""
    known = registry.lookup(checked_label("type", type))
    if not isinstance(data, Mapping):
        raise InvalidInput(f"The data must be a mapping, which may be empty, not {shown(data)}.")
    count = 1 if attempts is None or whole(attempts) == 0 else positive("attempts", attempts, 10**9)
    encoded = known.encode(data) if known else codec.encode(dict(data))
    chosen: dict[str, Any] = {**more, "attempts": count}
    if (instances := whole(limit) or 0) > 0:
        chosen["maximum_parallel_instances"] = instances
    usual = known.options if known else TaskOptions()
    options = usual.replace(**(known.route(encoded, chosen) if known else chosen))
    if known:
        known.check_keys(options)
    else:
        options.check_keys(None, type)
    return NewTask(type, encoded, options, None if name in (None, "") else checked_label("name", name))


def moment(what: str, value: Moment) -> datetime:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{9,11}", value.strip()):
        value = int(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 10**11:
        return datetime.fromtimestamp(value, UTC)
    if isinstance(value, datetime) and timezone.is_naive(value):
        value = value.isoformat()
    if isinstance(value, str):
        value = parse_time(value, now=db.now(), tz=timezone.get_default_timezone())
    if not isinstance(value, datetime):
        raise InvalidInput(f"{what} must be a datetime, a time as text or epoch seconds, not {shown(value)}.")
    checked_moment(what, value)
    return value.astimezone(UTC)


def event(what: str, value: Moment) -> datetime:
    """Like `moment`, but a time as this package writes it is never ambiguous: a repeated hour counts once."""
    if isinstance(value, str) and _SHOWN_FORM.fullmatch(value):
        with suppress(ValueError, OverflowError):
            value = first_instant(datetime.fromisoformat(value), timezone.get_default_timezone())
    return moment(what, value)
