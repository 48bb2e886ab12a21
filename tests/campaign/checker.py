"""Judging a campaign by what its tasks wrote down, against what Belfry accepted and what it has on record.

Each check returns what it found wrong.
"""

from collections import Counter, defaultdict
from itertools import accumulate, pairwise

from django.contrib.auth.models import Group
from django.db.models import Q

from tasks_app import TaskHandle
from tasks_app.models import JobRun, Notification, TaskRun, WorkflowRun
from tests.campaign import (
    batches,
    canvases,
    checkpoints,
    follow_ups,
    functions,
    history,
    project,
    timing,
    versions,
)
from tests.campaign.load import MIX, OVERDUE, SLOT
from tests.sample import campaign
from tests.support import journal

FAILED = ("failed", "timed_out", "lost")
SCOPED = campaign.scoped, campaign.scoped_thread


def findings(load, fleet, operator):
    secrets, plaintexts = history.readable()
    found = {
        "lost tasks": lost_tasks(load),
        "ran though rolled back": journal.entries("rolled back"),
        "atomic effects not exactly once": atomic_effects(),
        "checkpointed steps not exactly once": checkpoints.steps_not_exactly_once(),
        "rows that a loop skipped": checkpoints.skipped_rows(),
        "started twice": started_twice(),
        "sessions inherited": [entry.id for entry in journal.entries("inherited a session")],
        "over the limit": over_the_limit(campaign.LIMIT, campaign.limited),
        "over a key's limit": over_the_limit(campaign.LIMIT_FOR_A_KEY, campaign.keyed),
        "over a scope's limit": over_the_limit(campaign.LIMIT_FOR_A_KEY, *SCOPED),
        "over the rate": over_the_rate(),
        "started over the rate": timing.started_over_the_rate(),
        "started ahead of a rate_limit": timing.started_ahead_of_the_pace(),
        "debounced too briefly": timing.debounced_too_briefly(),
        "unfair turns": timing.unfair_turns(),
        "out of order": out_of_order() + over_the_limit(1, campaign.ordered),
        "twins at once": over_the_limit(1, campaign.unique),
        "calls that no newer run followed": stale_runs(load),
        "admitted over the limit": admitted_over_the_limit(),
        "runs of a job at once": over_the_limit(1, campaign.job_step),
        "slots not exactly once": slots(load),
        "follow-ups not exactly once": follow_ups.not_exactly_once(),
        "follow-ups of two not exactly once": follow_ups.not_once_after_both(),
        "steps of no run": steps_of_no_run(),
        "jobs that stopped firing": stopped_firing(load),
        "workflows gone wrong": workflows(load),
        "workflows left open": list(WorkflowRun.objects.filter(finished_at=None)),
        "Celery results gone wrong": canvases.wrong_results(load.canvases),
        "Celery calls repeated": canvases.repeats(),
        "errbacks not exactly once": canvases.wrong_errbacks(),
        "batches gone wrong": batches.wrong_batches(load.batches),
        "undos gone wrong": batches.wrong_undos(),
        "recorded steps repeated": functions.repeated_steps(),
        "functions gone wrong": functions.wrong_runs(),
        "forms that did not act once": operator.wrong_enqueues(),
        "cancels not as shown or told": operator.wrong_cancels(),
        "edits not as shown or told": operator.wrong_edits(),
        "transactions that were split": project.split_transactions(),
        "Celery's schedules that stopped": project.stopped_schedules(load.ended_at),
        "calls that were not stored": project.calls_that_were_not_stored(),
        "standstills without the broker": project.standstills_without_the_broker(),
        "standstills behind receivers": project.standstills_behind_receivers(),
        "rights that the role lacked": fleet.database and fleet.database.refused_rights(),
        "tasks that old code failed": versions.failed_tasks(),
        "runs that old code spoiled": versions.wrong_runs(),
        "secrets that stayed": secrets,
        "encrypted texts that are readable": plaintexts,
        "encrypted work gone wrong": load.history.wrong_results(),
        "records removed early": load.history.removed_early(),
        "records kept too long": history.kept_too_long(load.ended_at),
        "unreported failures": unreported_failures(),
        "orphans": [process.pid for ended in fleet.ended for process in ended.family()],
        "ended unasked": [each.log_path.name for each in fleet.ended if each not in fleet.told_to_end],
    }
    return {guarantee: wrong[:10] for guarantee, wrong in found.items() if wrong}


def untested(load, operator):
    """What never happened, so that finding no fault with it would mean nothing."""
    happened = {kind.type: load.tasks[kind.type] for kind, _ in MIX}
    holders = campaign.limited, campaign.keyed, campaign.ordered, campaign.unique, campaign.job_step
    happened |= {f"a place held by {kind.type}": holdings(kind) for kind in holders}
    happened |= {"flow": journal.entries("flow"), "a refusal": load.refusals}
    happened |= {name: False for name, *_ in load.canvases} | {"a Celery call": load.canvases}
    happened |= {name: True for name, result, _ in load.canvases if result.successful()}
    happened |= {"an errback": journal.entries("errback"), "a place held in a scope": holdings(*SCOPED)}
    happened |= batches.happened() | checkpoints.happened() | functions.happened() | operator.happened()
    happened |= load.history.happened() | project.happened() | timing.happened()
    happened |= versions.happened(load.left_by_old_code)
    happened["a timeout"] = TaskRun.objects.filter(status="timed_out").exists()
    happened["an absorbed call"] = TaskRun.objects.exclude(absorbed_by=None).exists()
    succeeded = JobRun.objects.filter(status="succeeded")
    happened |= {f"a run of job {job}": succeeded.filter(job=job).exists() for job in load.first_slots}
    happened |= follow_ups.succeeded()
    happened["a crash that caught a task"] = TaskRun.objects.filter(status="lost").exists()
    return [what for what, proof in happened.items() if not proof]


def lost_tasks(load):
    """A task has one ending. Either it did its work, or its failure is one that the guarantees allow."""
    done = {entry.id for entry in journal.entries("done")}
    raised = {entry.id for entry in journal.entries("doomed")}
    endings = {}
    for task_id, *ending in TaskRun.objects.filter(final=True).values_list("task_id", "status", "error"):
        endings.setdefault(task_id, []).append(ending)

    leaders = dict(TaskRun.objects.exclude(absorbed_by=None).values_list("task_id", "absorbed_by"))

    def is_accounted_for(task_type, task_id):
        if task_id in leaders:
            return endings[task_id] == endings[leaders[task_id]] and is_accounted_for(
                task_type, leaders[task_id]
            )
        match endings.get(task_id):
            case [["succeeded", _]]:
                return task_id in done
            case [["lost", error]]:
                return task_type == campaign.unrepeatable.type or "3 times" in error
            case [["failed", _]]:
                return task_id in raised
            case [["timed_out", _]]:
                return any(task_type == kind.type for kind in OVERDUE)
        return False

    accepted = ((task_type, task_id) for task_type, ids in load.tasks.items() for task_id in ids)
    return [(*task, endings.get(task[1])) for task in accepted if not is_accounted_for(*task)]


def atomic_effects():
    effects = Counter(int(name.split()[0]) for name in Group.objects.values_list("name", flat=True))
    succeeded = TaskRun.objects.filter(type=campaign.atomic.type, status="succeeded")
    expected = Counter(succeeded.values_list("task_id", flat=True))
    return [*(effects - expected), *(expected - effects)]


def started_twice():
    starts = Counter(entry.id for entry in journal.entries("unrepeatable"))
    return [task_id for task_id, count in starts.items() if count > 1]


def holdings(*kinds):
    """By key, the times for which tasks of these kinds held their locks, in the order of their starts."""
    by_key = defaultdict(list)
    for entry in sorted(journal.entries("held"), key=lambda entry: entry.began):
        if any(entry.type == kind.type for kind in kinds):
            by_key[entry.key].append(entry)
    return by_key


def _deepest(periods):
    changes = sorted(change for began, ended in periods for change in ((began, 1), (ended, -1)))
    return max(accumulate(change for _, change in changes), default=0)


def most_at_once(*kinds):
    depths = (_deepest((entry.began, entry.ended) for entry in held) for held in holdings(*kinds).values())
    return max(depths, default=0)


def over_the_limit(limit, *kinds):
    return [most] if (most := most_at_once(*kinds)) > limit else []


def over_the_rate():
    """With a margin, since each process knows the database's clock only to within a round trip."""
    starts = sorted(entry.began for held in holdings(campaign.keyed).values() for entry in held)
    spans = (later - earlier for earlier, later in zip(starts, starts[campaign.RATE :], strict=False))
    return [span for span in spans if span < campaign.RATE_SECONDS * 0.8]


def out_of_order():
    lines = holdings(campaign.ordered).values()
    return [
        (one.id, next_one.id) for line in lines for one, next_one in pairwise(line) if one.id > next_one.id
    ]


def stale_runs(load):
    """Versions rise, and a run returns the one that it was given."""
    runs = {task_id: TaskHandle(task_id).run for task_id in load.versions}
    succeeded = {task_id: run for task_id, run in runs.items() if run and run.status == "succeeded"}
    return [task_id for task_id, run in succeeded.items() if run.result < load.versions[task_id]]


def admitted_over_the_limit():
    lives = TaskRun.objects.filter(type=campaign.admitted.type, final=True)
    most = _deepest(lives.values_list("create_time", "finished_at"))
    return [most] if most > campaign.LIMIT else []


def slots(load):
    """A job's rows cover its slots with no gap and no overlap, and a run that succeeded ran once."""
    steps = Counter(entry.run for entry in journal.entries("job step"))
    wrong = []
    for job, expected in load.first_slots.items():
        for run in JobRun.objects.filter(job=job).order_by("slot"):
            last = run.last_slot or run.slot
            covers = run.slot == expected and last - run.slot == (run.slot_count - 1) * SLOT
            allowed_steps = {"succeeded": [1], "skipped": [0], "failed": [0, 1]}.get(run.status, [])
            if not covers or steps[run.pk] not in allowed_steps:
                wrong.append((job, str(expected), str(run.slot), run.status, steps[run.pk]))
            expected = last + SLOT
    return wrong


def steps_of_no_run():
    """A slot that fired twice might have kept the record of only one."""
    runs = set(JobRun.objects.values_list("pk", flat=True))
    return [entry.run for entry in journal.entries("job step") if entry.run not in runs]


def stopped_firing(load):
    """Each job's record reaches the end of the faults."""
    recent = JobRun.objects.filter(Q(slot__gte=load.ended_at) | Q(last_slot__gte=load.ended_at))
    return [job for job in load.first_slots if not recent.filter(job=job).exists()]


def workflows(load):
    trails = {entry.number: entry.trail for entry in journal.entries("flow")}
    crashed_out = {
        run.message["data"]["options"]["number"]
        for run in WorkflowRun.objects.filter(status="failed")
        if "3 times" in run.error
    }
    return [
        (number, trails.get(number))
        for number in load.workflows
        if trails.get(number) != ["first", "second"] and number not in crashed_out
    ]


def unreported_failures():
    """Each has an alert of its own or is counted in a digest, under its type or its kind of owner."""
    failures = TaskRun.objects.filter(final=True, status__in=FAILED, absorbed_by=None)
    unreported = Counter(
        run.type if run.owner_kind in (None, "batch", "canvas") else run.owner_kind for run in failures
    )
    for alert in Notification.objects.filter(kind__in=["failure", "digest"]):
        unreported[alert.subject_key.removeprefix("task:").partition(":")[0]] -= alert.count
    return list((+unreported).items())


def unmailed(smtp):
    """What is on record as mailed has arrived, and all else is a digest that waits for its hour to end."""
    # The copy that follows a sender's death must not stand in for another mail of that title.
    arrived = Counter({message["Message-ID"]: message["Subject"] for message in smtp.messages}.values())
    due = Counter(Notification.objects.exclude(delivery="held").values_list("title", flat=True))
    return list(due - arrived)
