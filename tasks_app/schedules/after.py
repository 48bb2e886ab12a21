"""The schedule of a job that follows others."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, tzinfo

from tasks_app.core.options import checked_label
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.base import StoredSchedule, as_instant
from tasks_app.schedules.errors import InvalidSchedule, one_of, shown
from tasks_app.schedules.timed import Bounded

ENDINGS = {"success": "succeeds", "failure": "fails", "either": "succeeds or fails"}
ANY, ALL = "any", "all"
MOST_JOBS = 100


@dataclass(frozen=True, init=False)
class After(Bounded):
    """Has no slots of its own: it runs, for the same slot, whenever a run of one of the named jobs ends.

    With `wait_for="all"` it runs once for a slot, when each of them has ended for that slot.
    """

    kind = "after"
    jobs: tuple[str, ...]
    on: str = "success"
    wait_for: str = ANY
    start: datetime | None = None
    end: datetime | None = None
    tz: str | None = None

    def __init__(
        self,
        jobs: str | Iterable[str],
        *more: str,
        on: str = "success",
        wait_for: str = ANY,
        start: datetime | None = None,
        end: datetime | None = None,
        tz: str | tzinfo | None = None,
    ) -> None:
        names = [*(jobs if isinstance(jobs, list | tuple | set) else [jobs]), *more]
        if not 0 < len(names) <= MOST_JOBS:
            raise InvalidSchedule(f"After needs the names of 1 to {MOST_JOBS} jobs.")
        if not isinstance(on, str) or on.strip().lower() not in ENDINGS:
            raise InvalidSchedule(f"'on' cannot be {shown(on)}. {one_of(on, ENDINGS)}")
        if not isinstance(wait_for, str) or wait_for.strip().lower() not in (ANY, ALL):
            raise InvalidSchedule(f"'wait_for' cannot be {shown(wait_for)}. {one_of(wait_for, (ANY, ALL))}")
        if slip := next((name for name in more if isinstance(name, str) and name in ENDINGS), None):
            raise InvalidSchedule(f"Write on={slip!r}. If a job has that name, give the names as a list.")
        try:
            checked = {checked_label("name of a job", name).strip() for name in names}
        except InvalidInput as error:
            raise InvalidSchedule(str(error)) from None
        self._set(jobs=tuple(sorted(checked)), on=on.strip().lower(), wait_for=wait_for.strip().lower())
        self._set_zone_and_bounds(tz, start, end)

    @property
    def waits_for_all(self) -> bool:
        return self.wait_for == ALL

    def accepts(self, *, succeeded: bool) -> bool:
        """Whether a run that succeeds, or one that fails, ends as it asks."""
        return self.on in ("either", "success" if succeeded else "failure")

    def is_in_force(self, moment: datetime) -> bool:
        """Whether it heeds a run that ends at that moment."""
        first, last = self._bounds(self._zone(moment))
        return first <= as_instant(moment) <= last

    def to_json(self) -> StoredSchedule:
        """The default is left out, so that such a schedule equals what earlier releases stored for it."""
        stored = super().to_json()
        if not self.waits_for_all:
            del stored["wait_for"]
        return stored

    def describe(self) -> str:
        return super().describe() if self.start or self.end else self._words()

    def _words(self) -> str:
        if not self.waits_for_all:
            return f"After {' or '.join(self.jobs)} {ENDINGS[self.on]}"
        *others, last = self.jobs
        names = f"each of {', '.join(others)} and {last}" if others else last
        return f"After {names} {ENDINGS[self.on]}, once for each slot"
