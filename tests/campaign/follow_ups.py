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


def define():
    for name, (followed, on, _) in FOLLOWERS.items():
        jobs.define(
            name, schedule=After(followed, on=on), steps=[jobs.Call(note_slot, label=name)], missed="all"
        )


def succeeded():
    return {f"a run of {name}": _runs([name], ["succeeded"]).exists() for name in FOLLOWERS}


def not_exactly_once():
    """Each ending has one follow-up on record, for its slot, and one that succeeded ran its step once."""
    wrong = []
    for name, (followed, _, statuses) in FOLLOWERS.items():
        endings = Counter((str(run), run.slot) for run in _runs(followed, statuses))
        set_off = _runs([name], JobRun.Status.values).exclude(skip_reason=JobRun.SkipReason.UNMET)
        follow_ups = Counter(set_off.values_list("triggered_by", "slot"))
        steps = Counter(map(datetime.fromisoformat, noted(name)))
        least, most = (
            Counter(run.slot for run in _runs([name], each))
            for each in (["succeeded"], ["succeeded", "failed"])
        )
        wrong += [*(endings - follow_ups), *(follow_ups - endings), *(least - steps), *(steps - most)]
    return wrong


def _runs(names, statuses):
    return JobRun.objects.filter(job__name__in=names, status__in=statuses).select_related("job")
