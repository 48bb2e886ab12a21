"""The API put together. These patterns are resolved by `serve`, below wherever the project has put that."""

from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.http import require_safe
from ninja import NinjaAPI
from ninja.operation import Operation
from ninja.parser import Parser
from ninja.security import HttpBearer

from tasks_app.core import typed_json
from tasks_app.http import callers
from tasks_app.http.api import backfills, batches, canvases, errors, jobs, queues, tasks, workflows
from tasks_app.operations.accounts.access import User


class Token(HttpBearer):
    def __call__(self, request: HttpRequest) -> User:
        return callers.token_owner(callers.from_header(request))

    def authenticate(self, request: HttpRequest, token: str) -> User:
        return self(request)


class BodyParser(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        return typed_json.loads(request.body)


class Api(NinjaAPI):
    def get_openapi_operation_id(self, operation: Operation) -> str:
        return operation.view_func.__name__


api = Api(title="Belfry", version="1", auth=Token(), parser=BodyParser(), openapi_url=None)
errors.handle(api)
for resource in tasks, jobs, backfills, workflows, batches, canvases, queues:
    api.add_router("", resource.router)


@require_safe
def describe(request: HttpRequest) -> HttpResponse:
    return JsonResponse(api.get_openapi_schema(path_prefix=request.path.rpartition("openapi.json")[0]))


urlpatterns = [path("openapi.json", describe), *api.urls[0]]
