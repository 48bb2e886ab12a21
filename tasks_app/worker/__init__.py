"""How Belfry joins a Celery worker: any worker of any Celery app that has `tasks_app` installed."""
