from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from django.views.generic import RedirectView

from tasks_app.admin.guard import guard
from tasks_app.operations.acting import action_log

admin.autodiscover()
guard(admin.site, apps.get_models())
admin.site.site_header = admin.site.site_title = "Belfry"
admin.site.site_url = None


def change_own_password(request: HttpRequest) -> HttpResponse:
    """Django's page, which belongs to no model and so escapes the guard's log."""
    response = admin.site.password_change(request)
    if response.has_header("Location"):
        action_log.record(
            request.user, User.objects.filter(username=request.user.get_username()), "Changed password."
        )
    return response


urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:app_list"), {"app_label": "tasks_app"}),
    path("admin/password_change/", admin.site.admin_view(change_own_password)),
    path("admin/", admin.site.urls),
    path("", include("tasks_app.http.urls")),
]
