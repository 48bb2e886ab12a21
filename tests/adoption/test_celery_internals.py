"""The private parts of Celery that Belfry relies on. Each test fails if Celery changes one."""

import inspect

import pytest
from celery import Celery, current_app
from celery.app import amqp, backends, trace
from celery.app.task import Context
from celery.app.utils import Settings
from celery.backends.base import Backend, BaseBackend
from celery.fixups.django import DjangoWorkerFixup
from celery.result import AsyncResult
from celery.utils.collections import ConfigurationView
from celery.worker.request import Request
from django.core.cache import caches
from kombu.utils import json

from tasks_app.celery import backend, fixup
from tasks_app.core import celery_internals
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
        (Settings._to_keys, "self key"),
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
        (DjangoWorkerFixup.on_task_postrun, "close_cache"),
        (Context.__init__, "_get_custom_headers"),
        (BaseBackend.get_task_meta, "_get_task_meta_for"),
        (BaseBackend.forget, "_forget"),
        (BaseBackend.save_group, "_save_group"),
        (BaseBackend.get_group_meta, "_restore_group"),
        (BaseBackend.delete_group, "_delete_group"),
    ],
)
def test_celery_still_calls_what_is_wrapped_or_overridden(caller, callee):
    assert f"self.{callee}" in inspect.getsource(caller)


def test_a_request_has_only_its_own_custom_headers():
    usual = {"id": "a", "lang": "py", "argsrepr": "()"}
    found = [Context({**usual, **more}, args=()).headers for more in ({"user": 1}, {"user": 2}, {})]

    assert found == [{"user": 1}, {"user": 2}, None]


def test_the_tracer_describes_results_as_celery_does():
    assert "saferepr(R" in inspect.getsource(trace)
    assert [trace.saferepr(value, 8) for value in (None, {"a": 1})] == ["None", "{'a': 1}"]


def test_a_cache_that_has_been_used_is_closed_after_a_task(settings, monkeypatch):
    monkeypatch.setattr(fixup, "_has_caches", False)
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    closed = []
    caches["default"].close = lambda: closed.append(True)

    DjangoWorkerFixup(current_app).close_cache()

    assert closed == [True]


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


@pytest.mark.parametrize("override", [False, True])
def test_settings_are_read_as_celery_reads_them(request, override):
    if override:
        request.getfixturevalue("settings").CELERY_TASK_SERIALIZER = "pickle"
    app = Celery(set_as_current=False, broker="memory://")
    app.config_from_object("django.conf:settings", namespace="CELERY")
    app.conf.update(task_default_queue="changed")
    keys = ["timezone", "task_serializer", "task_default_queue", "broker_url", "task_acks_late", "USE_TZ"]

    assert [app.conf[key] for key in keys] == [ConfigurationView.__getitem__(app.conf, key) for key in keys]
    assert app.conf.task_serializer == ("pickle" if override else "json")
    assert app.conf.get("no_such_setting") is None


@pytest.mark.needs("celery>=5.7")  # Before, a default came before an old name.
def test_settings_without_celery_s_old_names_do_not_hide_them_from_an_app():
    assert Settings({"task_publish_retry_policy": 1}, prefix="OWN")["task_publish_retry_policy"] == 1
    app = Celery(set_as_current=False, namespace="OWN")
    app.conf.finalize().changes["CELERY_TASK_PUBLISH_RETRY_POLICY"] = {"max_retries": 9}

    assert app.conf["task_publish_retry_policy"] == {"max_retries": 9}
