"""Requests that Schemathesis makes up from the API's own description, valid and not."""

import pytest
import schemathesis
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.db import close_old_connections
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tasks_app import Batch, Canvas, jobs
from tests.sample import adopted, flows
from tests.sample.basics import echo, fail
from tests.support.jobs import STEPS, work

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]


@pytest.fixture
def schema(db):
    for signal in request_started, request_finished:  # As Django's test client does.
        signal.disconnect(close_old_connections)
    yield schemathesis.openapi.from_wsgi("/api/v1/openapi.json", WSGIHandler())
    for signal in request_started, request_finished:
        signal.connect(close_old_connections)


@pytest.fixture
def known():
    """By resource, values that lead past the look-ups."""
    job = jobs.define("load", schedule="@yearly", steps=STEPS)
    with Batch() as batch:
        task = fail.using(batch=batch).enqueue()
    run, backfill = jobs.run(job), jobs.backfill(job, "2020-01-01", "2021-01-01")
    flow = flows.patient.start()
    chain = (adopted.divide.s(1, 0) | adopted.plus.s(1)).delay()
    work()
    of_jobs = {"jobs": job.pk, "job-runs": run.pk, "backfills": backfill.id}
    of_tasks = {"tasks": task.id, "batches": batch.id, "canvases": Canvas.of(chain).id}
    return {**of_jobs, **of_tasks, "workflow-runs": flow.id}


@pytest.mark.postgres  # It is the stricter about text and numbers.
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_every_answer_is_as_described_and_a_refusal_names_its_field(schema, known, account, mode):
    bearer = account("root", is_superuser=True).bearer
    operations = [each.ok() for each in schema.get_all_operations()]
    assert len(operations) > 20
    for operation in operations:

        @settings(
            max_examples=25 if operation.body else 5,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(mode), st.booleans())
        def check(case, is_aimed):
            if is_aimed and mode.is_positive:
                aim(case, known)
            response = case.call(headers=bearer)
            case.validate_response(response, checks=CHECKS)
            if response.status_code in (400, 422):
                assert response.json()["errors"], response.text

        check()


def aim(case, known):
    if "id" in case.path_parameters:
        case.path_parameters["id"] = known[case.path.split("/")[3]]
    if isinstance(case.body, dict):
        names = {"type": echo.type, "workflow": flows.plain.name, "job": known["jobs"]}
        case.body |= {field: name for field, name in names.items() if field in case.body}
