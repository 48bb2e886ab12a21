from django.urls import re_path

from tasks_app.http import api, control, job_views, monitoring

app_name = "belfry"

# No redirect adds or removes a slash, because it would repeat the query and turn a POST into a GET.
urlpatterns = [
    re_path(r"^\.Node/?$", control.control, name="control"),
    re_path(r"^healthz/?$", monitoring.healthz, name="healthz"),
    re_path(r"^metrics/?$", monitoring.metrics, name="metrics"),
    re_path(r"^jobs/instances/?$", job_views.instances, name="job_instances"),
    re_path(r"^jobs/status/?$", job_views.status, name="job_status"),
    re_path(api.ROUTE, api.serve, name="api"),
]
