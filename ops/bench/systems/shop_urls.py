"""The shop has no pages but, with BENCH_ADMIN, the admin's."""

from django.apps import apps
from django.urls import URLResolver, path

urlpatterns: list[URLResolver] = []
if apps.is_installed("django.contrib.admin"):
    from django.contrib import admin

    urlpatterns.append(path("admin/", admin.site.urls))
