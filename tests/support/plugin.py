"""Chooses the back end, which has to happen before pytest-django reads the settings."""

import gc
import signal
import sys
import unittest
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.backend import Backend
from tests.support.programs import require

BACKEND = pytest.StashKey[Backend]()


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["sqlite", "postgres"],
        default="sqlite",
        help="sqlite with no broker (the default), or postgres with Redis",
    )
    parser.addoption(
        "--full", action="store_true", help="run on both back ends what a quick run tries on one"
    )
    campaign = parser.getgroup("fault campaign")
    campaign.addoption("--seed", type=int, default=1)
    campaign.addoption("--tasks", type=int, help="by default 1,500, or 3,000 with --full")
    campaign.addoption("--faults", type=int, help="by default, one of each kind")


def pytest_configure(config):
    if config.option.tasks is None:
        config.option.tasks = 3000 if config.option.full else 1500


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config):
    sys.dont_write_bytecode = False
    gc.set_threshold(50_000)  # At the usual 700, collecting takes a tenth of the time.
    # A shell's background job ignores Ctrl-C, and so would every process that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    backend = early_config.stash[BACKEND] = Backend(early_config.known_args_namespace.backend)
    early_config.add_cleanup(backend.close)
    backend.export()
    return (yield)


def pytest_report_header(config):
    return f"back end: {config.stash[BACKEND].name}"


def pytest_itemcollected(item):
    if _uses_database(item):
        item.add_marker("uses_database")


def pytest_collection_modifyitems(config, items):
    backend = config.stash[BACKEND].name

    def applies(item):
        needed = [marker.args[0] for marker in item.iter_markers("needs")]
        return backend in _backends_of(item) and all(map(_is_installed, needed))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_collection_finish():
    gc.freeze()


def _is_installed(text):
    requirement = Requirement(text)
    try:
        return metadata.version(requirement.name) in requirement.specifier
    except metadata.PackageNotFoundError:
        return False


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for server in item.config.stash[BACKEND].servers:
        require(server.program)


def _backends_of(item):
    if item.get_closest_marker("postgres"):
        return {"postgres"}
    if item.get_closest_marker("once") or not _uses_database(item):
        return {"sqlite"}
    both = {"sqlite", "postgres"}
    quick = {backend for backend in both if item.get_closest_marker(f"quick_on_{backend}")}
    return quick if quick and not item.config.getoption("full") else both


def _uses_database(item):
    return bool(
        item.get_closest_marker("django_db")
        or {"db", "transactional_db", "live_server"} & set(item.fixturenames)
        or (item.cls and issubclass(item.cls, unittest.TestCase))
    )
