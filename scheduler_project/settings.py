"""Settings for running Belfry on its own. With no environment at all, every component is embedded."""

from datetime import timedelta
from importlib.util import find_spec

from scheduler_project import environment, logs

HOME = environment.home()
HAS_SERVER = environment.has_server()

globals().update(environment.app_settings())
globals().update(environment.broker())
globals().update(environment.email())

DATABASES = {"default": environment.database(HOME)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DEFAULT_FROM_EMAIL = SERVER_EMAIL = environment.text("DEFAULT_FROM_EMAIL") or "belfry@localhost"
SCHEDULER_HOST_NAME = environment.host_name(HOME)
TIME_ZONE = environment.time_zone()
USE_TZ = True

INSTALLED_APPS = [
    "scheduler_project",
    "tasks_app",
    *(["axes"] if HAS_SERVER else []),
    *(["django_celery_beat"] if find_spec("django_celery_beat") else []),
    "django.contrib.admin.apps.SimpleAdminConfig",  # `urls` loads the pages, so that commands need not.
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]

# Celery

CELERY_BEAT_SCHEDULER = "tasks_app.beat.Scheduler"
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_TIMEZONE = TIME_ZONE

# Web

ROOT_URLCONF = "scheduler_project.urls"
WSGI_APPLICATION = "scheduler_project.wsgi.application"
LOGIN_URL = "admin:login"

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # Serves each app's own files, so there is no collectstatic step.

# Security

DEBUG = False
SECRET_KEY = environment.text("SECRET_KEY") or HOME.secret("secret-key")

_site = environment.base_url()
ALLOWED_HOSTS = environment.words("ALLOWED_HOSTS") or ["localhost", "127.0.0.1", "[::1]"]
if _site.hostname:
    ALLOWED_HOSTS.append(_site.hostname)
    CSRF_TRUSTED_ORIGINS = [f"{_site.scheme}://{_site.netloc}"]
if _site.scheme == "https":
    CSRF_COOKIE_SECURE = SESSION_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
    SECURE_HSTS_SECONDS = 365 * 24 * 60 * 60
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_REDIRECT_EXEMPT = ["^(healthz|metrics)/?$"]  # Monitors reach them without the proxy.

# Browsers share cookies between ports, so Django's usual names would clash with other local projects.
CSRF_COOKIE_NAME = "belfry_csrftoken"
SESSION_COOKIE_NAME = "belfry_sessionid"

AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.ModelBackend"]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = timedelta(minutes=15)
# Both together, so that a stranger can lock out neither an account nor everyone behind one address.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_LOCKOUT_CALLABLE = "scheduler_project.logins.locked_out"
AXES_RESET_ON_SUCCESS = True
AXES_DISABLE_ACCESS_LOG = True  # Nothing would purge it.
AXES_VERBOSE = False

AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

if HAS_SERVER:  # Without it `wsgi` serves nothing, so no login goes unthrottled.
    MIDDLEWARE.insert(1, "whitenoise.middleware.WhiteNoiseMiddleware")
    MIDDLEWARE.append("axes.middleware.AxesMiddleware")
    AUTHENTICATION_BACKENDS.insert(0, "scheduler_project.logins.Throttle")
    AUTH_PASSWORD_VALIDATORS.append({"NAME": "scheduler_project.logins.UnlockOnNewPassword"})

# With DEBUG off, Django would print nothing about a request that crashed.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {
        "errors": {"class": "logging.StreamHandler", "level": "ERROR"},
        "requests": {"class": "logging.StreamHandler", "filters": [logs.without_query]},
    },
    "loggers": {
        "django": {"handlers": ["errors"]},
        "django.server": {"handlers": ["requests"], "level": "INFO", "propagate": False},
    },
}
