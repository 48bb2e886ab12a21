"""Times and zones as people type them. Only InvalidInput comes out, whatever the text."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from tasks_app.core.notation import LONGEST_TEXT, plain_words
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.errors import shown
from tasks_app.schedules.wallclock import first_instant

_MONTHS = [
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
]
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>[0-9]{4})"
_DATES = [
    re.compile(rf"{form}(?:$|t|,? (?:at )?)")
    for form in (
        rf"{_YEAR}[-/.](?P<month>[0-9]{{1,2}})[-/.]{_DAY}",
        rf"{_YEAR}(?P<month>[0-9]{{2}})(?P<day>[0-9]{{2}})",
        rf"{_DAY}[ -](?P<month>[a-z]{{3,}})\.?,?[ -]{_YEAR}",
        rf"(?P<month>[a-z]{{3,}})\.? {_DAY},? {_YEAR}",
        rf"(?P<one>[0-9]{{1,2}})[-/.](?P<other>[0-9]{{1,2}})[-/.]{_YEAR}",
        r"(?P<relative>today|tomorrow)",
    )
]
_CLOCK = re.compile(
    r"(?P<hour>[0-9]{1,2})(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]+))?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?)?"
)


def parse_zone(name: object) -> ZoneInfo:
    """Find an IANA zone by its name, in any case."""
    zones = _zones()
    key = name.strip().lower() if isinstance(name, str) else ""
    if key in zones:
        return ZoneInfo(zones[key])
    guess = key[:LONGEST_TEXT].replace(" ", "_")
    spellings = {known.rpartition("/")[2]: zone for known, zone in zones.items()} | zones
    # Etc/GMT+2 lies two hours behind UTC, so it must never be suggested for "UTC+2".
    nearest = [] if re.search(r"[+-][0-9]", guess) else get_close_matches(guess, spellings, n=1, cutoff=0.75)
    advice = (
        f"Did you mean {spellings[nearest[0]]!r}?" if nearest else "Use a name like Europe/Berlin or UTC."
    )
    raise InvalidInput(f"Unknown time zone {shown(name)}. {advice}")


def parse_time(text: str, *, now: datetime, tz: str | tzinfo, past: bool = False) -> datetime:
    """Read a date, a time of day or both, in `tz` unless the text has an offset.

    A date alone means its first instant, and a time of day alone the next such time after `now`,
    or with `past` the last one up to `now`.
    """
    words = plain_words(text, "time")
    zone = parse_zone(tz) if isinstance(tz, str) else tz
    if words == "now":
        return now
    dated = next(filter(None, (form.match(words) for form in _DATES)), None)
    rest = words[dated.end() :] if dated else words
    try:
        if dated and not rest:
            midnight = datetime.combine(_date(dated, now.astimezone(zone).date()), time())
            return first_instant(midnight, zone).astimezone(zone)
        if (clock := _clock(rest)) is None:
            raise InvalidInput(
                f"{shown(text)} is not a time. Write it like 2027-03-01 09:00, 2027-03-01T09:00Z or 09:00."
            )
        zone = clock.tzinfo or zone
        today = now.astimezone(zone).date()
        moment = datetime.combine(_date(dated, today) if dated else today, clock, zone)
        instants = moment.astimezone(UTC), moment.replace(fold=1).astimezone(UTC)
        if not dated and past and min(instants) > now:
            moment -= timedelta(days=1)
        elif not dated and not past and max(instants) <= now:
            moment += timedelta(days=1)
        return _unambiguous(moment)
    except InvalidInput:
        raise
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"{shown(text)} is not a valid time: {error}.") from None


def parse_time_of_day(text: str) -> time:
    """Read a time of day that has neither a date nor an offset."""
    words = plain_words(text, "time")
    try:
        clock = _clock(words)
    except ValueError as error:
        raise InvalidInput(f"{shown(text)} is not a valid time: {error}.") from None
    if clock is None or clock.tzinfo:
        raise InvalidInput(f"{shown(text)} is not a time of day. Write it like 09:00 or 9am.")
    return clock


def parse_date(text: str, today: date | None = None) -> date | None:
    """Return the date, if the text is one and no more. Words such as "tomorrow" need `today`."""
    words = plain_words(text, "date")
    dated = next(filter(None, (form.fullmatch(words) for form in _DATES)), None)
    if dated is None or (today is None and "relative" in dated.groupdict()):
        return None
    try:
        return _date(dated, today or date.min)
    except InvalidInput:
        raise
    except ValueError as error:
        raise InvalidInput(f"{shown(text)} is not a valid date: {error}.") from None


@cache
def _zones() -> dict[str, str]:
    # "localtime" is whatever the machine uses, so it would mean something else on each host.
    return {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}


def _date(match: re.Match[str], today: date) -> date:
    parts = match.groupdict()
    if "relative" in parts:
        return today + timedelta(days=parts["relative"] == "tomorrow")
    year = int(parts["year"])
    if "month" in parts:
        return date(year, _month(parts["month"]), int(parts["day"]))
    low, high = sorted((int(parts["one"]), int(parts["other"])))
    if 0 < low < high <= 12:
        raise InvalidInput(
            f"The date {shown(match.string[: match.end('year')])} is ambiguous. "
            f"Write {date(year, low, high)} or {date(year, high, low)} (year, month, day)."
        )
    return date(year, low, high)


def _month(word: str) -> int:
    if word.isdigit():
        return int(word)
    for number, name in enumerate(_MONTHS, start=1):
        if name.startswith(word):
            return number
    raise ValueError(f"no month is called {word!r}")


def _clock(words: str) -> time | None:
    words = {"noon": "12:00", "midnight": "00:00"}.get(words, words)
    words = re.sub(r"^([0-9]{2})([0-9]{2})([0-9]{2})(?![0-9])", r"\1:\2:\3", words)
    match = _CLOCK.fullmatch(words)
    if not match or not (match["minute"] or match["half"]):
        return None
    hour = int(match["hour"])
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour = hour % 12 + (12 if match["half"] == "p" else 0)
    zone = UTC if match["utc"] else None
    if match["sign"]:
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
        if offset >= timedelta(days=1):
            raise ValueError("the offset must be under 24 hours")
        zone = timezone(-offset if match["sign"] == "-" else offset)
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, int(match["minute"] or 0), int(match["second"] or 0), microsecond, zone)


def _unambiguous(moment: datetime) -> datetime:
    other, zone = moment.replace(fold=1), moment.tzinfo or UTC
    wall = moment.replace(tzinfo=None)
    if moment.astimezone(UTC) < other.astimezone(UTC):
        raise InvalidInput(
            f"{wall} happens twice in {zone}, as the clocks go back. "
            f"Write {moment.isoformat()} for the first or {other.isoformat()} for the second."
        )
    if moment.astimezone(UTC) > other.astimezone(UTC):
        raise InvalidInput(
            f"{wall} does not exist in {zone}, as the clocks go forward. "
            f"The next time that does is {first_instant(wall, zone).astimezone(zone).isoformat()}."
        )
    return moment
