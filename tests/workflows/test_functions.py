"""Workflows that are functions."""

import random
import signal
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from django.contrib.auth.models import Group
from django.core.management import CommandError, call_command
from django.db import transaction
from django.db.models.functions import Now

from tasks_app import InvalidInput, Retry, TaskCancelled, TaskFailed, jobs
from tasks_app.core import registry
from tasks_app.engine.tasks import outcomes
from tasks_app.exceptions import WrongState
from tasks_app.models import FutureTask, RecordedStep, TaskRun, Worker, WorkerTask, WorkflowRun
from tasks_app.testing import advance, run_due
from tasks_app.workflows import CallFailed, Step, WorkflowHandle, recorded
from tasks_app.workflows.functions import replay
from tests.sample import functions as sample
from tests.sample.functions import act
from tests.support import journal
from tests.support.waiting import wait_until
from tests.test_guides import load
from tests.workflows.test_undo import did


def finish(handle):
    advance("10m", allow_failures=True)
    return handle.wait(0)


def test_it_loops_waits_and_repeats_no_step(db):
    run = sample.review.start({"text": "draft"}, key=7)
    run.send_event("verdict", {"good": False, "change": "more"})  # Early, and each event ends one wait.
    run_due()
    assert (run.run.waits_for, did(), tuple(run.progress)) == ("verdict", ["draft", "more"], (2, 5))
    assert not WorkerTask.objects.exists()

    sample.review.get(7).send_event("verdict", {"good": True})
    advance("59m")
    assert run.status == "pending"
    advance("2m")
    assert (run.wait(0), did()) == ("draft more", ["draft", "more", "draft more"])


@pytest.mark.parametrize("is_parked", [True, False])
def test_an_event_after_the_deadline_does_not_count_although_no_worker_was_up(deploy, is_parked):
    def function(flow, until: datetime):
        return flow.wait_for("paid", deadline=until, on_deadline="continue")

    until = datetime.now(UTC) + timedelta(hours=1 if is_parked else -1)
    run = deploy(function).start({"until": until})
    if is_parked:
        run_due()
        WorkflowRun.objects.update(deadline=Now() - timedelta(seconds=1))
        FutureTask.objects.update(execution_time=Now())
    run.send_event("paid", 5)
    assert finish(run) is None


def test_a_missed_deadline_fails_the_run_and_resuming_waits_again(db):
    run = sample.review.start({"text": "draft"})
    advance("4d", allow_failures=True)
    with pytest.raises(TaskFailed, match="'event verdict' failed: WaitTimeout"):
        run.wait(0)
    run.resume()
    run_due()
    run.send_event("verdict", {"good": True})
    advance("2h")
    assert (run.wait(0), did()) == ("draft", ["draft", "draft"])


def test_resuming_tries_only_the_failure_that_ended_the_run(db):
    run = sample.fallback.start()
    with pytest.raises(TaskFailed, match=r"The step 'act' failed: ValueError: No invoice\."):
        finish(run)
    assert "in act" in run.run.step_runs.last().traceback
    journal.note("mended")
    run.resume()
    assert finish(run) == ["act", "ValueError", "No card.", "invoice"]
    assert did() == ["card", "invoice", "invoice"]


def test_arguments_and_results_are_typed(db):
    assert finish(sample.typed.start({"day": date(2030, 1, 2)})) == sample.Invoice(
        date(2031, 1, 2), Decimal("2.20")
    )
    for options, words in (
        ({"day": "soon"}, "annotation"),
        ({}, "needs the argument 'day'"),
        ({"dya": 1}, "'day'"),
    ):
        with pytest.raises(InvalidInput, match=words):
            sample.typed.start(options)


def test_the_first_pass_sees_what_a_replay_sees(deploy):
    seen = []

    def function(flow):
        seen.append(flow.run(Step(lambda: (1, {2: date(2030, 1, 2)}), name="odd")))
        flow.sleep(0)

    assert finish(deploy(function).start()) is None
    assert seen == [[1, {"2": date(2030, 1, 2)}]] * 2


def test_a_pause_between_attempts_holds_no_worker(deploy):
    answers = iter([OSError("one"), Retry("1m"), OSError("two"), "three"])

    def flaky():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    run = deploy(lambda flow: [flow.run(act, "first"), flow.run(flaky)], attempts=3, backoff=30).start()
    run_due()
    assert (WorkerTask.objects.count(), FutureTask.objects.count()) == (0, 1)
    assert "Attempt 1 at the step 'flaky' failed: OSError: one" in TaskRun.objects.get().error
    assert (finish(run), did()) == (["first", "three"], ["first"])


def test_an_atomic_step_that_fails_leaves_no_writes(deploy):
    def add(name):
        Group.objects.create(name=name)
        return {"good": 1, "unstorable": object()}[name]

    def function(flow):
        for name in "good", "bad", "unstorable":
            try:
                flow.run(Step(add, atomic=True), name)
            except CallFailed as failure:
                journal.note("did", what=failure.name)

    finish(deploy(function).start())
    assert ([group.name for group in Group.objects.all()], did()) == (["good"], ["KeyError", "InvalidInput"])


def test_calls_in_a_finally_or_after_catching_the_wait_neither_run_nor_record(deploy):
    def function(flow):
        try:
            try:
                flow.wait_for("go")
            except Exception:
                flow.run(act, "caught")
            finally:
                flow.run(act, "finally")
        except BaseException:
            return "swallowed"
        return "through"

    run = deploy(function).start()
    run_due()
    assert (run.status, did(), RecordedStep.objects.count()) == ("pending", [], 1)
    run.send_event("go")
    assert (finish(run), did()) == ("through", ["finally"])


def in_a_thread(flow):
    errors = []

    def call():
        try:
            flow.run(act, "thread")
        except WrongState as error:
            errors.append(error)

    (thread := threading.Thread(target=call)).start()
    thread.join()
    raise errors[0]


def in_a_transaction(flow):
    with transaction.atomic():
        flow.run(act, "inside")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (in_a_thread, "from one thread"),
        (in_a_transaction, "cannot be part of your transaction"),
        (lambda flow: flow.run(flow.sleep, 1), "none from inside a step"),
        (lambda flow: flow.run(lambda: 1), "has no name"),
        (lambda flow: flow.run(Step(act, queue="gpu"), "x"), "takes no 'queue'"),
        (lambda flow: flow.call(sample.charge, cutsomer=1), "Did you mean 'customer'"),
        (lambda flow: flow.sleep("soon"), "soon"),
    ],
)
def test_a_mistake_fails_the_run_and_says_why(deploy, function, words):
    with pytest.raises(TaskFailed, match=words):
        finish(deploy(function).start())
    assert not did()


def test_a_run_is_refused_past_its_limit_of_steps(deploy, monkeypatch):
    assert replay.MAX_STEPS >= 10_000
    monkeypatch.setattr(replay, "MAX_STEPS", 3)
    with pytest.raises(TaskFailed, match="at most 3 steps"):
        finish(deploy(lambda flow: [flow.run(act, each) for each in "abcde"]).start())
    assert did() == [*"abc"]


def test_a_deploy_may_add_and_rename_steps_but_not_change_their_arguments(deploy):
    trial = deploy(lambda flow: [flow.run(act, "old"), flow.wait_for("go")])
    kept, changed = trial.start(), trial.start()
    run_due()

    renamed = Step(act, name="do", renamed_from="act")
    deploy(lambda flow: [flow.sleep(1), flow.run(renamed, "old"), flow.wait_for("go")])
    kept.send_event("go", 1)  # The new code waits for something else first, and must not lose this.
    assert (finish(kept), did()) == ([None, "old", 1], ["old", "old"])

    deploy(lambda flow: [flow.run(act, "new"), flow.wait_for("go")])
    changed.send_event("go", 1)
    with pytest.raises(TaskFailed, match=r"The step 'act' .* has other arguments"):
        finish(changed)


def charge(order):
    return act(f"charge {order}")


def bill(order):
    return act(f"bill {order}")


def paid(flow):
    return [flow.run(charge, 7), flow.wait_for("go")]


def paid_renamed(flow):
    flow.progress(1, 2)
    return [flow.run(act, "added"), flow.run(bill, 7).upper(), flow.wait_for("go")]


async def paid_renamed_async(flow):
    return [await flow.run(bill, 7), await flow.wait_for("go")]


@pytest.mark.parametrize("renamed", [paid_renamed, paid_renamed_async])
def test_a_renamed_step_fails_the_check_and_does_not_run_again(deploy, no_grace, capsys, renamed):
    run = deploy(paid).start()
    run_due()

    deploy(renamed)
    with pytest.raises(CommandError):
        call_command("workflows", "check")
    assert "renamed_from='charge'" in capsys.readouterr().out
    run.send_event("go", 1)
    with pytest.raises(TaskFailed, match="The step 'charge' is gone, and 'bill' would run"):
        finish(run)

    deploy(lambda flow: [flow.run(Step(bill, renamed_from="charge"), 7), flow.wait_for("go")])
    run.resume()
    call_command("workflows", "check")
    assert (finish(run), did()) == (["charge 7", 1], ["charge 7"])


@pytest.mark.parametrize(
    ("changed", "also_done"),
    [
        (lambda flow: [flow.run(bill, 7), paid(flow)], ["bill 7"]),
        (lambda flow: flow.run(bill, 7).startswith("bill") and paid(flow), ["bill 7"]),
        (lambda flow: [flow.wait_for("go"), flow.run(bill, 7)], ["bill 7"]),
        (lambda flow: [flow.run(bill, 8), flow.wait_for("go")], ["bill 8"]),
        (lambda flow: flow.wait_for("go"), []),
    ],
    ids=["added", "added as a condition", "added later", "other arguments", "removed"],
)
def test_other_changes_are_not_taken_for_a_rename(deploy, no_grace, changed, also_done):
    run = deploy(paid).start()
    run_due()

    deploy(changed)
    call_command("workflows", "check")
    run.send_event("go", 1)
    finish(run)

    assert did() == ["charge 7", *also_done]


def test_a_run_prefers_a_live_worker_with_the_code_that_it_last_saw(deploy):
    run = deploy(lambda flow: "new").start()
    other = Worker.objects.create(id="w", host="h", pid=1, workflow_code=run.run.meta[recorded.CODE])
    deploy(lambda flow: "old")
    run_due(allow_failures=True)
    assert (run.status, TaskRun.objects.count()) == ("pending", 0)
    other.delete()
    assert finish(run) == "old"


def test_options_that_this_code_cannot_take_are_left_to_others_and_named_by_the_check(deploy, capsys):
    run = deploy(lambda flow, region: region).start({"region": "eu"})
    deploy(lambda flow: None)
    run_due(allow_failures=True)
    with pytest.raises(CommandError):
        call_command("workflows", "check")
    assert "has no argument 'region'" in capsys.readouterr().out
    deploy(lambda flow, region: region)
    assert finish(run) == "eu"


@pytest.mark.parametrize(("of", "results"), [("task", [10, 20, -30]), ("celery", [10, 20, -30])])
def test_a_map_that_fails_repeats_only_the_calls_that_did(db, of, results):
    run = sample.parent.start({"customers": [2, -3], "of": of})
    with pytest.raises(TaskFailed, match=r"failed: ValueError: Declined\."):
        finish(run)
    journal.note("mended")
    run.resume()
    assert finish(run) == results
    assert sorted(each.customer for each in journal.entries("charge")) == [-3, -3, 1, 2]


def test_a_child_that_fails_reaches_its_parent_and_resumes_with_it(db):
    run = sample.parent.start({"customers": [2, -3]})
    run_due(allow_failures=True)  # No time passes, so nothing here has polled.
    with pytest.raises(TaskFailed, match="No bill -3"):
        run.wait(0)
    journal.note("mended")
    run.resume()
    assert finish(run) == ["bill 1", "bill 2", "bill -3"]
    assert [each for each in did() if "3" in each] == ["greet -3", "bill -3", "bill -3"]
    assert WorkflowRun.objects.count() == 4


def test_a_cancel_reaches_the_children_in_its_own_transaction(db):
    run = sample.parent.start({"customers": [0]})
    run_due()
    waiting = WorkflowHandle.of(WorkflowRun.objects.get(waits_for="go"))
    run.cancel()
    assert (run.status, waiting.status) == ("cancelled", "cancelled")

    run_due()
    run.resume()
    advance("1m")
    waiting.send_event("go")
    assert finish(run) == ["bill 1", "bill 0"]
    assert did().count("greet 0") == 1


def test_an_empty_map_gives_an_empty_list(db):
    assert finish(sample.parent.start({"customers": [], "of": "task"})) == [10]


def test_steps_are_undone_last_first_and_a_resume_does_them_again(db):
    run = sample.journey.start({"stops": ["mail", "flight", "hotel"]})
    with pytest.raises(TaskFailed, match="No pay"):
        finish(run)
    assert did() == ["mail", "flight", "hotel", "pay", "undo hotel", "undo flight"]
    journal.note("mended")
    run.resume()
    assert (finish(run), did()[6:]) == ("pay", ["flight", "hotel", "pay"])


def test_an_undo_that_fails_stops_the_undoing_until_the_run_is_resumed(db):
    run = sample.journey.start({"stops": ["flight", "stuck", "mail", "hotel"], "ends": "waits"})
    run_due()
    run.cancel()
    with pytest.raises(
        TaskFailed, match=r"An undo did not succeed: The step 'undo act' failed.*No undo stuck"
    ):
        finish(run)
    journal.note("mended")
    run.resume()
    with pytest.raises(TaskCancelled):
        finish(run)
    assert did()[4:] == ["undo hotel", "undo stuck", "undo stuck", "undo flight"]
    with pytest.raises(WrongState, match="which has no undo"):
        run.resume()


def test_an_undone_run_is_not_resumed_past_the_finished_calls_of_a_map(deploy):
    def function(flow):
        flow.run(Step(act, undo=sample.take_back), "hotel")
        flow.map(sample.charge, [{"customer": 1}, {"customer": -1}])

    run = deploy(function).start()
    with pytest.raises(TaskFailed, match="Declined"):
        finish(run)
    with pytest.raises(WrongState, match="which has no undo"):
        run.resume()


def test_a_jobs_step_ends_as_its_workflow_does_whose_steps_see_the_slot(db):
    jobs.define(
        "nightly", steps=[jobs.Call(sample.nightly, region="mars"), jobs.Call(sample.charge, customer=1)]
    )
    job_run = jobs.run("nightly", slot=datetime(2020, 5, 6, 7, 8, tzinfo=UTC))
    advance("1m", allow_failures=True)
    job_run.refresh_from_db()
    assert (job_run.status, did()) == ("failed", ["mars 06 07:08"])
    assert "No mars" in job_run.error

    journal.note("mended")
    jobs.resume(job_run)
    advance("1m")
    job_run.refresh_from_db()
    assert (job_run.status, WorkflowRun.objects.get().status) == ("succeeded", "done")


@pytest.mark.once
def test_the_guide_pays_for_no_call_twice(db, mailoutbox):
    guide = load("pipeline")
    run = guide.submit(7, "one\ntwo")
    advance("4d", allow_failures=True)
    assert run.status == "failed"
    run.resume()
    guide.approve(7, "ada")
    assert finish(run) == "ONE\nTWO"
    assert TaskRun.objects.filter(type="pipeline.translate").count() == 4
    assert [mail.subject for mail in mailoutbox] == ["Please approve", "Approved by ada"]


def test_the_page_shows_each_step_and_the_children(admin_client):
    run = sample.parent.start({"customers": [0]})
    run_due()
    page = admin_client.get(f"/admin/tasks_app/workflowrun/{run.run.pk}/change/").text
    steps_shown = page[page.index('id="recorded-steps"') :]
    assert "bill 1" in steps_shown
    for each in WorkflowRun.objects.exclude(pk=run.run.pk):
        assert f"/workflowrun/{each.pk}/change/" in steps_shown


def random_program(draw, depth=0):
    kinds = ["step", "step", "fail", "sleep", "call", *(["try", "loop", "branch"] if depth < 2 else [])]
    return [
        [kind, draw.randrange(1, 4), random_program(draw, depth + 1) if kind in kinds[5:] else []]
        for kind in draw.choices(kinds, k=draw.randrange(1, 5))
    ]


def interpret(flow, program, effects, total=1):
    def mix(total, number, fails):
        effects.append([total, number])
        if fails:
            raise ArithmeticError(total)
        return (total * 7 + number) % 1000

    for kind, number, inner in program:
        if kind in ("step", "fail"):
            total = flow.run(mix, total, number, kind == "fail" and total % 2 == 0)
        elif kind == "sleep":
            flow.sleep(0)
        elif kind == "call":
            total += flow.call(sample.charge, number)
        elif kind == "try":
            try:
                total = interpret(flow, inner, effects, total)
            except CallFailed as failure:
                total = int(failure.text) + 1
        else:
            for _ in range(number if kind == "loop" else total % 2):
                total = interpret(flow, inner, effects, total)
    return total


class PlainFlow:
    def run(self, function, *args):
        try:
            return function(*args)
        except ArithmeticError as error:
            raise CallFailed("mix", "ArithmeticError", str(error)) from None

    def call(self, task, *args):
        return task(*args)

    def sleep(self, duration):
        pass


@pytest.mark.parametrize("seed", range(25))
def test_random_workflows_under_random_crashes_do_what_the_plain_function_does(deploy, monkeypatch, seed):
    draw = random.Random(seed)
    program = [["try", 1, random_program(draw)] for _ in range(3)]
    expected_effects, effects, cut_short = [], [], []
    expected = interpret(PlainFlow(), program, expected_effects)
    save = recorded.save

    def crashing_save(record, task, **options):
        """The process dies just before a record is written, or just after."""
        moment = draw.choice(["before", "after", None, None])
        if moment == "before" and record.kind == "run":
            cut_short.append(len(effects) - 1)
        saved = moment != "before" and save(record, task, **options)
        if moment:
            raise Crash(outcomes.crashed(task, "a test", own=False))
        return saved

    class Crash(BaseException):
        pass

    def function(flow):
        return interpret(flow, program, effects)

    trial = deploy(function)
    task_type = registry.lookup("workflow.trial.function")
    call = task_type.call

    def call_until_crash(data):
        try:
            return call(data)
        except Crash as crash:
            raise outcomes.Ended(crash.args[0]) from None

    monkeypatch.setattr(task_type, "call", call_until_crash)
    monkeypatch.setattr(recorded, "save", crashing_save)
    assert finish(trial.start()) == expected
    # Only a step that crashed before its record has run again.
    assert [each for index, each in enumerate(effects) if index not in cut_short] == expected_effects


def test_on_a_worker_crashes_timeouts_cancels_and_coroutines(cluster):
    cluster.worker(concurrency=3)
    assert sample.mortal.start().wait(120) == "WorkerLost"
    assert sorted(group.name[0] for group in Group.objects.all()) == [*"abcd"]
    assert (len(journal.entries("group")), did()) == (8, ["before"])

    journal.clear()
    assert sample.impatient.start().wait(60) == ["TimeoutError", "Timed out after 0.2 s.", "after"]
    assert (len(journal.entries("dawdle")), did()) == (2, ["before", "after"])

    journal.clear()
    run = sample.interrupted.start()
    journal.wait_for("lingering")
    run.cancel()
    with pytest.raises(TaskCancelled):
        run.wait(60)
    assert did() == ["hotel", "undo hotel"]

    journal.clear()
    assert (sample.asynchronous.start().wait(60), did()) == (["one", "two", 30], ["one", "two"])
    with pytest.raises(TaskFailed, match="one call at a time"):
        sample.asynchronous.start({"at_once": True}).wait(60)


def test_a_worker_that_stops_leaves_the_next_step_to_another(cluster):
    old, run = cluster.worker(), sample.long_lived.start()
    journal.wait_for("at gate")
    old.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(is_stopping=True).exists)
    journal.open_gate("deploy")
    assert (old.wait(), did()) == (0, [])
    cluster.worker()
    assert (run.wait(60), len(journal.entries("at gate"))) == ("after", 1)
