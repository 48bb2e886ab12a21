"""What every page builds on.

To let operators do something to a page's rows, from the list and from a row's own page alike, write it
in `operations.actions`, and name it in the page's `actions`:

    cancel = offer(actions.cancel_job_runs, confirm=True)
"""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import model_ngettext, unquote
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.utils.http import url_has_allowed_host_and_scheme

from tasks_app.admin.lists import BoundedList
from tasks_app.operations import access, counts
from tasks_app.operations.actions import Action

REASONS_SHOWN = 3

Context = dict[str, object]


def back(request: HttpRequest, otherwise: str = "") -> HttpResponse:
    """Return to the page that the button was on."""
    target = request.POST.get("next", "")
    is_ours = url_has_allowed_host_and_scheme(target, allowed_hosts=None)
    return HttpResponseRedirect(target if is_ours else otherwise or request.get_full_path())


def offer(action: Action[Any], *, confirm: bool = False, permission: str = "operate") -> Any:
    """Make an admin action. A row's own page has a button for it if it is offered for that row."""

    def view(page: "BelfryAdmin", request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponse:
        takes_unseen_rows = request.POST.get("select_across") == "1"
        if (confirm or takes_unseen_rows) and "confirmed" not in request.POST:
            return page.ask(request, action, queryset)
        page.report(request, action, *action.apply(request.user, list(queryset[: counts.COUNT_CAP])))
        return back(request)

    vars(view)["action"] = action
    return admin.action(view, description=action.label, permissions=[permission])


class BelfryAdmin(BoundedList):
    """Rows that only actions change."""

    # A row's own page, filled by `details`. Without one, Django shows the row's fields.
    detail_template: str | None = None

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return access.visible(request.user, super().get_queryset(request))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def details(self, request: HttpRequest, row: Any) -> Context:
        return {}

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if self.detail_template is None:
            return super().change_view(request, object_id, form_url, extra_context)
        row = self.find(request, object_id)
        context: Context = {"title": str(row), "row": row, "buttons": self.buttons(request, row)}
        return self.page(request, self.detail_template, context | self.details(request, row))

    def find(self, request: HttpRequest, object_id: str) -> Any:
        """Return a row that the user may see. Another tenant's does not seem to exist."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        if (row := self.get_object(request, unquote(object_id))) is None:
            raise Http404(f"There is no such {self.opts.verbose_name}. It may have been purged.")
        return row

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        self.find(request, object_id)
        return super().history_view(request, object_id, extra_context)

    def buttons(self, request: HttpRequest, row: Any) -> dict[str, str]:
        """The labels, by action, of what the user may apply to the row as it stands."""
        allowed = self.get_actions(request).values()
        found = {name: getattr(view, "action", None) for view, name, _ in allowed}
        return {name: action.label for name, action in found.items() if action and action.offered(row)}

    def page(self, request: HttpRequest, template: str, context: Context) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts}
        return TemplateResponse(request, f"admin/tasks_app/{template}", shared | context)

    def ask(self, request: HttpRequest, action: Action[Any], queryset: QuerySet[Any]) -> HttpResponse:
        count, is_capped = counts.capped(queryset)
        context: Context = {
            "title": f"{action.label}: {count:,} {model_ngettext(self.opts, count)}?",
            "label": action.label,
            "sample": queryset[:10],
            "others": max(count - 10, 0),
            "is_capped": is_capped,
            "posted": [(name, value) for name, values in request.POST.lists() for value in values],
        }
        return self.page(request, "confirm.html", context)

    def report(
        self, request: HttpRequest, action: Action[Any], changed: list[Any], refusals: list[str]
    ) -> None:
        if changed:
            what = (
                f"“{changed[0]}”"
                if len(changed) == 1
                else f"{len(changed):,} {self.opts.verbose_name_plural}"
            )
            messages.success(request, f"{action.done} {what}.")
        if refusals:
            reasons = list(dict.fromkeys(refusals))[:REASONS_SHOWN]
            messages.warning(request, f"Skipped {len(refusals):,}: {' '.join(reasons)}")
        if not changed and not refusals:
            messages.warning(request, "Nothing was done: what you selected is no longer there.")
