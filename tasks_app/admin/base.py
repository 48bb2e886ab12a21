"""What every page builds on.

To let operators do something to a page's rows, from the list and from a row's own page alike, write it
in `operations.acting.actions`, and name it in the page's `actions`:

    cancel = offer(actions.cancel_job_runs, confirm=True)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import model_ngettext, unquote
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import url_has_allowed_host_and_scheme

from tasks_app.admin.guard import Context as Context
from tasks_app.admin.guard import action_parts, require
from tasks_app.admin.lists import BoundedList
from tasks_app.core.notation import parse_id
from tasks_app.engine.database import db
from tasks_app.exceptions import BelfryError
from tasks_app.operations import amounts
from tasks_app.operations.accounts import access
from tasks_app.operations.acting.bulk_action import Action, Report
from tasks_app.templatetags.belfry_admin import list_url

REASONS_SHOWN = 6
SAMPLE_ROWS = 10


class Buttons(NamedTuple):
    url: str
    pk: int
    labels: dict[str, str]  # By action.


def back(request: HttpRequest, otherwise: str = "") -> HttpResponse:
    """Return to the page that the button was on."""
    target = request.POST.get("next", "")
    is_ours = url_has_allowed_host_and_scheme(target, allowed_hosts=None)
    return HttpResponseRedirect(target if is_ours else otherwise or request.get_full_path())


def answer(request: HttpRequest, change: Callable[[], str], otherwise: str = "") -> HttpResponse:
    """Make a change that concerns no row, and go back to tell what it did or why it was refused."""
    try:
        messages.success(request, change())
    except BelfryError as refusal:
        messages.warning(request, str(refusal))
    return back(request, otherwise)


def offer(
    action: Action[Any],
    *,
    confirm: bool = False,
    permission: str = "operate",
    note: str = "",
    form: type[forms.Form] | None = None,
) -> Any:
    """Make an admin action. A row's own page has a button for it unless there is an objection.

    The confirmation shows the `note`, and asks with the `form` for the verb's further arguments.
    """

    def view(page: "BelfryAdmin", request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponse:
        counted = request.POST.get("counted")
        takes_unseen_rows = request.POST.get("select_across") == "1"
        is_confirmed = "confirmed" in request.POST and not takes_unseen_rows
        if counted is not None:
            ids = [pk for text in counted.split(",", amounts.COUNT_CAP) if (pk := parse_id(text)) is not None]
        elif takes_unseen_rows:
            ids = list(queryset.values_list("pk", flat=True)[: amounts.COUNT_CAP])
        else:
            ids = [int(pk) for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)]
        details = form(request.POST if is_confirmed else None) if form else forms.Form({})
        consequences = [] if is_confirmed else action.consequences(ids)
        if not details.is_valid() or ((confirm or takes_unseen_rows or consequences) and not is_confirmed):
            question = {"action": request.POST["action"], "note": note, "consequences": consequences}
            return page.ask(request, action, ids, question | {"form": details})
        rows = page.rows(request, ids)
        page.report(request, action, action.apply(request.user, rows, **details.cleaned_data))
        if gone := len({*ids}) - len(rows):
            messages.warning(request, f"Skipped {page.count(gone)}: {page.gone_text}.")
        return back(request)

    vars(view)["action"] = action
    return admin.action(view, description=action.label, permissions=[permission])


class BelfryAdmin(BoundedList):
    """Rows that only actions change."""

    # A row's own page, filled by `details`. Without one, Django shows the row's fields.
    detail_template: str | None = None
    # All that its actions read of a row, which spares them most of the time for 10,000.
    action_fields: tuple[str, ...] = ()
    gone_text = "no longer there"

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
        require(self.has_view_permission(request))
        if (row := self.get_object(request, unquote(object_id))) is None:
            raise Http404(f"There is no such {self.opts.verbose_name}. It may have been deleted or purged.")
        return row

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        self.find(request, object_id)
        return super().history_view(request, object_id, extra_context)

    def buttons(self, request: HttpRequest, row: Any) -> Buttons:
        """What the user may apply to the row as it stands."""
        allowed = self.get_actions(request).items()
        found = {name: getattr(action_parts(each)[0], "action", None) for name, each in allowed}
        labels = {
            name: action.label for name, action in found.items() if action and not action.objection(row)
        }
        return Buttons(list_url(str(self.opts.model_name)), row.pk, labels)

    def rows(self, request: HttpRequest, ids: list[int]) -> list[Any]:
        """The rows for an action, whether or not the list's filters still find them."""
        rows = access.visible(request.user, self.model._default_manager.filter(pk__in=db.id_list(ids)))
        if related := {field.rpartition("__")[0] for field in self.action_fields if "__" in field}:
            rows = rows.select_related(*related)
        rows = rows.order_by(*self.get_ordering(request))
        return list(rows.only(*self.action_fields) if self.action_fields else rows)

    def ask(
        self, request: HttpRequest, action: Action[Any], ids: list[int], context: Context
    ) -> HttpResponse:
        """The confirmation carries the ids that it counted, so no row that comes later is touched."""
        facts: Context = {
            "title": f"{action.label}: {self.count(len(ids))}?",
            "label": action.label,
            "sample": self.rows(request, ids[:SAMPLE_ROWS]),
            "others": max(len(ids) - SAMPLE_ROWS, 0),
            "is_capped": len(ids) == amounts.COUNT_CAP,
            "counted": ",".join(map(str, ids)),
            "next": back(request)["Location"],
        }
        return self.page(request, "confirm.html", facts | context)

    def count(self, number: int) -> str:
        return f"{number:,} {model_ngettext(self.opts, number)}"

    def report(self, request: HttpRequest, action: Action[Any], report: Report[Any]) -> None:
        def name(rows: list[Any]) -> str:
            return f"“{rows[0]}”" if len(rows) == 1 else self.count(len(rows))

        for caveat, rows in report.done.items():
            messages.success(request, f"{action.done} {name(rows)}{caveat}.")
        reasons = sorted(report.skipped.items(), key=lambda each: -len(each[1]))
        for reason, rows in reasons[:REASONS_SHOWN]:
            messages.warning(request, f"Skipped {name(rows)}: {reason.removesuffix('.')}.")
        if others := sum(len(rows) for _, rows in reasons[REASONS_SHOWN:]):
            messages.warning(request, f"Skipped {others:,} more, for other reasons.")
