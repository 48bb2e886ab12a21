"""The schedule of a job that follows others."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, tzinfo

from tasks_app.core.options import checked_label
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.base import as_instant
from tasks_app.schedules.errors import InvalidSchedule, one_of, shown
from tasks_app.schedules.timed import Bounded

ENDINGS = {"success": "succeeds", "failure": "fails", "either": "succeeds or fails"}
MOST_JOBS = 100


@dataclass(frozen=True, init=False)
class After(Bounded):
    """Has no slots of its own: it runs, for the same slot, whenever a run of one of the named jobs ends."""

    kind = "after"
    jobs: tuple[str, ...]
    on: str = "success"
    start: datetime | None = None
    end: datetime | None = None
    tz: str | None = None

    def __init__(
        self,
        jobs: str | Iterable[str],
        *more: str,
        on: str = "success",
        start: datetime | None = None,
        end: datetime | None = None,
        tz: str | tzinfo | None = None,
    ) -> None:
        names = [*(jobs if isinstance(jobs, list | tuple | set) else [jobs]), *more]
        if not 0 < len(names) <= MOST_JOBS:
            raise InvalidSchedule(f"After needs the names of 1 to {MOST_JOBS} jobs.")
        if not isinstance(on, str) or on.strip().lower() not in ENDINGS:
            raise InvalidSchedule(f"'on' cannot be {shown(on)}. {one_of(on, ENDINGS)}")
        if slip := next((name for name in more if isinstance(name, str) and name in ENDINGS), None):
            raise InvalidSchedule(f"Write on={slip!r}. If a job has that name, give the names as a list.")
        try:
            checked = {checked_label("name of a job", name).strip() for name in names}
        except InvalidInput as error:
            raise InvalidSchedule(str(error)) from None
        self._set(jobs=tuple(sorted(checked)), on=on.strip().lower())
        self._set_zone_and_bounds(tz, start, end)

    def follows(self, succeeded: bool, moment: datetime) -> bool:
        """Whether it runs after a run that ends so at that moment."""
        first, last = self._bounds(self._zone(moment))
        return self.on in ("either", "success" if succeeded else "failure") and (
            first <= as_instant(moment) <= last
        )

    def describe(self) -> str:
        return super().describe() if self.start or self.end else self._words()

    def _words(self) -> str:
        return f"After {' or '.join(self.jobs)} {ENDINGS[self.on]}"
