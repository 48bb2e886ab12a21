"""Which slots several schedules have in common."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from heapq import merge
from itertools import groupby
from typing import Self

from tasks_app.schedules.base import Schedule
from tasks_app.schedules.errors import InvalidSchedule
from tasks_app.schedules.wallclock import TICK

MOST_GROUPS = 100
# How many slots one search looks at. For two daily schedules, that covers four years.
MOST_LOOKS = 6000

Group = frozenset[Schedule]


@dataclass(frozen=True)
class SharedSlots:
    """The slots of a job that may follow others: those that all schedules of any one group have."""

    groups: frozenset[Group]

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        return cls(frozenset([frozenset([schedule])]))

    @classmethod
    def of_any(cls, parts: Iterable[Self]) -> Self:
        return cls(frozenset(group for part in parts for group in part.groups))

    @classmethod
    def of_all(cls, parts: Iterable[Self]) -> Self:
        groups: set[Group] = {frozenset()}
        for part in set(parts):
            groups = {group | other for group in groups for other in part.groups}
            if len(groups) > MOST_GROUPS:
                raise InvalidSchedule(f"Their schedules combine in more than {MOST_GROUPS} ways.")
        return cls(frozenset(groups))

    @property
    def schedules(self) -> set[Schedule]:
        return {schedule for group in self.groups for schedule in group}

    def __contains__(self, moment: datetime) -> bool:
        return any(all(each.previous(moment) == moment for each in group) for group in self.groups)

    def are_any(self, now: datetime) -> bool:
        """Whether there is one to come. Past ones count once a schedule has ended, for a backfill."""
        return any(len(group) == 1 or self._meet(group, now) for group in self.groups)

    def back_from(self, last: datetime, first: datetime) -> Iterator[datetime]:
        """Those from the last to the first, both included, as far as one search gets."""
        found = merge(*(self._backwards(group, last, first) for group in self.groups), reverse=True)
        return (slot for slot, _ in groupby(found))

    def _meet(self, group: Group, now: datetime) -> bool:
        moment = now
        for _ in self._rounds(group):
            coming = [slot for each in group if (slot := each.next_after(moment))]
            if len(coming) < len(group):
                return any(self._backwards(group, now))
            if min(coming) == max(coming):
                return True
            moment = max(coming) - TICK  # No slot before the latest of these can be shared.
        return False

    def _backwards(self, group: Group, moment: datetime, first: datetime | None = None) -> Iterator[datetime]:
        for _ in self._rounds(group):
            past = [slot for each in group if (slot := each.previous(moment))]
            if len(past) < len(group) or (first and min(past) < first):
                return
            if (moment := min(past)) == max(past):
                yield moment
                moment -= TICK

    def _rounds(self, group: Group) -> range:
        return range(max(MOST_LOOKS // (len(self.groups) * len(group)), 20))
