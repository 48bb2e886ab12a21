"""The inbox: every failure that was reported, and what became of its mail."""

from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.utils.decorators import method_decorator
from django.utils.html import format_html
from django.views.decorators.http import require_POST

from tasks_app import notifications
from tasks_app.admin.base import BelfryAdmin, Context, answer, offer
from tasks_app.admin.columns import brief, column, tenant_column
from tasks_app.admin.guard import require
from tasks_app.admin.lists import Choice, linked
from tasks_app.models import Notification
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import action_log, actions
from tasks_app.operations.states import Condition
from tasks_app.templatetags.belfry_admin import badge, list_url, when


class Read(Choice):
    title, parameter_name = "state", "read"
    conditions = {"no": Condition("Unread", Q(read_at=None)), "yes": Condition("Read", ~Q(read_at=None))}


class Kind(Choice):
    title = parameter_name = "kind"
    conditions = {each.value: Condition(each.label, Q(kind=each)) for each in Notification.Kind}


class Mail(Choice):
    title = parameter_name = "mail"
    conditions = {each.value: Condition(each.label, Q(delivery=each)) for each in Notification.Delivery}


class NotificationAdmin(BelfryAdmin):
    mark_read = offer(actions.mark_read)
    actions = ["mark_read"]
    action_fields = ("title", "read_at", "read_by_member", "delivery")
    detail_template = "notification.html"
    empty_text = "Nothing has failed."
    list_defer = ("body", "facts")
    list_display = ["subject", column("kind", "kind", badge), column("created_at", "reported", when)]
    list_filter = [Read, Kind, Mail, linked("tenant", "tenant__name")]
    list_select_related = ["tenant"]
    list_title = "Inbox"
    ordering = ["-id"]
    scan_by = "id"
    search_fields = ["title"]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        mail = "mail" if access.is_operator(request.user) else "mail_without_errors"
        return [*self.list_display, mail, *tenant_column("tenant")]

    def details(self, request: HttpRequest, row: Notification) -> Context:
        return {"delivery_error": row.delivery_error if access.is_operator(request.user) else ""}

    @admin.display
    def subject(self, row: Notification) -> str:
        return format_html('<span class="{}">{}</span>', "read" if row.read_at else "unread", row.title)

    @admin.display(description="mail")
    def mail_without_errors(self, row: Notification) -> str:
        """The errors name the operators' addresses and servers."""
        return badge(row.delivery, row.get_delivery_display())

    @admin.display
    def mail(self, row: Notification) -> str:
        state = self.mail_without_errors(row)
        if row.delivery == Notification.Delivery.NOT_MAILED:
            return format_html('<span title="{}">{}</span>', row.delivery_error, state)
        return format_html("{} {}", state, brief(row.delivery_error))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {
            "may_test": self._may_test(request),
            "is_mail_configured": notifications.is_mail_configured(),
        }
        return super().changelist_view(request, context)

    def _may_test(self, request: HttpRequest) -> bool:
        return access.is_operator(request.user) and self.has_operate_permission(request)

    @method_decorator(require_POST)
    def test_mail_view(self, request: HttpRequest) -> HttpResponse:
        require(self._may_test(request))
        return answer(request, lambda: _send_test_mail(request.user), otherwise=list_url("notification"))


def _send_test_mail(user: access.User) -> str:
    done = f"Sent a test mail to {', '.join(notifications.send_test_mail())}."
    action_log.record(user, [Notification(id=0, title="Test mail")], done)
    return done
