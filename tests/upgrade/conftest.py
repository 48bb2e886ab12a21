from uuid import uuid4

import pytest

from tests.support.cluster import ROOT
from tests.upgrade.release import Version, install


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return install(tmp_path_factory.mktemp("release"))


@pytest.fixture
def version(release, cluster, backend, smtp, tmp_path_factory):
    """Make a `Version`. All share a new, empty database, and end with the test."""
    database = f"sqlite:///{cluster.folder}/shop.sqlite3"
    if cluster.postgres:
        name = f"shop_{uuid4().hex}"
        cluster.postgres.execute(f"CREATE DATABASE {name}")
        database = f"{cluster.postgres.url.rpartition('/')[0]}/{name}"

    def make(label, root):
        env = {"DATABASE_URL": database, "DJANGO_SETTINGS_MODULE": "tests.upgrade.shop.settings"}
        made = Version(backend, tmp_path_factory.mktemp(label), root, env)
        made.processes = cluster.processes
        return made

    return make


@pytest.fixture
def old(version, release):
    old = version("old", release)
    old.migrate()
    return old


@pytest.fixture
def new(version):
    return version("new", ROOT)
