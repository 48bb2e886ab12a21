"""Which days are holidays, and which are working days. Public holidays come from the `holidays` package."""

import re
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.schedules.errors import InvalidSchedule, MissingExtra, shown
from tasks_app.schedules.parsing import parse_date

if TYPE_CHECKING:
    from holidays import HolidayBase

WEEKENDS = "weekends"
MOST_HOLIDAYS = 1000
DAY = timedelta(days=1)
SATURDAY = 5
KNOWN_YEARS = range(2021, 2026)  # Every supported version of the package has these whole.
MOST_ABOLISHED = 3  # Governments do drop or rename a few holidays.

Holidays = str | date | Iterable[str | date] | None


def checked_holidays(given: object) -> tuple[str, ...]:
    """Return the calendars by their codes, and then the dates in ISO form."""
    if given is None:
        return ()
    if isinstance(given, str):
        given = [word for word in re.split(r"[,;\n]", given) if word.strip()]
    entries = [given] if isinstance(given, date) else given
    if not isinstance(entries, list | tuple | set | frozenset):
        raise InvalidSchedule(f"The holidays are like 'US' or ['DE-BY', '2027-12-24'], not {shown(given)}.")
    if len(entries) > MOST_HOLIDAYS:
        raise InvalidSchedule(f"A schedule has at most {MOST_HOLIDAYS:,} calendars and dates as holidays.")
    return tuple(sorted(set(map(_entry, entries)), key=lambda entry: (_is_date(entry), entry)))


def in_words(holidays: tuple[str, ...]) -> str:
    dates = [entry for entry in holidays if _is_date(entry)]
    parts = [entry if entry == WEEKENDS else f"{entry} holidays" for entry in holidays if entry not in dates]
    parts += dates if len(dates) <= 3 else [f"{len(dates):,} chosen dates"]
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


@lru_cache(maxsize=1 << 16)
def is_holiday(holidays: tuple[str, ...], day: date) -> bool:
    if day.isoformat() in holidays or (WEEKENDS in holidays and _is_weekend(holidays, day)):
        return True
    return any(day in calendar for calendar in _calendars(holidays, day))


@lru_cache(maxsize=1 << 14)
def working_day(holidays: tuple[str, ...], day: date, way: int) -> date:
    """The nearest working day after (1) or before (-1) this one."""
    day += way * DAY
    while is_holiday(holidays, day) or _is_weekend(holidays, day):
        day += way * DAY
    return day


@lru_cache(maxsize=1 << 14)
def adjoining(holidays: tuple[str, ...], day: date, way: int) -> tuple[date, ...]:
    """The holidays between this day and the nearest working day that way, the nearest first."""
    gap = abs(working_day(holidays, day, way) - day).days
    return tuple(each for n in range(1, gap) if is_holiday(holidays, each := day + way * n * DAY))


@lru_cache(maxsize=1 << 10)
def next_holiday(holidays: tuple[str, ...], day: date) -> date:
    """The first from this day on or, if a year has none, the day after that year."""
    year = (day + n * DAY for n in range(366))
    return next((each for each in year if is_holiday(holidays, each)), day + 366 * DAY)


def unknown_in(holidays: tuple[str, ...], year: int) -> list[str]:
    """Return the calendars whose holidays of this year the package knows only in part, or not at all."""
    return [code for code in _codes(holidays) if not _is_known(code, year)]


@lru_cache(maxsize=1024)
def _is_known(code: str, year: int) -> bool:
    """The package gives no error. It leaves out all holidays, or those whose dates it takes from a table."""
    if not (names := _names(code, year)) or year <= KNOWN_YEARS[-1]:
        return bool(names)
    yearly = set.intersection(*(_names(code, known) for known in KNOWN_YEARS))
    # A name may have words added to it, such as "(estimated)".
    missing = [usual for usual in yearly if not any(usual in name for name in names)]
    return len(missing) <= MOST_ABOLISHED


def _names(code: str, year: int) -> set[str]:
    calendar = _calendar(code, year)
    return {name for day in calendar if day.year == year for name in calendar.get_list(day)}


def _is_weekend(holidays: tuple[str, ...], day: date) -> bool:
    """Not every country rests on Saturday and Sunday, and some work then to make up for a holiday."""
    if calendars := _calendars(holidays, day):
        return any(each.is_weekend(day) and not each.is_working_day(day) for each in calendars)
    return day.weekday() >= SATURDAY


def _calendars(holidays: tuple[str, ...], day: date) -> list["HolidayBase"]:
    return [_calendar(code, day.year) for code in _codes(holidays)]


def _codes(holidays: tuple[str, ...]) -> list[str]:
    return [entry for entry in holidays if entry != WEEKENDS and not _is_date(entry)]


@lru_cache(maxsize=1024)
def _calendar(code: str, year: int) -> "HolidayBase":
    """Filled once and for all, since one that grows on demand is not safe among threads."""
    import holidays

    place, _, subdivision = code.partition("-")
    find = holidays.financial_holidays if _places()[place] else holidays.country_holidays
    return find(place, subdivision or None, years=range(year - 1, year + 2), expand=False)


def _is_date(entry: str) -> bool:
    return entry[0].isdigit()


def _entry(given: object) -> str:
    if isinstance(given, date) and not isinstance(given, datetime):
        return given.isoformat()
    if not isinstance(given, str):
        raise InvalidSchedule(f"A holiday is a date or the code of a calendar, not {shown(given)}.")
    return _spelled(given.strip()[:100])


@lru_cache(maxsize=4096)
def _spelled(text: str) -> str:
    if text.lower() in (WEEKENDS, "weekend"):
        return WEEKENDS
    try:
        return day.isoformat() if (day := parse_date(text)) else _code(text)
    except InvalidSchedule:
        raise
    except InvalidInput as error:
        raise InvalidSchedule(str(error)) from None


def _code(text: str) -> str:
    place, _, subdivision = (part.strip() for part in text.upper().partition("-"))
    if place not in _places():
        raise InvalidInput(
            f"Unknown holidays {shown(text)}.{did_you_mean(place, _places())} Give a country such as US, "
            "a subdivision such as DE-BY, a market such as NYSE, a date such as 2027-12-24, or weekends."
        )
    if not subdivision:
        return place
    calendar = _calendar(place, 2000)
    codes = {code: code for code in calendar.subdivisions} | calendar.subdivisions_aliases
    if found := next((code for name, code in codes.items() if name.upper() == subdivision), None):
        return f"{place}-{found}"
    advice = f"Use one of {', '.join(calendar.subdivisions)}." if codes else "It has none."
    raise InvalidInput(f"{place} has no subdivision {shown(subdivision)}. {advice}")


@cache
def _places() -> dict[str, bool]:
    """The codes of countries and markets, and whether each is a market's."""
    try:
        from holidays.registry import EntityLoader
    except ImportError:
        raise MissingExtra(
            "Public holidays need the extra `holidays`: pip install 'django-belfry[holidays]'."
        ) from None
    countries, markets = EntityLoader.get_country_codes(), EntityLoader.get_financial_codes()
    return dict.fromkeys(markets, True) | dict.fromkeys(countries, False)
