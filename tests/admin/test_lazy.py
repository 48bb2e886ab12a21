"""What is registered in the place of a ModelAdmin serves a project as the ModelAdmin would."""

import pytest
from django.contrib import admin
from django.http import HttpResponse
from django.urls import path, resolve, reverse
from django.views.decorators.csrf import csrf_exempt
from django_celery_beat.admin import PeriodicTaskAdmin
from django_celery_beat.models import PeriodicTask

from tasks_app.admin import guard_periodic_pages
from tasks_app.admin.catalogue import CLASSES
from tasks_app.admin.guard import Guarded
from tasks_app.models import Job


def addresses(pages):
    return [(str(each.pattern), each.name) for each in pages.urls]


@pytest.mark.parametrize("model", [*CLASSES, PeriodicTask])
def test_it_has_the_addresses_of_its_class(model):
    registered = admin.site.get_model_admin(model)

    assert isinstance(registered, Guarded)
    assert addresses(registered) == addresses(registered.__class__(model, admin.site))


def test_a_project_can_copy_the_pages_to_a_site_of_its_own():
    site = admin.AdminSite(name="staff")
    site.register(Job, type(admin.site.get_model_admin(Job)))

    assert site.get_model_admin(Job).admin_site is site
    assert site.get_model_admin(Job).list_display == admin.site.get_model_admin(Job).list_display


def test_a_view_names_its_pages_for_middleware():
    view = resolve(reverse("admin:tasks_app_job_changelist")).func

    assert view.model_admin is admin.site.get_model_admin(Job)


def test_a_project_s_own_periodic_pages_keep_their_views(monkeypatch, rf):
    class Own(PeriodicTaskAdmin):
        def get_urls(self):
            return [path("ping/", csrf_exempt(lambda request: HttpResponse("pong"))), *super().get_urls()]

    monkeypatch.setitem(admin.site._registry, PeriodicTask, Own(PeriodicTask, admin.site))
    guard_periodic_pages()
    registered = admin.site.get_model_admin(PeriodicTask)
    view = registered.urls[0].callback

    assert view.csrf_exempt
    assert view(rf.get("/")).content == b"pong"
    assert isinstance(registered, Own)
    assert isinstance(registered, Guarded)
