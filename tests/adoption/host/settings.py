import os

SECRET_KEY = "for tests only"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "host.urls"
STATIC_URL = "/static/"
AUTH_USER_MODEL = "shop.Customer"
TIME_ZONE = "Asia/Kolkata"

INSTALLED_APPS = [
    "host.office.OfficeConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "host.shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["HOST_DATABASE_PORT"],
        "USER": "postgres",
        "NAME": "host",
        "ATOMIC_REQUESTS": True,
        "DISABLE_SERVER_SIDE_CURSORS": True,
    }
}

CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ["HOST_BROKER_URL"]
CELERY_TASK_DEFAULT_QUEUE = "shop"
CELERY_TASK_ROUTES = {"host.shop.tasks.bill": {"queue": "billing"}}
CELERY_BEAT_SCHEDULE = {"pulse": {"task": "host.shop.tasks.own_id", "schedule": 1}}

INSTALLED_APPS += ["tasks_app", "django_celery_beat"]
CELERY_BEAT_SCHEDULER = "tasks_app.beat.Scheduler"
