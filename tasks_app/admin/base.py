"""What every page builds on, and the operations that change rows and are logged.

To let operators do something to a page's rows, from the list and from a row's own page alike,
write an `operation` and name it in `actions`:

    @operation("Cancel", done="Cancelled", confirm=True, offered=lambda run: not run.finished_at)
    def cancel(self, request, run):
        jobs.cancel(run)
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import model_ngettext, unquote
from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.utils.http import url_has_allowed_host_and_scheme

from tasks_app.admin.access import is_operator, tenants
from tasks_app.admin.lists import COUNT_CAP, BoundedList, capped_count
from tasks_app.engine import db
from tasks_app.exceptions import BelfryError
from tasks_app.operations import action_log

REASONS_SHOWN = 3
ROWS_TOGETHER = 100


# By primary key, why rows were left as they were.
Refusals = dict[int, str]


def log(request: HttpRequest, rows: Sequence[Model], message: str, flag: int = action_log.CHANGE) -> None:
    action_log.record(request.user, rows, message, flag)


def back(request: HttpRequest, otherwise: str = "") -> HttpResponse:
    """Return to the page that the button was on."""
    target = request.POST.get("next", "")
    is_ours = url_has_allowed_host_and_scheme(target, allowed_hosts=None)
    return HttpResponseRedirect(target if is_ours else otherwise or request.get_full_path())


@dataclass(frozen=True)
class Operation:
    label: str
    done: str
    confirm: bool
    offered: Callable[[Any], object]
    together: bool
    unfit: str

    def apply(
        self, request: HttpRequest, verb: Callable[[Any], Any], rows: list[Any]
    ) -> tuple[list[Any], list[str]]:
        """Return the rows that were changed, and the reason for each that was not.

        A change commits with its entry in the log, so the log tells how far a request got that was cut short.
        """
        changed, refusals = [], []
        for group in self._groups(rows):
            try:
                with db.transaction():
                    refused = self._call(verb, group)
                    done = [row for row in group if row.pk not in refused]
                    log(request, done, f"{self.done}.")
            except BelfryError as refusal:
                refusals += [str(refusal)] * len(group)
            else:
                changed += done
                refusals += refused.values()
        return changed, refusals

    def _groups(self, rows: list[Any]) -> Iterator[list[Any]]:
        size = ROWS_TOGETHER if self.together else 1
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def _call(self, verb: Callable[[Any], Any], group: list[Any]) -> Refusals:
        if not self.together:
            verb(group[0])
            return {}
        unfit = {row.pk: self.unfit.format(row) for row in group if not self.offered(row)}
        fitting = [row for row in group if row.pk not in unfit]
        refused: Refusals | None = verb(fitting) if fitting else None
        return unfit | (refused or {})


def operation(
    label: str,
    *,
    done: str,
    confirm: bool = False,
    offered: Callable[[Any], object] = lambda row: True,
    permission: str = "operate",
    together: bool = False,
    unfit: str = "",
) -> Callable[[Callable[..., object]], Any]:
    """Make a logged admin action of a method that takes one row and may refuse it with a BelfryError.

    A row's own page has a button for it if it is `offered`. With `together`, the method takes a list of
    such rows and may return `Refusals` for some, and `unfit` words the refusal of the others.
    """
    spec = Operation(label, done, confirm, offered, together, unfit or f"“{{}}” is {done.lower()} already.")

    def decorate(verb: Callable[..., object]) -> Any:
        def action(page: "BelfryAdmin", request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponse:
            takes_unseen_rows = request.POST.get("select_across") == "1"
            if (confirm or takes_unseen_rows) and "confirmed" not in request.POST:
                return page.ask(request, spec, queryset)
            rows = list(queryset[:COUNT_CAP])
            page.report(request, spec, *spec.apply(request, partial(verb, page, request), rows))
            return back(request)

        action.__name__ = verb.__name__
        vars(action)["operation"] = spec
        return admin.action(action, description=label, permissions=[permission])

    return decorate


class BelfryAdmin(BoundedList):
    """Rows that only operations change. Without a `tenant_field`, tenants' members see none."""

    # The lookup that leads from a row to its tenant.
    tenant_field: str | None = None
    # A row's own page, filled by `details`. Without one, Django shows the row's fields.
    detail_template: str | None = None

    def admits(self, request: HttpRequest) -> bool:
        return self.tenant_field is not None or is_operator(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows = super().get_queryset(request)
        if is_operator(request):
            return rows
        return (
            rows.filter(**{f"{self.tenant_field}__in": tenants(request)})
            if self.tenant_field
            else rows.none()
        )

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def details(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        return {}

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if self.detail_template is None:
            return super().change_view(request, object_id, form_url, extra_context)
        row = self.find(request, object_id)
        context = {"title": str(row), "row": row, "buttons": self.buttons(request, row)}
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
        """The labels, by action, of the operations that the user may apply to the row as it stands."""
        allowed = {name: entry[0] for name, entry in self.get_actions(request).items() if entry}
        specs = {name: getattr(action, "operation", None) for name, action in allowed.items()}
        return {name: spec.label for name, spec in specs.items() if spec and spec.offered(row)}

    def page(self, request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts}
        return TemplateResponse(request, f"admin/tasks_app/{template}", shared | context)

    def fragment(self, request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
        return TemplateResponse(request, f"admin/tasks_app/{template}", context)

    def ask(self, request: HttpRequest, spec: Operation, queryset: QuerySet[Any]) -> HttpResponse:
        count = capped_count(queryset)
        context = {
            "title": f"{spec.label}: {count:,} {model_ngettext(self.opts, count)}?",
            "label": spec.label,
            "sample": queryset[:10],
            "others": max(count - 10, 0),
            "is_capped": count == COUNT_CAP,
            "posted": [(name, value) for name, values in request.POST.lists() for value in values],
        }
        return self.page(request, "confirm.html", context)

    def report(self, request: HttpRequest, spec: Operation, changed: list[Any], refusals: list[str]) -> None:
        if changed:
            what = (
                f"“{changed[0]}”"
                if len(changed) == 1
                else f"{len(changed):,} {self.opts.verbose_name_plural}"
            )
            messages.success(request, f"{spec.done} {what}.")
        if refusals:
            reasons = list(dict.fromkeys(refusals))[:REASONS_SHOWN]
            messages.warning(request, f"Skipped {len(refusals):,}: {' '.join(reasons)}")
        if not changed and not refusals:
            messages.warning(request, "Nothing was done: what you selected is no longer there.")
