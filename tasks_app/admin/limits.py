"""Limits, their use, and overriding them."""

from django.http import HttpRequest, HttpResponse, QueryDict

from tasks_app.admin.base import BelfryAdmin, Context, answer
from tasks_app.admin.guard import require
from tasks_app.core.notation import parse_id
from tasks_app.exceptions import InvalidInput
from tasks_app.models import WorkerTask
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import switches
from tasks_app.operations.reading import limits


class LimitAdmin(BelfryAdmin):
    """A limit needs no row to exist, so this list is drawn from the task types and the tasks."""

    def changelist_view(self, request: HttpRequest, extra_context: Context | None = None) -> HttpResponse:
        may_override = self.has_operate_permission(request)
        if request.method == "POST":
            require(may_override)
            return answer(request, lambda: _override(request.POST, request.user))
        require(self.has_view_permission(request))
        with_keys = access.may_view(request.user, WorkerTask)
        context: Context = {
            "title": "Limits",
            "limits": limits.states(with_keys=with_keys),
            "with_keys": with_keys,
            "may_override": may_override,
        }
        return self.page(request, "limits.html", context)


def _override(posted: QueryDict, user: access.User) -> str:
    size = None
    if "reset" not in posted and (size := parse_id(text := posted.get("size", ""))) is None:
        raise InvalidInput(f"The size of a limit is a whole number, not {text[:40]!r}.")
    return switches.override_limit(user, posted.get("name", ""), size)
