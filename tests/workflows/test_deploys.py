import pytest
from django.core.management import CommandError, call_command

from tasks_app import InvalidInput
from tasks_app.core import registry
from tasks_app.workflows import Step, Workflow, steps
from tests.sample.batched import do, undo
from tests.workflows.test_undo import did


@pytest.fixture
def deploy(monkeypatch):
    def deploy(name, *between, **more):
        kept = {name: each for name, each in registry._types.items() if not name.startswith("workflow.order")}
        monkeypatch.setattr(registry, "_types", kept)
        steps.plans.pop("order", None)
        later = [Step(do(each), name=each) for each in (*between, "ship")]
        return Workflow("order", [Step(do("hold"), name=name, **more), *later])

    yield deploy
    steps.plans.pop("order", None)


def test_runs_go_on_after_a_rename(deploy, work, capsys):
    order = deploy("hold", undo=undo)
    waiting, to_cancel = order.start_many([{"waits": "hold"}] * 2)
    work()
    queued = order.start()
    deploy("reserve", undo=undo, renamed_from="hold")
    call_command("workflows", "check")
    assert "can go on" in capsys.readouterr().out
    waiting.send_event("go")
    to_cancel.cancel()
    work()
    assert [run.status for run in (waiting, queued, to_cancel)] == ["done", "done", "cancelled"]
    assert sorted(did()) == ["hold", "hold", "hold", "ship", "ship", "undo hold"]
    assert "skipped" not in waiting.run.meta


def test_the_check_fails_for_a_step_that_is_gone_and_a_stranded_run_can_be_saved(
    deploy, work, capsys, no_grace
):
    order = deploy("hold")
    waiting = order.start({"waits": "hold"})
    work()
    queued = order.start()
    deploy("reserve")
    with pytest.raises(CommandError):
        call_command("workflows", "check")
    assert f"renamed_from='hold'. Live runs: 2, such as {waiting.id}, {queued.id}." in capsys.readouterr().out
    queued.cancel()
    waiting.send_event("go")
    work(hurry=True)
    work(hurry=True)
    assert "has no step 'hold'" in waiting.run.error
    assert waiting.status == "failed"
    deploy("reserve", renamed_from=["hold", "keep"])
    waiting.resume()
    work()
    assert (waiting.status, did()) == ("done", ["hold", "ship"])


def test_the_check_fails_for_an_undo_or_a_workflow_that_is_gone(deploy, db, capsys):
    deploy("hold", undo=undo).start()
    deploy("hold")
    for words in "has no undo for the step 'hold'", "There is no workflow 'order'":
        with pytest.raises(CommandError):
            call_command("workflows", "check", "--json")
        assert words in capsys.readouterr().out
        steps.plans.pop("order", None)


def test_a_worker_with_older_code_leaves_a_new_step_to_a_newer_one(deploy, work):
    run = deploy("hold", "fraud_check").start()
    deploy("hold")
    work()
    work(hurry=True)
    assert (run.status, did()) == ("pending", ["hold"])
    deploy("hold", "fraud_check")
    work(hurry=True)
    assert (run.status, did()) == ("done", ["hold", "fraud_check", "ship"])


def test_a_worker_that_lacks_the_step_which_a_run_has_passed_does_not_fail_it(deploy, work):
    run = deploy("hold", "fraud_check").start({"waits": "fraud_check"})
    work()
    deploy("hold")
    run.send_event("go")
    work()
    assert run.status == "pending"
    deploy("hold", "fraud_check")
    work(hurry=True)
    assert (run.status, did()) == ("done", ["hold", "fraud_check", "ship"])


def test_a_step_that_no_worker_has_is_skipped_on_record_after_the_grace(deploy, work, settings):
    run = deploy("hold", "fraud_check").start()
    deploy("hold")
    work()
    assert run.status == "pending"
    settings.SCHEDULER_UNKNOWN_TYPE_GRACE = 1e-6
    work(hurry=True)
    assert (run.status, did(), run.run.meta["skipped"]) == ("done", ["hold", "ship"], ["fraud_check"])


def test_an_earlier_name_cannot_be_in_use(deploy):
    with pytest.raises(InvalidInput, match="'ship' twice"):
        deploy("hold", renamed_from="ship")
