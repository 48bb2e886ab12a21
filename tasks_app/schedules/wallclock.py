"""Turn patterns of wall-clock times into instants, across clock changes.

A *wall* time is a naive datetime. An *instant* is a datetime in UTC, because Python compares and
subtracts two times of one zone by their wall clocks, which goes wrong in a repeated hour.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Protocol

TICK = timedelta.resolution
# No zone has changed its clock and changed it back within this time.
PROBE = timedelta(days=3)
# The rarest date, 29 February on a given weekday, comes round within 40 years.
HORIZON = timedelta(days=41 * 366)


class Series(Protocol):
    """Points in time, all of them wall times or all of them instants."""

    def after(self, point: datetime, /) -> datetime | None:
        """The first one strictly after the point."""

    def until(self, point: datetime, /) -> datetime | None:
        """The last one at or before the point."""

    def count(self, start: datetime, stop: datetime, /) -> int:
        """How many lie after start and not after stop."""


def wall_time(instant: datetime, zone: tzinfo) -> datetime:
    return instant.astimezone(zone).replace(tzinfo=None)


def first_instant(wall: datetime, zone: tzinfo) -> datetime:
    """When the clock first shows this time or, if it skips it, has just jumped over it."""
    early, late = _readings(wall, zone)
    return early if early <= late else next(_clock_changes(late, early, zone))


def _readings(wall: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
    """The wall time read with the offsets from before and after a clock change, if it lies in one."""
    return (
        wall.replace(tzinfo=zone, fold=0).astimezone(UTC),
        wall.replace(tzinfo=zone, fold=1).astimezone(UTC),
    )


def _offset(instant: datetime, zone: tzinfo) -> timedelta:
    return instant.astimezone(zone).utcoffset() or timedelta()


def _clock_changes(start: datetime, stop: datetime, zone: tzinfo) -> Iterator[datetime]:
    """The instants after start and not after stop at which a new offset takes effect.

    zoneinfo does not publish them, so they are found by probing and bisection.
    """
    offset = _offset(start, zone)
    while start < stop:
        probe = start + min(PROBE, stop - start)
        if _offset(probe, zone) != offset:
            while probe - start > TICK:
                middle = start + (probe - start) // 2
                start, probe = (middle, probe) if _offset(middle, zone) == offset else (start, middle)
            yield probe
            offset = _offset(probe, zone)
        start = probe


@dataclass(slots=True)
class FixedTimes:
    """Each wall time fires once: right after the jump if it is skipped, the first time if it repeats."""

    walls: Series
    zone: tzinfo

    def after(self, instant: datetime) -> datetime | None:
        wall = self.walls.after(self._furthest_wall(instant))
        return wall and first_instant(wall, self.zone)

    def until(self, instant: datetime) -> datetime | None:
        wall = self.walls.until(self._furthest_wall(instant))
        return wall and first_instant(wall, self.zone)

    def count(self, start: datetime, stop: datetime) -> int:
        total = self.walls.count(self._furthest_wall(start), self._furthest_wall(stop))
        for change in _clock_changes(start, stop, self.zone):
            # All the times that a jump passes over land on one instant, which counts once.
            jumped = self.walls.count(self._furthest_wall(change - TICK), self._furthest_wall(change))
            total -= max(jumped - 1, 0)
        return total

    def _furthest_wall(self, instant: datetime) -> datetime:
        """The latest time that the clock has shown so far. It stands still during a repeated hour."""
        wall = wall_time(instant, self.zone)
        if not wall.fold:
            return wall
        change = next(_clock_changes(*_readings(wall, self.zone), self.zone))
        return wall_time(change - TICK, self.zone)


@dataclass(slots=True)
class RealTimes:
    """Fires whenever the clock shows a wall time: never if it is skipped, twice if it repeats.

    Only a clock change near one end of a wait can show or hide a wall time, so a search leaps the middle.
    """

    walls: Series
    zone: tzinfo

    def after(self, instant: datetime) -> datetime | None:
        origin = instant
        while instant - origin < HORIZON:
            offset = _offset(instant + TICK, self.zone)
            if (wall := self.walls.after(_shift(instant, offset))) is None:
                break
            slot = (wall - offset).replace(tzinfo=UTC)
            near = min(slot, instant + PROBE)
            if change := next(_clock_changes(instant + TICK, near, self.zone), None):
                instant = change - TICK
            elif near == slot:
                return slot
            else:
                instant = max(near, slot - PROBE)
        return None

    def until(self, instant: datetime) -> datetime | None:
        origin = instant
        while origin - instant < HORIZON:
            offset = _offset(instant, self.zone)
            if (wall := self.walls.until(_shift(instant, offset))) is None:
                break
            slot = (wall - offset).replace(tzinfo=UTC)
            near = max(slot, instant - PROBE)
            if change := max(_clock_changes(near, instant, self.zone), default=None):
                instant = change - TICK
            elif near == slot:
                return slot
            else:
                instant = min(near, slot + PROBE)
        return None

    def count(self, start: datetime, stop: datetime) -> int:
        total = 0
        for last in [*(change - TICK for change in _clock_changes(start, stop, self.zone)), stop]:
            offset = _offset(last, self.zone)
            total += self.walls.count(_shift(start, offset), _shift(last, offset))
            start = last
        return total


def _shift(instant: datetime, offset: timedelta) -> datetime:
    return (instant + offset).replace(tzinfo=None)
