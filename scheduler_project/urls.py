from django.apps import apps
from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from tasks_app.admin.guard import guard

admin.autodiscover()
guard(admin.site, apps.get_models())
admin.site.site_header = admin.site.site_title = "Belfry"
admin.site.site_url = None

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:app_list"), {"app_label": "tasks_app"}),
    path("admin/", admin.site.urls),
    path("", include("tasks_app.http.urls")),
]
