"""Belfry's settings. Each is declared once, with its type, and may also be given as text."""

import socket
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar, get_origin

import msgspec
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from tasks_app.core import typed_json
from tasks_app.exceptions import BelfryError, InvalidInput

T = TypeVar("T")
Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**9)]
Months = Annotated[int, msgspec.Meta(ge=1, le=1200)]
Positive = Annotated[int, msgspec.Meta(gt=0)]

declared: dict[str, "Setting[Any]"] = {}


class InvalidSetting(BelfryError, ImproperlyConfigured):
    """A setting has a value that Belfry cannot use."""


class Hidden:
    """Takes the place of a secret setting, which Django's error reports and Flower would show."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "********"


class Setting(Generic[T]):
    """A Django setting. As text, a list is comma-separated and a dict is JSON."""

    def __init__(self, name: str, kind: Any, default: T, *, is_secret: bool = False) -> None:
        self.name = name
        self.is_secret = is_secret
        self.kind = kind
        self.default = default
        declared[name] = self

    @cached_property
    def value(self) -> T:
        raw = getattr(settings, self.name, None)
        raw = raw.value if isinstance(raw, Hidden) else raw
        if raw is None or raw == "":
            return self.default
        try:
            value: T = msgspec.convert(self._from_text(raw), self.kind, strict=False)
        except (msgspec.MsgspecError, InvalidInput) as error:
            shown = Hidden(raw) if self.is_secret else raw
            cause = str(error).removesuffix(".")
            raise InvalidSetting(f"The setting {self.name} cannot be {shown!r}: {cause}.") from None
        return value

    def _from_text(self, raw: Any) -> Any:
        if not isinstance(raw, str):
            return raw
        is_a_flag = raw.strip().lower() in ("true", "false", "1", "0")
        if get_origin(self.kind) is list or (self.kind == bool | list[str] and not is_a_flag):
            return [item.strip() for item in raw.split(",") if item.strip()]
        if get_origin(self.kind) is dict or isinstance(self.default, msgspec.Struct):
            return typed_json.decode(raw)
        return raw.strip()


def hide_secrets() -> None:
    for name, setting in declared.items():
        raw = getattr(settings, name, None)
        if setting.is_secret and raw and not isinstance(raw, Hidden):
            setattr(settings, name, Hidden(raw))


@receiver(setting_changed)
def _forget(setting: str, **_: Any) -> None:
    if setting in declared:
        vars(declared[setting]).pop("value", None)


IMPORTS: Setting[list[str]] = Setting("SCHEDULER_IMPORTS", list[str], [])
DURABLE_CELERY: Setting[bool | list[str] | None] = Setting("SCHEDULER_DURABLE_CELERY", bool | list[str], None)
NODE_ID = Setting("SCHEDULER_NODE_ID", Annotated[int, msgspec.Meta(ge=1, le=999)], 1)
LOCK_TIMEOUT = Setting("SCHEDULER_LOCK_TIMEOUT", Annotated[float, msgspec.Meta(ge=1, le=86400)], 30.0)
STOP_GRACE = Setting("SCHEDULER_STOP_GRACE", Seconds, 5.0)
MAX_SCHEDULE_DELAY = Setting("SCHEDULER_HEALTH_MAX_SCHEDULE_DELAY", Seconds, 60.0)
MAX_QUEUE_WAIT = Setting("SCHEDULER_HEALTH_MAX_QUEUE_WAIT", Seconds, 300.0)
UNKNOWN_TYPE_GRACE = Setting("SCHEDULER_UNKNOWN_TYPE_GRACE", Seconds, 600.0)
MAX_PAYLOAD_BYTES = Setting("SCHEDULER_MAX_PAYLOAD_BYTES", Positive, 1024 * 1024)
MAX_PAYLOAD_DEPTH = Setting("SCHEDULER_MAX_PAYLOAD_DEPTH", Annotated[int, msgspec.Meta(ge=1, le=300)], 100)
OUTPUT_EDGE_BYTES = Setting("SCHEDULER_OUTPUT_EDGE_BYTES", Positive, 128 * 1024)
KEEP_LOGS = Setting("CN_KEEPLOGS", Months, 12)
BASE_URL = Setting("SCHEDULER_BASE_URL", str, "")
FLOWER_URL = Setting("SCHEDULER_FLOWER_URL", str, "")
HOST_NAME = Setting("SCHEDULER_HOST_NAME", Annotated[str, msgspec.Meta(max_length=255)], "")
# A secret setting is declared here, so that it is hidden at start, whatever else the process loads.
ALERT_URLS: Setting[str | list[str]] = Setting("SCHEDULER_ALERT_URLS", str | list[str], [], is_secret=True)
ENCRYPTION_KEYS: Setting[list[str]] = Setting("SCHEDULER_ENCRYPTION_KEYS", list[str], [], is_secret=True)

_HOST_AT_START = socket.gethostname()


def host_name() -> str:
    """This machine's name, the same for as long as the process lasts. A laptop's changes with its network."""
    return HOST_NAME.value or _HOST_AT_START
