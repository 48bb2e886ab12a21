import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest

from tests.support.cluster import ROOT
from tests.upgrade.release import RELEASES, Version, unpack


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


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def installed(backend, tmp_path_factory):
    """For a release, give the folder with its code and a database that it has migrated."""

    @cache
    def install(release):
        backend.start()
        root, folder = (
            unpack(tmp_path_factory.mktemp("release"), release),
            tmp_path_factory.mktemp("template"),
        )
        database = new_database(backend, folder)
        Version(backend, folder, root, environment(database)).migrate()
        return SimpleNamespace(root=root, database=database)

    return install


@pytest.fixture
def version(installed, release, cluster, backend, smtp, tmp_path_factory):
    """Make a `Version`. All share a database with the release's empty tables, and end with the test."""
    database = new_database(backend, cluster.folder, like=installed(release).database)

    def make(label, root):
        made = Version(backend, tmp_path_factory.mktemp(label), root, environment(database))
        made.processes = cluster.processes
        return made

    return make


@pytest.fixture
def old(version, installed, release):
    return version("old", installed(release).root)


@pytest.fixture
def new(version):
    return version("new", ROOT)
