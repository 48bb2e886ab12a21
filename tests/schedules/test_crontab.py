import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules import Autorun, Cron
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


def test_an_escaped_backslash_does_not_escape_a_percent_sign():
    [entry] = parse_crontab(r"@daily cat \\%in")
    assert (entry.command, entry.stdin) == (r"cat \\", "in\n")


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
        ("0 0 31 2 * backup", False, "never fire"),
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
