import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.cluster import ROOT
from tests.upgrade.release import Version, install


def new_database(backend, folder, like=None):
    """Return the URL of a database, which is empty or else a copy."""
    if not backend.postgres:
        if like:
            shutil.copytree(Path(like.removeprefix("sqlite:///")).parent, folder, dirs_exist_ok=True)
        return f"sqlite:///{folder}/shop.sqlite3"
    name, template = f"shop_{uuid4().hex}", like.rpartition("/")[2] if like else "template1"
    backend.postgres.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    return f"{backend.postgres.url.rpartition('/')[0]}/{name}"


def environment(database):
    return {"DATABASE_URL": database, "DJANGO_SETTINGS_MODULE": "tests.upgrade.shop.settings"}


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return install(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def migrated_by_release(release, backend, tmp_path_factory):
    backend.start()
    folder = tmp_path_factory.mktemp("template")
    database = new_database(backend, folder)
    Version(backend, folder, release, environment(database)).migrate()
    return database


@pytest.fixture
def version(migrated_by_release, cluster, backend, smtp, tmp_path_factory):
    """Make a `Version`. All share a database with the release's empty tables, and end with the test."""
    database = new_database(backend, cluster.folder, like=migrated_by_release)

    def make(label, root):
        made = Version(backend, tmp_path_factory.mktemp(label), root, environment(database))
        made.processes = cluster.processes
        return made

    return make


@pytest.fixture
def old(version, release):
    return version("old", release)


@pytest.fixture
def new(version):
    return version("new", ROOT)
