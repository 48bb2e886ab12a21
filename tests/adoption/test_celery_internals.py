"""The private parts of Celery that Belfry relies on. Each test fails if Celery changes one."""

import inspect
import subprocess
import sys
from importlib.util import find_spec
from pkgutil import resolve_name

import celery
import pytest
from celery import Celery, current_app
from celery.app import amqp, backends, trace
from celery.backends.base import Backend, BaseBackend
from celery.fixups.django import DjangoWorkerFixup
from celery.result import AsyncResult
from celery.worker.request import Request
from kombu.utils import json

from tasks_app import apps, patches
from tasks_app.celery import backend
from tasks_app.core import celery_internals, private_parts
from tasks_app.worker import remote_control


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (amqp.AMQP._create_task_sender, "self"),
        (Celery._get_backend, "self"),
        (AsyncResult._get_task_meta, "self"),
        (AsyncResult._maybe_set_cache, "self meta"),
        (Backend._get_result_meta, "self result state traceback request"),
        (Request._announce_revoked, "self reason terminated signum expired"),
        (trace.build_tracer, "name task loader hostname"),
    ],
)
def test_signatures(function, parameters):
    assert " ".join(inspect.signature(function).parameters).startswith(parameters)


@pytest.mark.parametrize(
    ("caller", "callee"),
    [
        (amqp.AMQP.send_task_message.func, "_create_task_sender"),
        (Celery.backend.fget, "_get_backend"),
        (AsyncResult.state.fget, "_get_task_meta"),
        (DjangoWorkerFixup.on_task_prerun, "close_database"),
        (DjangoWorkerFixup.on_task_postrun, "close_database"),
        (Request.on_timeout, "_context"),
        (BaseBackend.get_task_meta, "_get_task_meta_for"),
        (BaseBackend.forget, "_forget"),
        (BaseBackend.save_group, "_save_group"),
        (BaseBackend.get_group_meta, "_restore_group"),
        (BaseBackend.delete_group, "_delete_group"),
    ],
)
def test_celery_still_calls_what_is_wrapped_or_overridden(caller, callee):
    assert f"self.{callee}" in inspect.getsource(caller)


def test_the_decoder_of_json_is_known():
    assert celery_internals.decoder_of("application/json") is json.loads


def test_the_backend_has_its_name():
    assert backends.by_name("belfry") is backend.Backend


def test_the_project_s_app_is_not_one_that_is_made_later():
    ours = current_app._get_current_object()
    try:
        Celery("another")
        assert celery_internals.project_app() is ours
    finally:
        ours.set_current()


def test_the_commands_that_are_extended_exist():
    assert remote_control.EXTENSIONS.keys() <= celery_internals.remote_commands().keys()


@pytest.mark.parametrize(("method", "wrapper"), (patches.IN_EVERY_PROCESS | patches.IN_WORKERS).items())
def test_each_patch_names_a_method_and_a_wrapper(method, wrapper):
    assert callable(resolve_name(method))
    assert callable(resolve_name(f"tasks_app.{wrapper}"))


def test_every_private_part_is_there():
    has_psycopg_3 = find_spec("psycopg")

    private_parts.require(part for part in private_parts.NEEDED if has_psycopg_3 or "psycopg" not in part)


def start_django(before, after=""):
    program = f"{before}\nimport django; django.setup()\n{after}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", ["_get_task_meta", "_maybe_set_cache"])
def test_a_missing_private_part_is_named_at_start(name):
    started = start_django(f"from celery.result import AsyncResult; del AsyncResult.{name}")

    assert started.returncode
    assert f"celery {celery.__version__} has no celery.result.AsyncResult.{name}." in started.stderr


def test_a_worker_does_not_start_without_a_private_part(monkeypatch):
    monkeypatch.delattr(Request, "_announce_revoked")

    with pytest.raises(SystemExit, match=r"has no celery\.worker\.request\.Request\._announce_revoked"):
        apps._join_worker(sender=None)


FIND_REPLACED = """
import pkgutil, sys, tasks_app.celery, tasks_app.worker.lifecycle

for each in pkgutil.walk_packages(tasks_app.celery.__path__, "tasks_app.celery."):
    __import__(each.name)
for name, module in [*sys.modules.items()]:
    if name.partition(".")[0] in ("celery", "kombu", "billiard", "django"):
        classes = [each for each in vars(module).values() if issubclass(type(each), type)]
        for owner in [module, *(each for each in classes if each.__module__ == name)]:
            for key, value in vars(owner).items():
                if type(value) is type(lambda: 0) and value.__globals__["__name__"].startswith("tasks_app"):
                    print(f"{name}:{key}" if owner is module else f"{name}:{owner.__name__}.{key}")
"""


def test_nothing_else_is_replaced():
    started = start_django("", FIND_REPLACED)

    added = {f"{owner}.a{verb}" for owner, verbs in patches.WITH_ASYNC_FORMS.items() for verb in verbs}
    assert set(started.stdout.split()) == patches.IN_EVERY_PROCESS.keys() | added, started.stderr
