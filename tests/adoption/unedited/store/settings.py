import os

SECRET_KEY = "for tests only"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", *os.environ["STORE_NEW_APPS"].split()]
ROOT_URLCONF = "store.urls"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["STORE_DATABASE_PORT"],
        "USER": "postgres",
        "NAME": os.environ.get("STORE_DATABASE_NAME", "store"),
    },
    "archive": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("STORE_SQLITE_FILE", ":memory:"),
    },
}
if "STORE_DEFAULT_IS_SQLITE" in os.environ:
    DATABASES = {"default": DATABASES["archive"], "archive": DATABASES["default"]}
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ["STORE_BROKER_URL"]
SCHEDULER_DURABLE_CELERY = os.environ.get("STORE_DURABLE")
