"""A project with its own user model and its own address for the admin, which uses Belfry's pages."""

import django
from django.conf import settings
from django.core.management import call_command, get_commands
from django.test import Client
from django.urls import path

CONTRIB = ["admin", "auth", "contenttypes", "messages", "sessions", "staticfiles"]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]

settings.configure(
    ALLOWED_HOSTS=["testserver"],
    AUTH_USER_MODEL="people.Person",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[
        *(f"django.contrib.{app}" for app in CONTRIB),
        "people",
        "django_celery_beat",
        "tasks_app",
    ],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    MIGRATION_MODULES=dict.fromkeys([*CONTRIB, "django_celery_beat", "tasks_app"]),
    ROOT_URLCONF=__name__,
    SECRET_KEY="not secret",
    STATIC_URL="/assets/",
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {"context_processors": PROCESSORS},
        }
    ],
)
django.setup()
urlpatterns = [path("office/", django.contrib.admin.site.urls)]


def main():
    from people.models import Person

    from tasks_app import jobs
    from tasks_app.models import Tenant

    call_command("migrate", run_syncdb=True, verbosity=0)
    client, root = Client(), "/office/tasks_app/"
    client.force_login(Person.objects.create(email="ada@example.org", is_superuser=True))
    job = jobs.define("nightly", schedule="@daily", steps=[jobs.Shell("date")])
    client.post(f"{root}job/", {"action": "deactivate", "_selected_action": job.pk})
    client.post(f"{root}tenant/add/", {"name": "acme", "members": "ada@example.org"})
    pages = {
        "": "What runs next",
        "job/": f"{root}job/{job.pk}/change/",
        f"job/{job.pk}/edit/": "/assets/tasks_app/admin.js",
        f"job/{job.pk}/history/": "by ada@example.org",
        "job/actions/": "ada@example.org",
        f"tenant/{Tenant.objects.get().pk}/change/": "ada@example.org</textarea>",
    }
    for page, text in pages.items():
        assert text in client.get(root + page).text, page
    assert f'{root}queue/">Queues</a>' in client.get("/office/").text
    # Only where Belfry runs alone does it put commands of its own in their place.
    assert get_commands()["changepassword"] == get_commands()["createsuperuser"] == "django.contrib.auth"


if __name__ == "__main__":
    main()
