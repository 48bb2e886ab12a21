"""The JSON API. Only this module is imported before its first request, since Pydantic is slow to load."""

from http import HTTPStatus
from importlib.util import find_spec

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import Resolver404, resolve

from tasks_app.http import callers

# A project may have an /api/v1/ of its own, and keeps all other paths there.
RESOURCES = (
    r"openapi\.json",
    "tasks",
    "jobs",
    "job-runs",
    "backfills",
    "workflow-runs",
    "batches",
    "canvases",
    "queues",
    "limits",
)
ROUTE = rf"^api/v1/(?P<path>(?:{'|'.join(RESOURCES)})(?:/.*)?)$"
NOT_INSTALLED = "The JSON API needs django-ninja: pip install 'django-belfry[api]'"


@callers.endpoint
def serve(request: HttpRequest, path: str) -> HttpResponse:
    if not find_spec("ninja"):
        return JsonResponse({"detail": NOT_INSTALLED, "errors": []}, status=HTTPStatus.NOT_IMPLEMENTED)
    try:
        match = resolve(f"/{path.removesuffix('/')}", f"{__name__}.urls")
    except Resolver404:
        return JsonResponse({"detail": "There is no such path.", "errors": []}, status=HTTPStatus.NOT_FOUND)
    response: HttpResponse = match.func(request, **match.kwargs)
    return response
