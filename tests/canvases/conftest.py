import pytest
from celery.backends.redis import RedisBackend
from django.apps import AppConfig, apps
from django.db import connection

from tasks_app.core import celery_internals
from tasks_app.worker import inline


@pytest.fixture
def run_due(transactional_db):
    return lambda: inline.run_due()


@pytest.fixture
def django_celery_results(transactional_db):
    """Its tables, for one test. Installing the app would add its pages to the admin of every other."""
    config = AppConfig.create("django_celery_results")
    config.apps = apps
    apps.app_configs[config.label] = config
    config.import_models()
    with connection.schema_editor() as editor:
        for model in config.get_models():
            editor.create_model(model)
    yield
    with connection.schema_editor() as editor:
        for model in config.get_models():
            editor.delete_model(model)
    apps.app_configs.pop(config.label)
    apps.clear_cache()


@pytest.fixture(params=["belfry", "django-db", pytest.param("redis", marks=pytest.mark.postgres)])
def results(request, backend, monkeypatch):
    """Give the project each of three result backends."""
    app = celery_internals.project_app()
    if request.param == "redis":
        chosen = RedisBackend(app=app, url=backend.redis.url)
    elif request.param == "django-db":
        request.getfixturevalue("django_celery_results")
        from django_celery_results.backends import DatabaseBackend

        chosen = DatabaseBackend(app)
    else:
        return app.backend
    monkeypatch.setattr(type(app), "backend", property(lambda _: chosen))
    return chosen
