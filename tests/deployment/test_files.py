import re
import shlex
import subprocess

import pytest

from tests.support.cluster import ROOT
from tests.support.programs import require

UNITS = ROOT / "ops" / "systemd"


def test_every_service_is_checked_and_published_on_loopback_only(compose):
    services = compose.services()

    assert {name for name, service in services.items() if "healthcheck" not in service} == {"migrate"}
    assert services["beat"]["deploy"]["replicas"] == 2
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published.keys() == {"web", "flower"}
    assert all("127.0.0.1" in str(port) for ports in published.values() for port in ports)


def test_no_secret_has_a_default(compose):
    uses = re.findall(r"\$\{(\w*(?:PASSWORD|SECRET)\w*)(..)", (ROOT / "docker-compose.yml").read_text())
    assert set(uses) == {(name, ":?") for name in compose.secrets}

    refusal = compose.config(SECRET_KEY="")
    assert (refusal.returncode != 0, "SECRET_KEY" in refusal.stderr) == (True, True)


def test_the_image_is_not_root_and_gets_only_files_that_exist():
    [user] = re.findall(r"^USER (.+)", (ROOT / "ops" / "Dockerfile").read_text(), re.MULTILINE)
    assert user not in ("root", "0")

    rules = (ROOT / ".dockerignore").read_text().splitlines()
    admitted = [rule.removeprefix("!") for rule in rules if rule.startswith("!")]
    assert "*" in rules
    assert [path for path in admitted if not (ROOT / path).exists()] == []


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS.iterdir():  # It insists that each program exists.
        (tmp_path / unit.name).write_text(re.sub(r"/opt/belfry/bin/\S+", "/bin/true", unit.read_text()))
    command = [require("systemd-analyze"), "verify", "--recursive-errors=no", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.once
def test_no_unit_starts_before_the_migrations_are_done_and_each_keeps_trying(cluster, tmp_path):
    units = [(UNITS / f"belfry-{name}.service").read_text() for name in ("web", "worker", "beat", "flower")]
    assert all("\nRestart=always\n" in unit for unit in units)
    [gate] = {re.search(r"\nExecStartPre=/opt/belfry/bin/belfry (.+)", unit)[1] for unit in units}

    assert cluster.manage(*gate.split()).returncode == 0
    refusal = cluster.manage(*gate.split(), env={"DATABASE_URL": f"sqlite:///{tmp_path}/empty"})
    assert (refusal.returncode, refusal.stderr) == (1, "")


def test_the_units_run_what_the_containers_run_but_on_loopback(compose):
    services = compose.services()
    for name in ("migrate", "web", "worker", "beat", "flower"):
        unit = (UNITS / f"belfry-{name}.service").read_text().replace("\\\n", " ")
        [command] = re.findall(r"^ExecStart=/opt/belfry/bin/(.+)", unit, re.MULTILINE)
        on_loopback = [re.sub(r"0\.0\.0\.0|\*", "127.0.0.1", word) for word in services[name]["command"]]
        assert shlex.split(command) == on_loopback
