import json
from datetime import datetime
from pathlib import Path

import pytest

from tasks_app.schedules import Calendar, Cron, InvalidSchedule
from tasks_app.schedules.crontab import parse_crontab

CASES = Path(__file__).parent.parent / "cases"


def cases(name, invalid=False):
    rows = map(json.loads, (CASES / name).read_text(encoding="utf-8").splitlines())
    return [pytest.param(row, id=row["why"][:60]) for row in rows if row.get("invalid", False) == invalid]


def assert_slots(schedule, case, count):
    after = datetime.fromisoformat(case["after"])
    expected = [datetime.fromisoformat(text) for text in case["next"]]
    assert schedule.upcoming(after, count) == expected
    if expected:
        assert schedule.past(expected[-1], len(expected)) == expected[::-1]
        assert schedule.count_between(after, expected[-1]) == len(expected)


@pytest.mark.parametrize("case", cases("cron.jsonl"))
def test_cron(case):
    assert_slots(Cron(case["cron"], tz=case["tz"]), case, len(case["next"]))


@pytest.mark.parametrize("case", cases("cron.jsonl", invalid=True))
def test_invalid_cron(case):
    with pytest.raises(InvalidSchedule):
        Cron(case["cron"])


@pytest.mark.parametrize("case", cases("calendar.jsonl"))
def test_calendar(case):
    start, end = (case.get(key) and datetime.fromisoformat(case[key]) for key in ("start", "end"))
    schedule = Calendar(start, case["repeat"], case["every"], case["days"], end, case["tz"])
    assert_slots(schedule, case, max(4, len(case["next"])))


@pytest.mark.parametrize("path", sorted(CASES.glob("crontabs/*.crontab")), ids=lambda path: path.stem)
def test_crontab(path):
    expected = json.loads(path.with_suffix(".expected.json").read_bytes())
    entries = parse_crontab(path.read_bytes().decode(), system=expected["format"] == "system")
    assert [entry.to_json() for entry in entries] == expected["jobs"]
