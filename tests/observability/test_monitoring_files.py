"""The alert rules and the dashboard in ops/monitoring, as Prometheus reads them."""

import json
import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tasks_app.http.metrics import exposition
from tasks_app.models import WorkerTask
from tasks_app.observability import rollup
from tasks_app.worker.inline import run_due
from tests.sample.basics import add
from tests.support.cluster import ROOT
from tests.support.programs import require

pytestmark = pytest.mark.once

ALERTS = ROOT / "ops/monitoring/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "ops/monitoring/dashboard.json").read_text())["panels"]
QUERIES = {panel["title"]: panel["targets"][0]["expr"] for panel in PANELS}

# Half an hour in which all is well, with a sample each minute.
CALM = {
    "belfry_healthy": "1x30",
    "belfry_workers": "2x30",
    "belfry_schedule_delay_seconds": "0x30",
    "belfry_jobs_failing": "0x30",
    'belfry_queue_wait_seconds{queue="mail"}': "20x30",
    'belfry_task_runs_total{type="send",status="succeeded"}': "0+114x30",
    'belfry_task_runs_total{type="send",status="failed"}': "0+6x30",
}
TROUBLE = {
    "BelfryNotScraped": {"belfry_healthy": "1x10"},
    "BelfryUnhealthy": {"belfry_healthy": "0x30"},
    "BelfryNoWorker": {"belfry_workers": "0x30"},
    "BelfrySchedulesLate": {"belfry_schedule_delay_seconds": "0+60x30"},
    "BelfryQueueWaits": {'belfry_queue_wait_seconds{queue="mail"}': "400x30"},
    "BelfryTasksFailing": {'belfry_task_runs_total{type="send",status="failed"}': "0+30x30"},
    "BelfryJobsFailing": {"belfry_jobs_failing": "1x30"},
}


def promtool(*arguments, input=None):
    ran = subprocess.run([require("promtool"), *arguments], input=input, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def check(folder, cases):
    """Each case is series, a query, and the samples that it gives at their end."""
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": samples}],
        }
        for series, query, samples in cases
    ]
    (path := folder / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", path)


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    promtool("check", "rules", ALERTS)
    firing, names = 'count by (alertname) (ALERTS{alertstate="firing"})', [rule["alert"] for rule in RULES]
    cases = [
        (CALM | TROUBLE[name], firing, [{"labels": f'{{alertname="{name}"}}', "value": 1}]) for name in names
    ]
    check(tmp_path, [(CALM, firing, []), *cases])


def test_the_dashboards_queries_run(tmp_path):
    queries = {
        title: q.replace("$__rate_interval", "5m").replace("$type", ".*") for title, q in QUERIES.items()
    }
    two_a_second = [{"labels": '{type="send"}', "value": 2}]
    cases = [({}, query, []) for query in queries.values()]
    cases += [(CALM, f"round({queries['Attempts a second']})", two_a_second)]
    cases += [(CALM, f"round(40 * {queries['Failure rate']})", two_a_second)]
    check(tmp_path, cases)


def test_the_query_for_scaling_counts_running_tasks_once_and_is_zero_when_idle(db, tmp_path):
    [query] = re.findall(r"```promql\n(.*)\n```", (ROOT / "docs/kubernetes.md").read_text())

    def case(expected):
        """What two web processes serve now."""
        families = text_string_to_metric_families(exposition().decode())
        samples = [each for family in families for each in family.samples if each.name == "belfry_tasks"]
        form = 'belfry_tasks{{queue="{queue}",state="{state}",pod="{pod}"}}'
        series = {
            form.format(**each.labels, pod=pod): f"{each.value:g}x30" for each in samples for pod in "ab"
        }
        return series, query, [{"labels": "{}", "value": expected}]

    idle = case(0)
    first, second, _ = add.enqueue_many([{"a": 1}] * 3)
    add.using(queue="mail").enqueue(1)
    WorkerTask.objects.filter(id=first.id).update(lock_token=1)
    WorkerTask.objects.filter(id=second.id).update(parked=True)
    check(tmp_path, [idle, case(2)])


def test_they_use_only_metrics_that_are_served(db):
    add.enqueue(1)
    run_due()
    add.enqueue(2)
    rollup.roll_up()
    text = exposition().decode()
    served = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}
    used = set(re.findall(r"belfry_\w+", str([QUERIES, [rule["expr"] for rule in RULES]])))
    assert "belfry_task_wait_seconds_bucket" in used
    assert used <= served
    promtool("check", "metrics", input=text)
