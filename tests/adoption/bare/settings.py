import json
import os

SECRET_KEY = "for tests only"
DATABASES = {"default": json.loads(os.environ["BARE_DATABASE"])}
INSTALLED_APPS = ["tasks_app", *os.environ.get("BARE_APPS", "").split()]
if "bare.people" in INSTALLED_APPS:
    AUTH_USER_MODEL = "users.Person"

CELERY_BROKER_URL = "belfry://"
CELERY_BEAT_SCHEDULE = {"pulse": {"task": "bare.tasks.add", "schedule": 1, "args": (20, 22)}}
