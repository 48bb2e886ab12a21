"""Reaching the properties of groups and tasks by key."""

from typing import Any

from tasks_app.exceptions import InvalidInput, did_you_mean


class Properties:
    """Each key is the name of an attribute, so `get_long(group.START_DATE)` is `group.start_date`."""

    __slots__ = ()

    ID, NAME, START_DATE, END_DATE, AUTORUN = "id", "name", "start_date", "end_date", "autorun"
    REPEAT_TYPE, REPEAT_FREQUENCY, REPEAT_DAYS = "repeat_type", "repeat_frequency", "repeat_days"
    LAST_RUN, NEXT_RUN, LAST_STATUS = "last_run", "next_run", "last_status"
    PROGRAM, PARAMETERS, CONFIG, WORKING_DIR = "program", "parameters", "config", "working_dir"
    RUN_AS, RUN_AS_PASSWORD, COMMAND, JOB, TIMEOUT = "run_as", "run_as_password", "command", "job", "timeout"

    def get(self, key: str) -> Any:
        return getattr(self, self._known(key))

    def set(self, key: str, value: Any) -> None:
        if isinstance(getattr(type(self), self._known(key)), property):
            raise InvalidInput(f"The property {key} is read-only.")
        setattr(self, key, value)

    get_string = get_boolean = get_int = get_long = get_double = get
    set_string = set_boolean = set_int = set_long = set_double = set

    def _known(self, key: str) -> str:
        keys = [
            value for name, value in vars(Properties).items() if name.isupper() and hasattr(type(self), value)
        ]
        if key not in keys:
            raise InvalidInput(f"There is no property {key!r} here.{did_you_mean(str(key), keys)}")
        return key
