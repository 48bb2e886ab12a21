"""Jobs that follow the campaign's jobs, and what must hold of their runs."""

from collections import Counter
from datetime import datetime

from tasks_app import jobs
from tasks_app.models import JobRun
from tasks_app.schedules import After
from tests.sample.slots import note_slot, noted

# By name: the jobs that it follows, and for which of their statuses.
FOLLOWERS = {
    "after two": (["all", "skip"], "either", ["succeeded", "failed"]),
    "after that": (["after two"], "success", ["succeeded"]),
}
AFTER_BOTH, BOTH = "after both", ["all", "skip"]


def define():
    schedules = {name: After(followed, on=on) for name, (followed, on, _) in FOLLOWERS.items()}
    for name, schedule in (schedules | {AFTER_BOTH: After(BOTH, wait_for="all")}).items():
        jobs.define(name, schedule=schedule, steps=[jobs.Call(note_slot, label=name)], missed="all")


def succeeded():
    return {f"a run of {name}": _runs([name], ["succeeded"]).exists() for name in [*FOLLOWERS, AFTER_BOTH]}


def not_exactly_once():
    """Each ending has one follow-up on record, for its slot, and one that succeeded ran its step once."""
    wrong = []
    for name, (followed, _, statuses) in FOLLOWERS.items():
        endings = Counter((str(run), run.slot) for run in _runs(followed, statuses))
        follow_ups = Counter(_set_off(name).values_list("triggered_by", "slot"))
        wrong += [*(endings - follow_ups), *(follow_ups - endings), *_wrong_steps(name)]
    return wrong


def not_once_after_both():
    """The job that waits for all has one run for each slot at which both succeeded, and none sooner."""
    first, second = ({run.slot: run.finished_at for run in _runs([name], ["succeeded"])} for name in BOTH)
    complete = {slot: max(first[slot], second[slot]) for slot in first.keys() & second.keys()}
    due, runs = Counter(complete.keys()), _set_off(AFTER_BOTH)
    found = Counter(run.slot for run in runs)
    early = [
        run for run in runs if run.slot in due and run.started_at and run.started_at < complete[run.slot]
    ]
    return [*(due - found), *(found - due), *early, *_wrong_steps(AFTER_BOTH)]


def _set_off(name):
    return _runs([name], JobRun.Status.values).exclude(skip_reason=JobRun.SkipReason.UNMET)


def _wrong_steps(name):
    steps = Counter(map(datetime.fromisoformat, noted(name)))
    least, most = (
        Counter(run.slot for run in _runs([name], each)) for each in (["succeeded"], ["succeeded", "failed"])
    )
    return [*(least - steps), *(steps - most)]


def _runs(names, statuses):
    return JobRun.objects.filter(job__name__in=names, status__in=statuses).select_related("job")
