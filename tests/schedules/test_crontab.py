import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules import Autorun, Cron, Manual
from tasks_app.schedules.crontab import InvalidCrontab, parse_crontab

CLEAN = "CRON_TZ=Asia/Tokyo\n0 5 * * * backup --all\n@reboot warm\n"
PIECES = [
    "* * * * * ",
    "@daily ",
    "*",
    "5",
    " ",
    "\t",
    "\n",
    "\r",
    "%",
    "\\",
    "=",
    '"',
    "#",
    "~",
    "-n ",
    "bob ",
    "CRON_TZ=",
]


def test_entries_carry_their_line_and_schedule():
    entries = [(entry.line, entry.schedule) for entry in parse_crontab(CLEAN)]
    assert entries == [(2, Cron("0 5 * * *", "Asia/Tokyo")), (3, Autorun())]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\r\n  "),
        CLEAN.replace("* ", "*\u00a0"),
        CLEAN.rstrip(),
    ],
)
def test_the_way_a_file_was_saved_does_not_matter(text):
    assert parse_crontab(text) == parse_crontab(CLEAN)


@pytest.mark.parametrize("command", ["A=b run", "7z a x.7z", "mon --check", "2>/dev/null run", "./5"])
def test_commands_that_resemble_mistakes_are_kept(command):
    assert parse_crontab(f"* * * * * {command}")[0].command == command


def test_an_escaped_backslash_escapes_a_percent_sign_only_in_the_input():
    [entry] = parse_crontab(r"@daily cat \% \\\% \\%a\\b%e\f%g\%h%i\\%j%k\\\%l")
    assert entry.command == r"cat % \\% \\"
    # What Debian's cron 3.0pl1-162 wrote to the command.
    assert entry.stdin.split("\n") == [r"a\\b", r"e\f", "g%h", r"i\%j", r"k\\%l", ""]


@pytest.mark.parametrize("user", ["", "bob "])
@pytest.mark.parametrize(
    "line", ["-0 5 * * * {}echo -n a", "0 5 * * * {}-n echo -n a", "0 5 * * * {}-q\t-n  echo -n a"]
)
def test_options_for_mail_and_logging_are_no_part_of_the_job(line, user):
    plain = parse_crontab(f"0 5 * * * {user}echo -n a", system=bool(user))
    assert parse_crontab(line.format(user), system=bool(user)) == plain
    assert plain[0].command == "echo -n a"


def test_a_line_that_no_date_matches_runs_only_by_hand():
    never, mondays = parse_crontab("0 0 31 2 * a\n0 0 31 2 1 a")
    assert (never.expression, never.schedule) == ("0 0 31 2 *", Manual())
    assert mondays.schedule == Cron("0 0 31 2 1")


def test_a_random_range_is_one_value_that_stays_for_a_seed():
    def times(seed):
        return parse_crontab("10~12,58~ ~1 ~ * mon~tue a", seed=seed)[0].expression.split()

    minutes, hours, days, _, weekdays = map(set, zip(*map(times, range(300)), strict=True))
    assert minutes == {f"{one},{other}" for one in (10, 11, 12) for other in (58, 59)}
    assert (hours, weekdays, days) == ({"0", "1"}, {"1", "2"}, set(map(str, range(1, 29))))
    assert times("host") == times("host")


@pytest.mark.parametrize(
    ("line", "system", "cause"),
    [
        ("0 5 * * *", False, "no command"),
        ("0 5 * * *", True, "no command"),
        ("@daily %input", False, "no command"),
        ("0 5 * * /bin/backup", False, "Bad day of week '/bin/backup'"),
        ("0 0 5 * * * backup", False, "sixth time field"),
        ("0 0 5 * * MON-FRI backup", False, "sixth time field"),
        ("0 5 * * * 2027 root backup", True, "sixth time field"),
        ("0 5 * * * /bin/backup now", True, "'/bin/backup' is not a user"),
        ("0 5 * * * cd /srv && backup", True, "'cd' is not a user"),
        ("0 5 * * * backup --all", True, "'backup' is not a user"),
        ("0 5 * * * backup", True, "'backup' stands alone"),
        ("0 5 * * * root backup", False, "add --system"),
        ("0 0 32 2 * backup", False, "Bad day of month '32'"),
        ("20~10 * * * * backup", False, "Bad minute"),
        ("~60 * * * * backup", False, "Bad minute"),
        ("@daily -x backup", False, "'-x' is neither a command nor an option"),
        ("@daily -n", False, "no command"),
        ("CRON_TZ=Europe/Berln", False, "Europe/Berlin"),
        ("export A=b", False, "without 'export'"),
        ("@daily back\0up", False, "UTF-8"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(line, system, cause):
    with pytest.raises(InvalidCrontab, match=f"^Crontab line 3: .*{cause}"):
        parse_crontab(f"# A comment\n\n{line}\n", system=system)


def test_oversized_files_are_refused():
    for text in ("#" * 2_000_000, "".join(f"V{number}=1\n" for number in range(1001))):
        with pytest.raises(InvalidInput, match="at most"):
            parse_crontab(text)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=10).map("".join), st.booleans())
def test_any_text_is_read_or_refused_in_one_line(text, system):
    try:
        entries, message = parse_crontab(text, system=system), ""
    except InvalidCrontab as error:
        entries, message = [], str(error)
    assert message.isprintable()
    assert all(entry.command.strip() and bool(entry.user) == system for entry in entries)
