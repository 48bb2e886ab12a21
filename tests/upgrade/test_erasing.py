"""Each release wrote arguments in its own way, and an erasure finds them in all."""

ADDRESS = "jürgen@example.com"


def test_a_value_is_erased_from_the_history_of_an_earlier_release(old, new):
    worker = old.worker(concurrency=1)
    before = old.call("history:leave", ADDRESS)
    worker.stop()
    assert {"tasks_app_taskrun.data", "tasks_app_workflowrun.message", "tasks_app_jobrun.error"} < {*before}

    new.migrate()
    places, live, encrypted, definitions = new.call("history:erase", ADDRESS)
    assert (places, live, encrypted) == (["tasks_app_job.steps", "tasks_app_jobversion.steps"], {}, {})
    assert definitions == ["jobs", "versions of the jobs"]
