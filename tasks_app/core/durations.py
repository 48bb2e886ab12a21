"""Durations as people type them. Only InvalidInput comes out, whatever the text."""

import re
from datetime import timedelta

from tasks_app.core.notation import plain_words
from tasks_app.exceptions import InvalidInput, did_you_mean

Duration = float | timedelta | str

LONGEST_DURATION = timedelta(days=36_525)

_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w wk wks week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_AMOUNT = re.compile(rf"({_NUMBER}) ?([a-z]+)")
_DURATION = re.compile(rf"{_AMOUNT.pattern}(?:,? ?(?:and )?{_AMOUNT.pattern})*")


def parse_duration(text: str) -> timedelta:
    """Read `90s`, `1h30m`, `10 minutes`, `1.5h` and the like. A bare number is seconds."""
    words = plain_words(text, "duration")
    if re.fullmatch(_NUMBER, words):
        words += "s"
    if words.startswith("-"):
        raise InvalidInput(f"The duration {text!r} is negative.")
    if re.search(r"[0-9],[0-9]", words):
        raise InvalidInput(f"The comma in {text!r} is ambiguous. Write 1.5h or 1500s.")
    if not _DURATION.fullmatch(words):
        raise InvalidInput(f"{text!r} is not a duration. Write it like 90s, 5m, 1h30m or 2d.")
    seconds = sum(float(number) * _unit(unit) for number, unit in _AMOUNT.findall(words))
    if seconds > LONGEST_DURATION.total_seconds():
        raise InvalidInput(f"The duration {text!r} is longer than 100 years.")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    """Write a duration in words that `parse_duration` reads back, such as `1 hour 30 minutes`."""
    rest, parts = abs(duration), []
    for unit in ("day", "hour", "minute"):
        count, rest = divmod(rest, timedelta(seconds=_SECONDS_IN[unit]))
        if count:
            parts.append((str(count), unit))
    if rest or not parts:
        parts.append((f"{rest.total_seconds():f}".rstrip("0").rstrip("."), "second"))
    words = " ".join(f"{count} {unit}{'' if count == '1' else 's'}" for count, unit in parts)
    return f"-{words}" if duration < timedelta() else words


def to_seconds(what: str, value: object) -> float:
    """Return a duration that is given as seconds, as a timedelta or as text."""
    duration = parse_duration(value) if isinstance(value, str) else value
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise InvalidInput(f"{what} is seconds, a timedelta or text such as '5m', not {value!r}.")
    return duration


def _unit(name: str) -> float:
    if name in _SECONDS_IN:
        return _SECONDS_IN[name]
    if re.fullmatch(r"(mo|mon|mth|month|y|yr|year)s?", name):
        raise InvalidInput(
            "Months and years vary in length. Give days, such as 30d, or use a cron or calendar schedule."
        )
    advice = did_you_mean(name, _SECONDS_IN).strip() or "Use ms, s, m, h, d or w."
    raise InvalidInput(f"Unknown unit of time {name!r}. {advice}")
